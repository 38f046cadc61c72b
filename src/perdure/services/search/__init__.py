"""Hybrid search for memory, knowledge, lessons and tool selection. SQL stores the data, and Qdrant indexes it."""

"""Retrieval-augmented generation: loads documents as passages, which agents search and cite."""

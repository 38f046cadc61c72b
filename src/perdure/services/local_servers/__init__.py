"""Installs and runs Temporal's development server and llama.cpp locally, when no external server is configured."""

"""Adapters for what is outside Perdure: model providers, vector search, file formats, telemetry and local servers."""

"""Payloads and permanent names: all that appears in Temporal's histories."""

"""Keys, and the encryption of stored content and of Temporal's payloads."""

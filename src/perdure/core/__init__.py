"""The lowest layer: payloads, prompts, masking, encryption, settings, errors and logging."""

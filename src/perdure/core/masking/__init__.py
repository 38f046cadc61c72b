"""Masking of card numbers, national ids, passwords and keys, for models, memories and logs."""

from perdure.core.masking.masker import Masking

__all__ = ["Masking"]

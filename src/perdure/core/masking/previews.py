"""Redaction of previews, messages and command output, regardless of an agent's masking rules."""

import re
from typing import cast

from perdure.core.masking.masker import Masking
from perdure.core.utils.text import make_preview

_REST_OF_WORD = re.compile(r"\S{0,4000}")
_DEFAULT_MASKING = Masking()
_SAFETY_MARGIN_CHARS = 210  # the end of a scanned prefix that a preview never includes


def redact_secrets[T](value: T) -> T:
    """Return a JSON value with the built-in kinds of secret masked."""
    return cast(T, _DEFAULT_MASKING.mask_value(value))


def build_redacted_preview(text: str, limit: int = 200, masking: Masking = _DEFAULT_MASKING) -> str:
    """Return a preview of `text` with its secrets masked.

    Only a prefix is scanned. It is long enough to contain the whole of any secret that starts within the preview.
    """
    for scan_chars in (limit + 250, limit * 4 + 4000):
        word_match = _REST_OF_WORD.match(text, scan_chars)
        prefix = text[: word_match.end() if word_match else scan_chars]
        masked_prefix = masking.mask_text(prefix)
        if len(prefix) == len(text):
            return make_preview(masked_prefix, limit)
        # Masking shortens the text. If too little remains, the preview could include a secret that the prefix splits.
        if len(" ".join(masked_prefix.split())) > limit + _SAFETY_MARGIN_CHARS:
            break
    else:
        masked_prefix = masked_prefix[: max(0, len(masked_prefix) - _SAFETY_MARGIN_CHARS)] or masked_prefix[:limit]
    return make_preview(f"{masked_prefix}…", limit)

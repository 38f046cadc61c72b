"""Redaction of logs and traces, regardless of an agent's masking rules."""

import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from perdure.core.masking.masker import Masking
from perdure.core.utils.text import replace_surrogates, to_text

_SECRET_VARIABLE = re.compile(r"(?i)(?:^|_)(?:keys?|token|secret|password)$")
_MIN_SECRET_CHARS = 12  # a shorter value, such as "unused", would be found in ordinary text
# Only logs and traces hide these fields. `Masking` does not, because a model may need a pagination token.
_SECRET_FIELD = re.compile(r"(?i)(?:^|[\W_])(?:token|cookie|authorization|credentials?)$")
_MAX_SECRET_CHARS = 500
_MAX_DEPTH = 20

# The masking patterns of the agent that the running activity works for.
AGENT_PATTERNS: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("perdure.patterns", default=())


class Redactor:
    """Redacts the built-in kinds of secret, an agent's `patterns`, and the keys in this process's environment."""

    def __init__(self, patterns: Mapping[str, str] = {}) -> None:
        self._masking = Masking(patterns)
        self._environment_secrets = [
            secret
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name)
            for secret in map(str.strip, value.split(","))
            if len(secret) >= _MIN_SECRET_CHARS
        ]

    def redact_text(self, text: str) -> str:
        """Return `text` with each secret replaced by its kind."""
        return self._masking.mask_text(self._redact_environment_secrets(text))

    def redact_value(self, value: Any) -> Any:
        """Convert any object to a redacted JSON value."""
        return self._masking.mask_value(self._convert_to_json(value, _MAX_DEPTH))

    def redact_and_truncate(self, value: Any, limit: int) -> Any:
        """Return a redacted value, or the start of its text if it is long. Truncating last never splits a secret."""
        text = to_text(value)
        if len(text) <= limit + _MAX_SECRET_CHARS:
            return self.redact_value(value)
        return self.redact_text(text[: limit + _MAX_SECRET_CHARS])[:-_MAX_SECRET_CHARS][:limit] + "…"

    def _redact_environment_secrets(self, text: str) -> str:
        for secret in self._environment_secrets:
            text = text.replace(secret, "[key]")
        return replace_surrogates(text)

    def _convert_to_json(self, value: Any, remaining_depth: int) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if remaining_depth and isinstance(value, Mapping):
            fields = ((replace_surrogates(str(name)), item) for name, item in value.items())
            return {
                name: "[key]" if _is_secret_field(name, item) else self._convert_to_json(item, remaining_depth - 1)
                for name, item in fields
            }
        if remaining_depth and isinstance(value, list | tuple):
            return [self._convert_to_json(item, remaining_depth - 1) for item in value]
        return self._redact_environment_secrets(value if isinstance(value, str) else repr(value))


def _is_secret_field(name: str, value: Any) -> bool:
    return bool(_SECRET_FIELD.search(name)) and not (value is None or isinstance(value, bool | float))


@lru_cache(64)
def get_redactor(*patterns: tuple[str, str]) -> Redactor:
    """Return a cached redactor for the given pairs of a name and a pattern."""
    return Redactor(dict(patterns))

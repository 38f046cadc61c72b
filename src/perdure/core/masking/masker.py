"""`Masking`, an agent's masking rules, and `Masker`, which applies them to a text, a text range or a JSON value."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from perdure.core.errors import PerdureError
from perdure.core.masking.patterns import SecretSpan, classify_field, find_secrets

# The placeholder that a model sees for one secret, such as `[card number ~3f9a1c2b7e]`. Groups: kind, tag.
PLACEHOLDER_PATTERN = re.compile(r"\[([^\[\]\n~]{1,60}) ~([0-9a-f]{10})\]")
_SCAN_MARGIN_CHARS = 13_000  # scanned on each side of a range; the longest private key fits in it
_JSON_ESCAPE = re.compile(r"\\.")
_WHITESPACE_BY_ESCAPE = {"\\n": " \n", "\\r": " \n", "\\t": " \t"}
_NUMERIC_ID = re.compile(r"[A-Za-z]{0,3}[\d .-]{6,24}[A-Za-z]?")


class Masker:
    """Irreversibly replaces each secret with its kind. For text that a model sees, use `PlaceholderMasker`."""

    def __init__(self, patterns: Mapping[str, str], enabled: bool = True) -> None:
        self._patterns = patterns
        self.enabled = enabled

    def create_placeholder(self, secret: str, kind: str, is_certain: bool) -> str:
        """Return the text that replaces `secret`."""
        return f"[{kind}]"

    def mask_text(self, text: str) -> str:
        """Return `text` with each secret replaced."""
        return self.mask_range(text, 0, len(text))[0]

    def mask_range(self, text: str, start: int, end: int, *, is_json: bool = False) -> tuple[str, int]:
        """Return `text[start:end]` masked, and the end index, which is extended to include a secret that crosses it."""
        if not self.enabled:
            return text[start:end], end
        window_start = max(0, start - _SCAN_MARGIN_CHARS)
        window_end = end + min(_SCAN_MARGIN_CHARS, max(end - start, 1000))
        window = text[window_start:window_end]
        position = start - window_start
        range_end = end - window_start

        segments = []
        for span in self._find_spans(window, is_json):
            if span.end > position and span.start < range_end:
                secret = window[span.start : span.end]
                if is_json:
                    with suppress(ValueError):  # A user's pattern can match across several strings.
                        secret = json.loads(f'"{secret}"')
                segments += [window[position : span.start], self.create_placeholder(secret, span.kind, span.is_certain)]
                position = span.end
        segments.append(window[position:range_end])
        return "".join(segments), window_start + max(position, range_end)

    def mask_prefix(self, value: Any, limit: int) -> str:
        """Return the first `limit` characters of a JSON value's text, masked."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > limit:
            return self.mask_range(text, 0, limit, is_json=text is not value)[0] + "…"
        masked_value = self.mask_value(value)
        return masked_value if isinstance(masked_value, str) else json.dumps(masked_value, ensure_ascii=False)

    def mask_value(self, value: Any) -> Any:
        """Return a copy of a JSON value with its strings, long integers and secret fields masked."""
        if not self.enabled:
            return value
        if isinstance(value, dict):
            return {self._mask_field_name(name): self._mask_field(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return self._mask_list(value)
        if isinstance(value, int) and value >= 10**12:  # It is long enough to be a card number.
            masked_text = self.mask_text(str(value))
            return value if masked_text == str(value) else masked_text
        return self.mask_text(value) if isinstance(value, str) else value

    def _mask_field_name(self, name: Any) -> Any:
        """Leave a field's name unmasked, since two masked names could become the same."""
        return name

    def _mask_list(self, values: list[Any] | tuple[Any, ...]) -> list[Any]:
        # Numbers are scanned together, because in a list of ids, one that passes the Luhn check is also an id.
        if len(values) > 2 and all(isinstance(item, int | str) and str(item).isdecimal() for item in values):
            lines = "\n".join(map(str, values))
            if not self._patterns and self.mask_text(lines) == lines:
                return list(values)
        return [self.mask_value(item) for item in values]

    def _mask_field(self, name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
            return self.mask_value(value)
        text = str(value)
        kind = classify_field(name, text)
        if kind and not PLACEHOLDER_PATTERN.fullmatch(text):
            return self.create_placeholder(text, kind, any(span.is_certain for span in find_secrets(text)))
        if not _NUMERIC_ID.fullmatch(text):
            return self.mask_value(value)

        # The field's name labels the number, as in `order_id` or `passport_number`.
        label = f"{name.replace('_', ' ')}: "
        masked_text, _ = self.mask_range(label + text, len(label), len(label + text))
        if masked_text != text:
            return masked_text
        custom_span = next(self._find_custom_spans(text, is_json=False), None) if self._patterns else None
        return self.create_placeholder(text, custom_span.kind, is_certain=False) if custom_span else value

    def _find_spans(self, text: str, is_json: bool) -> list[SecretSpan]:
        """Return the secrets in `text` in order. Overlapping spans are merged, and placeholders are skipped."""
        if is_json:  # Replace escapes with text of the same length, so that indices stay valid.
            text = _JSON_ESCAPE.sub(lambda escape: _WHITESPACE_BY_ESCAPE.get(escape[0], escape[0]), text)
        placeholder_ranges = [match.span() for match in PLACEHOLDER_PATTERN.finditer(text)] if "~" in text else []
        spans: list[SecretSpan] = []
        for span in sorted(
            [*find_secrets(text), *self._find_custom_spans(text, is_json)], key=lambda candidate: candidate.start
        ):
            previous_index = bisect_left(placeholder_ranges, (span.end, 0)) - 1
            if previous_index >= 0 and placeholder_ranges[previous_index][1] > span.start:
                continue
            if spans and span.start < spans[-1].end:
                last_span = spans[-1]
                spans[-1] = last_span._replace(
                    end=max(last_span.end, span.end), is_certain=last_span.is_certain or span.is_certain
                )
            else:
                spans.append(span)
        return spans

    def _find_custom_spans(self, text: str, is_json: bool) -> Iterator[SecretSpan]:
        """Yield the matches of the user's own patterns."""
        flags = re.NOFLAG
        if is_json and self._patterns:
            # A pattern may be anchored to a whole string, so each JSON string is put on its own line.
            text = text.replace('"', "\n")
            flags = re.MULTILINE
        for kind, pattern in self._patterns.items():
            yield from (SecretSpan(*match.span(), kind) for match in re.finditer(pattern, text, flags) if match[0])


@dataclass(frozen=True)
class Masking:
    """The rules for masking secrets before they reach a model, a memory or a log.

    Card numbers, national ids, passwords and keys are detected by default. Masking is idempotent.

    Args:
        patterns: Additional regular expressions to mask, by the name that replaces each match, such as
            `{"patient id": r"PT-\\d{6}"}`.
        enabled: Whether to mask. If false, all text is left unchanged.

    Raises:
        PerdureError: `patterns` is not a mapping, or one of its values is not a valid regular expression.
    """

    patterns: Mapping[str, str] = field(default_factory=dict)
    enabled: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.patterns, Mapping):
            raise PerdureError('Masking takes patterns by name, such as {"patient id": r"PT-\\d{6}"}.')
        for name, pattern in self.patterns.items():
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise PerdureError(f"The masking pattern {name!r} is not a regular expression: {error}.") from None

    def mask_text(self, text: str) -> str:
        """Return `text` with each secret replaced by its kind in brackets, such as `[card number]`."""
        return Masker(self.patterns, self.enabled).mask_text(text)

    def mask_value(self, value: Any) -> Any:
        """Mask every string of a JSON value, card numbers held as integers, and fields with names like `password`."""
        return Masker(self.patterns, self.enabled).mask_value(value)

"""Reversible masking. A pattern can match a value that is not a secret, and that must not corrupt anyone's data."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, override

from perdure.core.masking.masker import PLACEHOLDER_PATTERN, Masker
from perdure.core.masking.patterns import SecretSpan

# A tag is also matched on its own, because a model may copy a placeholder without its brackets.
TAG_PATTERN = re.compile(r"~([0-9a-f]{10})(?![0-9a-f])")
_BUILTIN_KINDS = "card number|national id|password|key"
_UNTAGGED_PLACEHOLDER = re.compile(rf"(?<![\w\])])\[({_BUILTIN_KINDS})\]")
_PARTIAL_PLACEHOLDER = re.compile(rf"\[(?:{_BUILTIN_KINDS}) ~|~[0-9a-f]{{10}}\]|\[[a-z][a-z ]{{0,40}} \Z")
# A whole placeholder, or what may be the start of one at the end of a partial text.
_PLACEHOLDER_OR_PREFIX = re.compile(rf"{PLACEHOLDER_PATTERN.pattern}|\[[^\[\]\n]{{0,72}}\Z")
_DUMMY_TAG = "0" * 10
_MIN_RESTORED_SECRET_CHARS = 4


@dataclass(frozen=True)
class Secret:
    """The value behind a placeholder. `is_certain` has the same meaning as in `SecretSpan`."""

    value: str
    kind: str
    is_certain: bool


class InvalidPlaceholderError(ValueError):
    """A placeholder cannot be restored. The message is sent to the model."""


class PlaceholderMasker(Masker):
    """Replaces each secret with a tagged placeholder, from which the secret can be restored.

    The tag is a keyed hash of the secret. It is stable for one `salt`, which lasts for a whole conversation. No model
    sees the salt, so a short secret cannot be brute-forced from its tag.
    """

    def __init__(self, patterns: Mapping[str, str], enabled: bool, salt: str) -> None:
        super().__init__(patterns, enabled)
        self.salt = salt
        # The masked secrets that are not in the database yet, by tag.
        self.unsaved_secrets: dict[str, Secret] = {}
        # The secrets that tools have received, by tag. A result can contain one without the label that identified it.
        self.restored_secrets: dict[str, Secret] = {}

    @override
    def create_placeholder(self, secret: str, kind: str, is_certain: bool) -> str:
        secret_bytes = secret.encode(errors="surrogatepass")
        tag = hashlib.blake2b(secret_bytes, key=self.salt.encode(), digest_size=5).hexdigest()
        previous_secret = self.unsaved_secrets.get(tag)
        kind = re.sub(r"[\[\]\n~]", " ", kind)[:60] or "secret"
        self.unsaved_secrets[tag] = Secret(
            secret, kind, is_certain or bool(previous_secret and previous_secret.is_certain)
        )
        return f"[{kind} ~{tag}]"

    def mask_restored_secrets(self, text: str) -> str:
        """Mask only the secrets that tools have received. This is for a preview, which is scanned afterwards."""
        for span in sorted(self._find_restored_spans(text), reverse=True):
            text = f"{text[: span.start]}[{span.kind}]{text[span.end :]}"
        return text

    def _mask_field_name(self, name: Any) -> Any:
        return self.mask_text(name) if isinstance(name, str) and len(name) > 8 and not name.isalpha() else name

    def _find_custom_spans(self, text: str, is_json: bool) -> Iterator[SecretSpan]:
        yield from super()._find_custom_spans(text, is_json)
        yield from self._find_restored_spans(text)

    def _find_restored_spans(self, text: str) -> Iterator[SecretSpan]:
        """Yield each occurrence in `text` of a secret that a tool has received."""
        for secret in list(self.restored_secrets.values()):
            if len(secret.value) >= _MIN_RESTORED_SECRET_CHARS and secret.value in text:
                whole_word_matches = re.finditer(rf"(?<![A-Za-z\d]){re.escape(secret.value)}(?![A-Za-z\d])", text)
                yield from (SecretSpan(*match.span(), secret.kind, secret.is_certain) for match in whole_word_matches)


def may_contain_placeholder(text: str) -> bool:
    """Return whether `text` contains a placeholder, including a partial or untagged one."""
    return bool(TAG_PATTERN.search(text) or _PARTIAL_PLACEHOLDER.search(text) or _UNTAGGED_PLACEHOLDER.search(text))


def find_tags(value: Any) -> set[str]:
    """Return the placeholder tags in all strings of a JSON value."""
    tags: set[str] = set()

    def collect_tags(text: str) -> str:
        tags.update(TAG_PATTERN.findall(text))
        return text

    map_strings(value, collect_tags)
    return tags


def restore_placeholders(
    value: Any, secrets: Mapping[str, Secret], *, allow_certain: bool, allow_untagged: bool = False
) -> Any:
    """Return a JSON value with each placeholder replaced by its value from `secrets`.

    With `allow_untagged`, a string such as `[card number]` is left unchanged.

    Raises:
        InvalidPlaceholderError: A placeholder is unknown or partial, or is a certain secret without `allow_certain`.
    """

    def restore_match(match: re.Match[str]) -> str:
        secret = secrets.get(match[2])
        if not secret:
            raise InvalidPlaceholderError(_describe_unknown_placeholder(match[0]))
        if secret.is_certain and not allow_certain:
            raise InvalidPlaceholderError(
                f"{match[0]} stands for a secret, which only a tool that is declared to take secrets may get. "
                "Leave it out, or say that it cannot be passed on"
            )
        return secret.value

    def restore_text(text: str) -> str:
        if _UNTAGGED_PLACEHOLDER.fullmatch(text.strip()) and not allow_untagged:
            raise InvalidPlaceholderError(_describe_unknown_placeholder(text.strip()))
        remaining_text = PLACEHOLDER_PATTERN.sub("-", text) if "~" in text else text[-50:]
        if _PARTIAL_PLACEHOLDER.search(remaining_text) or any(
            tag in secrets for tag in TAG_PATTERN.findall(remaining_text)
        ):
            raise InvalidPlaceholderError("A placeholder is incomplete. Copy it whole, with its brackets")
        return PLACEHOLDER_PATTERN.sub(restore_match, text) if "~" in text else text

    return map_strings(value, restore_text)


def reveal_placeholders(value: Any, secrets: Mapping[str, Secret]) -> Any:
    """Restore the placeholders in an answer for its user, except unknown ones and certain secrets."""

    def reveal_match(match: re.Match[str]) -> str:
        secret = secrets.get(match[2])
        return secret.value if secret and not secret.is_certain else match[0]

    return map_strings(value, lambda text: PLACEHOLDER_PATTERN.sub(reveal_match, text))


def truncate_at_placeholder(partial_text: str) -> str:
    """Return the prefix of a streaming reply that `reveal_placeholders` will not change."""
    match = _PLACEHOLDER_OR_PREFIX.search(partial_text)
    return partial_text[: match.start()] if match else partial_text


def strip_tags(value: Any) -> Any:
    """Reduce each placeholder to its kind. This is for a memory, which outlives the conversation and its tags."""
    return map_strings(value, lambda text: PLACEHOLDER_PATTERN.sub(r"[\1]", text))


def add_dummy_tags(text: str) -> str:
    """Add a tag that has no value to each masked secret in a memory, before a model sees the memory.

    The secret then looks like any other placeholder, but cannot be restored.
    """
    return _UNTAGGED_PLACEHOLDER.sub(rf"[\1 ~{_DUMMY_TAG}]", text)


def _describe_unknown_placeholder(placeholder: str) -> str:
    return f"{placeholder} stands for no value of this conversation, so it cannot be used. Ask for the real value"


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value with `transform` applied to each string, including object keys."""
    if isinstance(value, dict):
        return {map_strings(name, transform): map_strings(item, transform) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value

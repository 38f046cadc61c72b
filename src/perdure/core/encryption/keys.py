"""The key ring, and the format in which database content and Temporal's payloads are encrypted.

An encrypted value has a label and a body. The label, such as `enc1:5f0c1a2b:`, identifies the format and the key. In
format 1, the body is a random 12-byte nonce and the AES-256-GCM-SIV ciphertext, with the label as associated data.
Plain GCM allows only 2^32 random nonces for each key, which a busy deployment reaches in weeks.

Stored data must remain readable, so add a new format instead of changing this one.
"""

import base64
import hashlib
import os
import re
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.settings import Settings

PLAINTEXT_LABEL = "plain"  # as the first entry of the key list: decrypt existing data, but do not encrypt
ENCRYPTED_PREFIX = "enc"  # begins every encrypted value; no JSON text starts with it
LABEL_LENGTH = 14
_LABEL_PATTERN = re.compile(r"enc1:[0-9a-f]{8}:")
_NONCE_BYTES = 12


class DecryptionError(UnavailableError):
    """This process cannot decrypt a value. The step is retried until a worker with the key runs it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retry_after=5)


def build_missing_key_error(label: str | None = None) -> DecryptionError:
    """Return the error for a `label` whose key or format is unknown to this process."""
    if label and not _LABEL_PATTERN.fullmatch(label):
        return DecryptionError(
            "Some data is encrypted in a format that this version of Perdure does not know. Upgrade it."
        )
    return DecryptionError(
        f"Some data is encrypted with {f'the key {get_key_id(label)}' if label else 'a key'}, which is not in "
        "PERDURE_ENCRYPTION_KEYS. Add that key to the list; the data is intact."
    )


def get_key_id(label: str) -> str:
    """Return the key id in `label`."""
    return label.removeprefix("enc1:").rstrip(":")


def generate_key() -> str:
    """Return a random 256-bit key in URL-safe base64."""
    return base64.urlsafe_b64encode(os.urandom(32)).decode().rstrip("=")


class KeyRing:
    """The keys in PERDURE_ENCRYPTION_KEYS. The first encrypts, and all decrypt. An empty key ring is falsy."""

    def __init__(self, key_list: str = "") -> None:
        key_texts = key_list.replace(",", " ").split()
        writes_plaintext = key_texts[:1] == [PLAINTEXT_LABEL]
        entries = list(enumerate(key_texts, 1))
        self._ciphers = dict(
            _create_cipher(text, index) for index, text in (entries[1:] if writes_plaintext else entries)
        )
        self.labels = list(self._ciphers)
        # The label of the key that encrypts new data. None if new data stays plain.
        self.active_label = self.labels[0] if self.labels and not writes_plaintext else None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the key ring of `settings.encryption_keys`."""
        return cls(settings.encryption_keys.get_secret_value() if settings.encryption_keys else "")

    def __bool__(self) -> bool:
        return bool(self.labels)

    def encrypt(self, data: bytes) -> bytes:
        """Encrypt `data` with the active key, and return the body. Store it together with `active_label`."""
        assert self.active_label
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._ciphers[self.active_label].encrypt(nonce, data, self.active_label.encode())

    def decrypt(self, label: str, body: bytes) -> bytes:
        """Decrypt and authenticate `body` with the key that `label` names."""
        if not (cipher := self._ciphers.get(label)):
            raise build_missing_key_error(label)
        try:
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], label.encode())
        except InvalidTag, ValueError:
            raise _create_corruption_error(label) from None

    def encode_column(self, data: bytes) -> str:
        """Return the column value for the JSON `data`: the label and the base64 body, or plaintext without a key."""
        return self.active_label + base64.b64encode(self.encrypt(data)).decode() if self.active_label else data.decode()

    def decode_column(self, column_value: str) -> bytes:
        """Return the JSON in `column_value`, decrypted if it starts with a key label."""
        if not column_value.startswith(ENCRYPTED_PREFIX):
            return column_value.encode()
        try:
            body = base64.b64decode(column_value[LABEL_LENGTH:])
        except ValueError:
            body = b""
        return self.decrypt(column_value[:LABEL_LENGTH], body)


def _create_cipher(key_text: str, index: int) -> tuple[str, AESGCMSIV]:
    # The message must not show the entry, which may be a real key with a typo.
    if not re.fullmatch(r"[\w+/-]{43}=?", key_text, re.ASCII):
        raise PerdureError(
            f"Entry {index} of PERDURE_ENCRYPTION_KEYS is not a key, which is 32 bytes in base64. "
            "Make one with `perdure keys new`, and put commas between several."
        )
    key = base64.urlsafe_b64decode(key_text.rstrip("=") + "=")
    return f"enc1:{hashlib.sha256(b'perdure key id' + key).hexdigest()[:8]}:", AESGCMSIV(key)


def _create_corruption_error(label: str) -> DecryptionError:
    return DecryptionError(
        f"Some data was changed after the key {get_key_id(label)} encrypted it. Restore it from a backup."
    )

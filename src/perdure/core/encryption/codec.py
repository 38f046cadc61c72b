"""Encrypts Temporal's payloads: inputs, results, summaries and failure messages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Self

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.plugin import SimplePlugin

from perdure.core import upcasting
from perdure.core.encryption.keys import DecryptionError, KeyRing

ENCODED_FAILURE_MESSAGE = "Encoded failure"  # the placeholder that Temporal's own SDKs use
ENCRYPTED_ENCODING = "binary/perdure-encrypted"
_ENCODING = ENCRYPTED_ENCODING.encode()


class EncryptionCodec(PayloadCodec, WithSerializationContext):
    """Encrypts and decrypts payloads. `decode` returns plaintext payloads unchanged.

    `inner` is the client's existing codec, such as compression. It runs before encryption and after decryption.
    """

    def __init__(self, keys: KeyRing, inner: PayloadCodec | None = None) -> None:
        self.keys = keys
        self.inner = inner

    def with_context(self, context: SerializationContext) -> Self:
        """Return a codec for the serialization `context`."""
        if isinstance(self.inner, WithSerializationContext):
            return type(self)(self.keys, self.inner.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Encrypt `payloads` with the active key."""
        if self.inner:
            payloads = await self.inner.encode(payloads)
        if not self.keys.active_label:
            return list(payloads)
        metadata = {"encoding": _ENCODING, "label": self.keys.active_label.encode()}
        return [Payload(metadata=metadata, data=self.keys.encrypt(payload.SerializeToString())) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Decrypt the encrypted `payloads`, and pass all of them to the inner codec, if there is one."""
        decrypted_payloads = [
            self._decrypt_payload(payload) if payload.metadata.get("encoding") == _ENCODING else payload
            for payload in payloads
        ]
        return await self.inner.decode(decrypted_payloads) if self.inner else decrypted_payloads

    def _decrypt_payload(self, payload: Payload) -> Payload:
        label = upcasting.upcast_key_label(payload.metadata.get("label", b"?").decode(errors="replace"))
        return Payload.FromString(self.keys.decrypt(label, payload.data))


def build_data_converter(base_converter: DataConverter | None, keys: KeyRing) -> DataConverter:
    """Return a copy of `base_converter` that uses `keys` instead of any keys that it had."""
    base_converter = base_converter or DataConverter.default
    if not keys:
        return base_converter
    codec = base_converter.payload_codec
    failure_converter_class = base_converter.failure_converter_class
    codec = EncryptionCodec(keys, codec.inner if isinstance(codec, EncryptionCodec) else codec)
    return replace(
        base_converter,
        payload_codec=codec,
        failure_converter_class=_create_failure_converter_class(failure_converter_class)
        if keys.active_label
        else failure_converter_class,
    )


def add_encryption(client: Client, keys: KeyRing) -> Client:
    """Return a client that shares the connection of `client` and encrypts with `keys`."""
    codec = client.data_converter.payload_codec
    if not keys or (
        isinstance(codec, EncryptionCodec)
        and (codec.keys.active_label, codec.keys.labels) == (keys.active_label, keys.labels)
    ):
        return client
    # Add the keys as the last plugin, since an earlier plugin may replace the client's converter with its own.
    config = client.config()
    encryption_plugin = SimplePlugin(
        "perdure-encryption", data_converter=lambda base_converter: build_data_converter(base_converter, keys)
    )
    config["plugins"] = [*config["plugins"], encryption_plugin]
    return Client(**config)


@cache
def _create_failure_converter_class(base_class: Any) -> Any:
    """Return a subclass of `base_class` that moves a failure's message and stack trace into a payload.

    A codec receives only payloads, so it could not encrypt those fields otherwise.
    """

    class EncodingFailureConverter(base_class):  # type: ignore[misc]
        def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
            super().to_failure(exception, payload_converter, failure)
            # This message stays unencrypted, because it reports that the worker's and the reader's keys differ.
            if isinstance(exception, DecryptionError):
                failure.stack_trace = ""
                return
            while True:
                if not failure.HasField("encoded_attributes") or failure.message != ENCODED_FAILURE_MESSAGE:
                    attributes = {"message": failure.message, "stack_trace": failure.stack_trace}
                    failure.encoded_attributes.CopyFrom(payload_converter.to_payload(attributes))
                    failure.message = ENCODED_FAILURE_MESSAGE
                    failure.stack_trace = ""
                if not failure.HasField("cause"):
                    return
                failure = failure.cause

    return EncodingFailureConverter

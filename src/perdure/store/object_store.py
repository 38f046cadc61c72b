"""The object store that PERDURE_FILES_URL names."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore import exceptions, store

from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.utils.text import make_preview

_SCHEMES = ("s3", "gs", "az", "abfs", "abfss", "file")
_ACCESS_DENIED_ERRORS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError)
_ACCESS_DENIED_CODES = ("AccessDenied", "InvalidToken")  # S3 can send these with a status other than 401 or 403
_OPTIONS: dict[str, Any] = {
    # Plain HTTP is used only if the endpoint's URL has that scheme.
    "client_options": {"allow_http": True, "timeout": timedelta(minutes=5)},
    "retry_config": {"max_retries": 2},
}


class ObjectAccessError(PerdureError):
    """The object store denies a request. Unlike an outage, this lasts until the credentials or permissions change."""


class ObjectStore:
    """An S3, GCS, Azure or file system store.

    Each method raises `ObjectAccessError` if access is denied, and `UnavailableError` on any other failure.
    """

    def __init__(self, url: str) -> None:
        url_parts = urlsplit(url)
        if url_parts.scheme not in _SCHEMES or url_parts.password or url_parts.query:
            raise PerdureError(
                "PERDURE_FILES_URL must be like s3://bucket/folder, gs://bucket, az://container or file:///folder. "
                "Give the endpoint and the credentials in the provider's own variables, such as AWS_ENDPOINT_URL."
            )
        self.url = url
        with self._translate_errors("access"):
            options: dict[str, Any] = {"mkdir": True} if url_parts.scheme == "file" else _OPTIONS
            self._store = store.from_url(url, **options)

    async def put_object(self, name: str, data: bytes) -> None:
        """Write `data` to the object `name`."""
        with self._translate_errors("writing (on S3, s3:PutObject)"):
            await self._store.put_async(name, data, use_multipart=False)

    async def get_object(self, name: str) -> bytes | None:
        """Return the data of the object `name`, or None if it does not exist."""
        with self._translate_errors("reading (on S3, s3:GetObject)"):
            return await self._read_object(name)

    async def delete_object(self, name: str) -> None:
        """Delete the object `name`, if it exists."""
        with self._translate_errors("deleting (on S3, s3:DeleteObject)"), suppress(FileNotFoundError):
            await self._store.delete_async(name)

    async def check_access(self) -> None:
        """Make one request of each kind, to detect a wrong bucket or a missing permission at startup."""
        name = f"check-{uuid.uuid4().hex}"
        await self.put_object(name, b"check")
        try:
            await self.get_object(name)
        finally:
            await self.delete_object(name)
        # S3 answers 403 instead of 404 to a caller who may not list the bucket.
        with self._translate_errors("looking up an object that does not exist (on S3, s3:ListBucket)"):
            await self._read_object(name)

    async def _read_object(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(await (await self._store.get_async(name)).bytes_async())
        return None

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            message = str(error).partition("\n\nDebug source")[0]
            cause = (
                code_match[1]
                if (code_match := re.search(r"<Code>(\w+)</Code>", message))
                else make_preview(message, 300)
            )
            if isinstance(error, _ACCESS_DENIED_ERRORS) or cause in _ACCESS_DENIED_CODES:
                raise ObjectAccessError(
                    f"The file store {self.url} denied {operation}: {cause}. "
                    "Grant that permission, or check the credentials, such as AWS_ACCESS_KEY_ID."
                ) from None
            raise UnavailableError(
                f"The file store {self.url} failed: {cause}. "
                "Check its name, endpoint and credentials, such as AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."
            ) from None

"""Stores files and their owners. A file's data is in the database or in the object store.

A file's row is written before its object and deleted after it, so that `forget` can always find the object.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from perdure.app.file import File
from perdure.core.encryption.keys import PLAINTEXT_LABEL, DecryptionError, get_key_id
from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.logging import log, log_notice
from perdure.core.payloads.files import FileInfo
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.core.utils.text import compute_digest, make_preview
from perdure.store import secure_delete
from perdure.store.database import Database
from perdure.store.object_store import ObjectAccessError, ObjectStore
from perdure.store.schema import files, task_files

_PAGE_SIZE = 100
_IS_EXTERNAL = files.c.data.is_(None)


class FileMissingError(PerdureError):
    """The file does not exist, or belongs to another owner."""


@dataclass(frozen=True)
class FileOwner:
    """The tenant and user that a file belongs to."""

    tenant: str | None
    user: str | None

    @property
    def condition(self) -> sa.ColumnElement[bool]:
        """The SQL condition that matches this owner's files."""
        return (files.c.tenant == self.tenant) & (files.c.user == self.user)


class FileStore:
    """Stores files in the database or in the object store."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys = database.keys
        self._label = database.keys.active_label or PLAINTEXT_LABEL

    async def add_file(self, file: File, owner: FileOwner, seed: str) -> FileInfo:
        """Store `file`. Its id is derived from `seed`, `owner` and its content, so this is idempotent."""
        is_inline = not self._database.object_store
        info, row = await run_in_thread_if_long(
            len(file.data), lambda: self._build_row(file, owner, seed, with_data=is_inline)
        )
        [(label, inline_size)] = await self._database.execute(self._build_upsert(), row)
        if inline_size is None:
            await self._write_data(info.id, file.data, label if self._database.object_store else None)
        return info

    def add_file_in_transaction(self, connection: sa.Connection, file: File, owner: FileOwner, seed: str) -> FileInfo:
        """Store `file` in the caller's transaction. Its data stays in the database until `move_to_object_store`."""
        info, row = self._build_row(file, owner, seed, with_data=True)
        connection.execute(self._build_upsert(), row)
        return info

    async def move_to_object_store(self, id: str, owner: FileOwner) -> None:
        """Move the file's data to the object store, if one is configured."""
        if self._database.object_store:
            await self._write_data(id, (await self.get_file(id, owner)).data, None)

    async def get_owner_and_tasks(self, id: str) -> tuple[FileOwner, dict[str, datetime]] | None:
        """Return the owner of the file `id` and, by root key, when its newest tasks added it. None if it is missing."""
        owner_rows = await self._database.execute(sa.select(files.c.tenant, files.c.user).where(files.c.key == id))
        if not owner_rows:
            return None
        task_query = sa.select(task_files.c.root, task_files.c.added_at).where(task_files.c.file == id)
        task_rows = await self._database.execute(task_query.order_by(task_files.c.added_at.desc()).limit(_PAGE_SIZE))
        return FileOwner(*owner_rows[0]), {row.root: row.added_at for row in task_rows}

    async def get_info(self, id: str, owner: FileOwner) -> FileInfo:
        """Return the name, media type and size of the file `id`."""
        return FileInfo(id, *await self._require_row(id, owner, files.c.name, files.c.media_type, files.c.size))

    async def get_file(self, id: str, owner: FileOwner) -> File:
        """Return the file `id` with its decrypted data."""
        columns = files.c["name", "media_type", "label", "data"]
        for _ in range(2):  # key rotation can replace the object between the two reads
            name, media_type, label, body = await self._require_row(id, owner, *columns)
            if body is None:
                body = await self._call_object_store(ObjectStore.get_object, _get_object_name(id, label))
            if body is not None:
                data = body if label == PLAINTEXT_LABEL else await asyncio.to_thread(self._keys.decrypt, label, body)
                return File(name, media_type, data)
        raise FileMissingError(
            f"The file {id} is missing from the file store. Check that PERDURE_FILES_URL has not changed."
        )

    async def delete_owned(self, owner: FileOwner) -> int:
        """Delete the files of `owner`, and return their number."""
        return await self._delete_files(owner.condition)

    async def delete_unused(self, before: datetime) -> int:
        """Delete the files that were stored earlier than `before` and belong to no task, and return their number."""
        return await self._delete_files(
            files.c.stored_at < before, ~sa.exists().where(task_files.c.file == files.c.key)
        )

    async def count_by_key(self) -> Counter[str]:
        """Return the number of files for each key label."""
        counts = await self._database.execute(sa.select(files.c.label, sa.func.count()).group_by(files.c.label))
        return Counter({row[0]: row[1] for row in counts})

    async def reencrypt_files(self) -> AsyncIterator[None]:
        """Re-encrypt each file with the active key, and yield after each one. Unreadable files are skipped."""
        query = sa.select(files.c.key, files.c.tenant, files.c.user, files.c.label, _IS_EXTERNAL)
        query = page_query = query.where(files.c.label != self._label).order_by(files.c.key).limit(_PAGE_SIZE)
        while page := await self._database.execute(page_query):
            for id, tenant, user, label, is_external in page:
                try:
                    file = await self.get_file(id, FileOwner(tenant, user))
                except FileMissingError, DecryptionError:
                    continue
                await self._write_data(id, file.data, label if is_external else None)
                yield
            page_query = query.where(files.c.key > page[-1][0])

    def _build_row(
        self, file: File, owner: FileOwner, seed: str, *, with_data: bool
    ) -> tuple[FileInfo, dict[str, Any]]:
        content_hash = hashlib.sha256(file.data).hexdigest()
        id = compute_digest(seed, owner.tenant, owner.user, file.name, file.media_type, content_hash)
        info = FileInfo(id, file.name, file.media_type, len(file.data))
        row = {"key": id, "name": info.name, "media_type": info.media_type, "size": info.size, **vars(owner)}
        return info, row | {
            "stored_at": get_utc_now(),
            "label": self._label,
            "data": self._encrypt_data(file.data) if with_data else None,
        }

    def _build_upsert(self) -> sa.Executable:
        insert = self._database.build_insert(files)
        upsert = insert.on_conflict_do_update(index_elements=["key"], set_={"stored_at": insert.excluded.stored_at})
        return upsert.returning(files.c.label, sa.func.length(files.c.data))  # old SQLite misevaluates IS NULL here

    def _encrypt_data(self, data: bytes) -> bytes:
        return self._keys.encrypt(data) if self._keys.active_label else data

    async def _write_data(self, id: str, data: bytes, old_label: str | None) -> None:
        """Encrypt `data` with the active key and store it. `old_label` is that of an existing object to replace."""
        body = await asyncio.to_thread(self._encrypt_data, data)
        is_external = bool(self._database.object_store)
        try:
            if is_external:
                await self._call_object_store(ObjectStore.put_object, _get_object_name(id, self._label), body)
        except ObjectAccessError as error:
            if not self._database.retries_outages:
                raise
            # A worker may hold the result of a write, which must not be lost.
            log.error("storing a file in the database, since the file store denied it", error=str(error))
            is_external = False
        update = files.update().where(files.c.key == id).values(label=self._label, data=None if is_external else body)
        if not await self._database.execute(update.returning(files.c.key)) and is_external:  # deleted concurrently
            await self._call_object_store(ObjectStore.delete_object, _get_object_name(id, self._label))
        if old_label and old_label != self._label:
            await self._call_object_store(ObjectStore.delete_object, _get_object_name(id, old_label))

    async def _require_row(self, id: str, owner: FileOwner, *columns: Any) -> tuple[Any, ...]:
        if isinstance(id, str) and id.isascii() and id.isalnum():
            for row in await self._database.execute(sa.select(*columns).where(files.c.key == id, owner.condition)):
                return tuple(row)
        raise FileMissingError(
            f"The file {make_preview(str(id), 40)!r} was not found. Give the tenant and user that it was stored for."
        )

    async def _delete_files(self, *conditions: sa.ColumnElement[bool]) -> int:
        deleted_count = 0
        query = sa.select(files.c.key, files.c.label, _IS_EXTERNAL).where(*conditions).limit(_PAGE_SIZE)

        async def delete_rows() -> None:
            async with secure_delete.begin_secure_delete(self._database) as connection:
                await connection.execute(task_files.delete().where(task_files.c.file.in_(ids)))
                await connection.execute(files.delete().where(files.c.key.in_(ids)))

        while page := await self._database.execute(query):
            # An interrupted key rotation or move can have left an object under the active key.
            object_names = {_get_object_name(id, label) for id, label, is_external in page if is_external}
            object_names |= {_get_object_name(id, self._label) for id, _, _ in page if self._database.object_store}
            await asyncio.gather(*(self._call_object_store(ObjectStore.delete_object, name) for name in object_names))
            ids = [id for id, _, _ in page]
            await self._database.run_with_retry(delete_rows)
            deleted_count += len(ids)
        return deleted_count

    async def _call_object_store[T](self, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Call `method` on the object store. A worker retries during an outage, so that no tool result is lost."""
        if not (object_store := self._database.object_store):
            raise UnavailableError("A file is in an object store. Set PERDURE_FILES_URL to the same value everywhere.")
        while True:
            try:
                return await method(object_store, *arguments)
            except UnavailableError as error:
                if not self._database.retries_outages:
                    raise
                log_notice("waiting for the file store", url=object_store.url, error=str(error))
            await asyncio.sleep(1)


def _get_object_name(id: str, label: str) -> str:
    return id if label == PLAINTEXT_LABEL else f"{id}.{get_key_id(label)}"

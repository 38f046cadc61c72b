"""Counts the stored values under each encryption key, and re-encrypts them with the active key."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import sqlalchemy as sa

from perdure.core.encryption.keys import (
    ENCRYPTED_PREFIX,
    LABEL_LENGTH,
    PLAINTEXT_LABEL,
    DecryptionError,
    build_missing_key_error,
)
from perdure.store import secure_delete
from perdure.store.column_types import EncryptedJson
from perdure.store.database import Database
from perdure.store.files import FileStore
from perdure.store.schema import definitions, metadata, tasks

_PAGE_SIZE = 200
_CHECKED_TASK_COUNT = 100


async def require_keys(database: Database) -> None:
    """Raise `DecryptionError` if this process lacks a key that the newest tasks or the definitions need.

    Call it before a worker's first write, which other workers might otherwise be unable to decrypt.
    """
    task_query = (
        sa.select(_select_key_label(tasks.c.goal)).order_by(tasks.c.started_at.desc()).limit(_CHECKED_TASK_COUNT)
    )
    for query in (task_query, sa.select(_select_key_label(definitions.c.body)).distinct()):
        for (label,) in await database.execute(query):
            if label != PLAINTEXT_LABEL and label not in database.keys.labels:
                raise build_missing_key_error(label)


async def count_by_key(database: Database) -> Counter[str]:
    """Return the number of stored values for each key label. This scans every table."""
    counts = await FileStore(database).count_by_key()
    for column in _list_encrypted_columns():
        label_query = sa.select(_select_key_label(column).label("label")).where(column.is_not(None)).subquery()
        for label, count in await database.execute(
            sa.select(label_query.c.label, sa.func.count()).group_by(label_query.c.label)
        ):
            counts[label] += count
    return counts


async def reencrypt_all(database: Database, on_progress: Callable[[int], None] = lambda reencrypted_count: None) -> int:
    """Re-encrypt every value that is not under the active key, and return their number.

    A value that cannot be decrypted is skipped. Each update is a compare-and-set, so it never overwrites a worker's
    concurrent write.
    """
    reencrypted_count = 0
    for column in _list_encrypted_columns():
        [key_column] = column.table.primary_key
        old_value = sa.bindparam("old", type_=sa.Text)
        new_value = sa.bindparam("new", type_=sa.Text)
        update = column.table.update().where(key_column == sa.bindparam("row"), _select_raw_text(column) == old_value)
        async for page in _iterate_stale_values(database, column):
            if changes := list(_reencrypt_page(database, page)):
                await database.execute(update.values({column: sa.cast(new_value, sa.Text)}), changes)
                on_progress(reencrypted_count := reencrypted_count + len(changes))
    async for _ in FileStore(database).reencrypt_files():
        on_progress(reencrypted_count := reencrypted_count + 1)
    if database.is_sqlite:  # free pages and the write-ahead log still contain the old values
        await database.execute(sa.text("VACUUM"))
        await secure_delete.truncate_wal(database)
    return reencrypted_count


async def _iterate_stale_values(database: Database, column: sa.Column[Any]) -> AsyncIterator[list[tuple[str, str]]]:
    [key_column] = column.table.primary_key
    query = sa.select(key_column, _select_raw_text(column)).where(
        column.is_not(None), _select_key_label(column) != (database.keys.active_label or PLAINTEXT_LABEL)
    )
    query = page_query = query.order_by(key_column).limit(_PAGE_SIZE)
    while page := await database.execute(page_query):
        yield [(row_key, stored_text) for row_key, stored_text in page]
        page_query = query.where(key_column > page[-1][0])


def _reencrypt_page(database: Database, page: list[tuple[str, str]]) -> Iterator[dict[str, str]]:
    for row_key, stored_text in page:
        try:
            yield {
                "row": row_key,
                "old": stored_text,
                "new": database.keys.encode_column(database.keys.decode_column(stored_text)),
            }
        except DecryptionError:
            continue


def _list_encrypted_columns() -> list[sa.Column[Any]]:
    return [column for table in metadata.sorted_tables for column in table.c if isinstance(column.type, EncryptedJson)]


def _select_raw_text(column: sa.Column[Any]) -> sa.ColumnElement[str]:
    return sa.type_coerce(column, sa.Text)


def _select_key_label(column: sa.Column[Any]) -> sa.ColumnElement[str]:
    stored_text = _select_raw_text(column)
    is_encrypted = sa.func.substr(stored_text, 1, len(ENCRYPTED_PREFIX)) == ENCRYPTED_PREFIX
    return sa.case((is_encrypted, sa.func.substr(stored_text, 1, LABEL_LENGTH, type_=sa.Text)), else_=PLAINTEXT_LABEL)

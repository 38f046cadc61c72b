"""Validates and stores the files that a client attaches to a task."""

import asyncio
import os
import stat
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perdure.app.file import File
from perdure.client.session import ClientSession
from perdure.core.errors import PerdureError
from perdure.core.payloads.files import MAX_ATTACHMENTS, MAX_FILE_BYTES, FileInfo
from perdure.core.utils.text import make_preview
from perdure.store.files import FileOwner, FileStore

Uploadable = str | os.PathLike[str] | File
Attachable = Uploadable | FileInfo | Mapping[str, Any]


def validate_files(attachments: Sequence[Attachable]) -> None:
    """Raise if any of `attachments` cannot be stored, so that an invalid list stores nothing."""
    if not isinstance(attachments, list | tuple) or len(attachments) > MAX_ATTACHMENTS:
        raise PerdureError(f'files takes a list of up to {MAX_ATTACHMENTS} files, as in files=["invoice.pdf"].')
    for attachment in attachments:
        if isinstance(attachment, File):
            _check_size(attachment.name, len(attachment.data))
        elif isinstance(attachment, str | os.PathLike):
            _check_path(attachment)
        elif not isinstance(attachment, FileInfo | Mapping):
            preview = make_preview(repr(attachment), 60)
            raise PerdureError(f"{preview} is not a file. Pass a path, a File, or the result of upload().")


async def upload_attachments(
    session: ClientSession, attachments: Sequence[Attachable], owner: FileOwner, id_seed: str
) -> list[dict[str, Any]]:
    """Upload the paths and `File`s in `attachments`, and return the `files` of a task's input.

    The result contains only references, so that no file content enters Temporal's history.
    """
    validate_files(attachments)
    references = []
    for attachment in attachments:
        if isinstance(attachment, Mapping):
            references.append(dict(attachment))
        elif isinstance(attachment, FileInfo):
            references.append({"id": attachment.id})
        else:
            file_info = await upload_file(session, attachment, owner, id_seed)
            references.append({"id": file_info.id})
    return references


async def upload_file(
    session: ClientSession, source: Uploadable, owner: FileOwner, id_seed: str | None = None
) -> FileInfo:
    """Store one file. Uploads of the same file with the same `id_seed` get the same id."""
    validate_files([source])
    file = source if isinstance(source, File) else await asyncio.to_thread(_read_file, Path(source).expanduser())
    async with session.open_database() as database:
        return await FileStore(database).add_file(file, owner, id_seed or uuid.uuid4().hex)


def _check_path(path: str | os.PathLike[str]) -> None:
    display_path = make_preview(os.fspath(path), 300)
    try:
        file_stat = Path(path).expanduser().stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        remedy = "Perdure fetches no URL, so download it first." if "://" in display_path else "Check its path."
        raise PerdureError(f"Cannot read the file {display_path}: {cause}. {remedy}") from None
    if not stat.S_ISREG(file_stat.st_mode):
        raise PerdureError(f"{display_path} is not an ordinary file. For a directory, pass each of its files.")
    _check_size(display_path, file_stat.st_size)


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise PerdureError(f"{name} is over {MAX_FILE_BYTES // 10**6} MB. Split it, or let a tool fetch what it needs.")


def _read_file(path: Path) -> File:
    try:
        return File(path.name, data=path.read_bytes())
    except OSError as error:
        raise PerdureError(f"Cannot read the file {path}: {error.strerror}. Check its permissions.") from None

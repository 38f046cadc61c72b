"""Saving the files that a task made. Their names come from tools and servers, so none is trusted."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from posixpath import splitext

from perdure.cli.render.terminal import print_line
from perdure.core.errors import PerdureError
from perdure.core.payloads.files import FileInfo
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.files import FileOwner, FileStore
from perdure.store.tasks import TaskStore

# Not the working directory itself, where a file such as conftest.py or Makefile would later be run.
DEFAULT_OUTPUT_DIRECTORY = Path("perdure-files")


async def save_files(
    settings: Settings, task_id: str, files: Sequence[FileInfo], output_directory: Path, *, stderr: bool
) -> None:
    """Write a task's output `files` to `output_directory`, and print their paths."""
    if not files:
        return
    async with Database.open_existing(settings) as database:
        task = await TaskStore(database).require_by_id(task_id)
        for file_info in files:
            data = (await FileStore(database).get_file(file_info.id, FileOwner(task.tenant, task.user))).data
            try:
                print_line(
                    ("Saved: ", "dim"), str(write_new_file(output_directory, file_info.name, data)), stderr=stderr
                )
            except OSError as error:
                raise PerdureError(
                    f"Cannot save in {output_directory}: {error.strerror}. "
                    f"The files are kept: perdure show {task_id} --save DIRECTORY"
                ) from None


def write_new_file(output_directory: Path, name: str, data: bytes) -> Path:
    """Write `data` directly in `output_directory`, under a sanitized name that is neither hidden nor in use."""
    stem, suffix = splitext(re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", name)[-1]).strip(".-"))
    stem = stem.encode()[:180].decode(errors="ignore") or "file"
    suffix = suffix[:16]
    output_directory.mkdir(parents=True, exist_ok=True)
    for copy_number in count(1):
        path = output_directory / (f"{stem}-{copy_number}{suffix}" if copy_number > 1 else stem + suffix)
        try:
            with path.open("xb") as file:
                file.write(data)
        except FileExistsError:
            continue
        return path
    raise AssertionError

"""The on-disk search index, with one directory for each partition that has been searched.

A directory is used by one process at a time. That process holds the directory's lock file, which the operating system
releases however the process exits. Another process creates its own directory for the partition instead of waiting.
"""

import asyncio
import json
import os
import shutil
import tempfile
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import filelock

from perdure.core.utils.filesystem import INDEX_DIRECTORY, create_home_subdirectory, explain_write_errors
from perdure.core.utils.text import compute_digest
from perdure.services.search.index import Checkpoint, Match, Point, Query, SearchIndexError, compute_epoch
from perdure.services.search.shard import Shard, translate_errors
from perdure.store.vectors import PartitionState

MAX_OPEN_DIRECTORIES = 32  # for each process
MAX_STORED_DIRECTORIES = 300  # an evicted directory is rebuilt from SQL when it is next needed
MIN_CHANGES_TO_COPY = 3_000  # with fewer changes, building from SQL is as fast as copying another process's directory

_CHECKPOINT_FILE = "mark"
_SHARD_DIRECTORY = "shard"
_NEW_DIRECTORY_ATTEMPTS = 3
_ZERO_BLOCK = bytes(1 << 16)


def get_directory_prefix(partition: PartitionState) -> str:
    """Return the prefix that the names of all current directories of `partition` have.

    The engine only marks a point as deleted. To remove an erased memory from disk, the prefix changes with each secure
    delete, and directories with an older prefix are removed.
    """
    generation = compute_digest(compute_epoch(partition), partition.erased)[:12]
    return f"{partition.key}.{generation}"


class EmbeddedEngine:
    """A `SearchEngine` that runs in this process, with an LRU cache of open index directories."""

    def __init__(self, home: Path) -> None:
        self._home_root = home / INDEX_DIRECTORY
        # The fallback for a read-only home, which is common in containers.
        self._temporary_root = Path(tempfile.gettempdir(), f"perdure-{compute_digest(str(home))[:12]}", INDEX_DIRECTORY)
        self._open_indexes: OrderedDict[str, _DirectoryIndex] = OrderedDict()

    @asynccontextmanager
    async def open_index(self, partition: PartitionState) -> AsyncIterator[_DirectoryIndex]:
        """Yield the partition's index for exclusive use, and discard it if it raises `SearchIndexError`."""
        prefix = get_directory_prefix(partition)
        index = self._open_indexes.setdefault(
            prefix, _DirectoryIndex(self._create_writable_root, prefix, partition.version)
        )
        self._open_indexes.move_to_end(prefix)
        index.reference_count += 1
        try:
            async with index.usage_lock:
                try:
                    yield index
                except SearchIndexError:
                    await asyncio.to_thread(index.discard)
                    raise
        finally:
            index.reference_count -= 1
            self._close_idle_indexes(list(self._open_indexes)[:-MAX_OPEN_DIRECTORIES])

    async def list_partition_keys(self) -> set[str]:
        """Return the keys of the partitions that are open or have a directory."""
        open_prefixes = list(self._open_indexes)
        directories = await asyncio.to_thread(self._list_directories)
        names = [*open_prefixes, *(directory.name for directory in directories)]
        return set(map(_parse_partition_key, names))

    async def remove_outdated_directories(self, partition_keys: set[str], states: Sequence[PartitionState]) -> None:
        """Remove the directories of `partition_keys` that match none of `states`, even if another process has them."""
        current_prefixes = tuple(map(get_directory_prefix, states))

        def is_outdated(name: str) -> bool:
            return _parse_partition_key(name) in partition_keys and not name.startswith(current_prefixes)

        self._close_idle_indexes(list(filter(is_outdated, self._open_indexes)))
        for directory in await asyncio.to_thread(self._list_directories):
            if is_outdated(directory.name):
                await asyncio.to_thread(_remove_directory, directory)

    def evict_unused_directories(self) -> None:
        """Remove the least recently used directories beyond `MAX_STORED_DIRECTORIES`, except locked ones."""
        for directory in self._list_directories()[MAX_STORED_DIRECTORIES:]:
            if file_lock := _try_lock_directory(directory):
                _remove_directory(directory)
                file_lock.release()

    def close(self) -> None:
        """Close every open index, and release its directory's lock."""
        while self._open_indexes:
            _, index = self._open_indexes.popitem()
            index.close()

    def _close_idle_indexes(self, prefixes: Sequence[str]) -> None:
        for prefix in prefixes:
            if not self._open_indexes[prefix].reference_count:
                self._open_indexes.pop(prefix).close()

    def _list_directories(self) -> list[Path]:
        return _sort_newest_first([*self._home_root.glob("*.*.*"), *self._temporary_root.glob("*.*.*")])

    def _create_writable_root(self) -> Path:
        with suppress(OSError):
            create_home_subdirectory(self._home_root)
            if os.access(self._home_root, os.W_OK):
                return self._home_root
        with explain_write_errors(self._home_root):
            create_home_subdirectory(self._temporary_root)
            self._temporary_root.parent.chmod(0o700)  # fails if another user owns the directory
        return self._temporary_root


class _DirectoryIndex:
    """A `PartitionIndex` in a directory, which is locked and loaded by the first `get_checkpoint` call.

    The checkpoint file is deleted before each change and written on commit, so a half-written index is never used.
    """

    def __init__(self, create_root: Callable[[], Path], prefix: str, change_count: int) -> None:
        self.reference_count = 0
        self.usage_lock = asyncio.Lock()
        self._create_root = create_root
        self._prefix = prefix
        self._should_copy = change_count >= MIN_CHANGES_TO_COPY
        self._directory = Path()  # set together with `_file_lock`
        self._file_lock: filelock.BaseFileLock | None = None
        self._shard: Shard | None = None
        self._checkpoint: Checkpoint | None = None

    def get_checkpoint(self) -> Checkpoint | None:
        if not self._file_lock:
            self._load_directory(self._create_root())
        return self._checkpoint

    def count_points(self) -> int:
        return self._shard.count_points() if self._shard else 0

    def run_queries(self, *queries: Query) -> list[list[Match]]:
        return self._shard.run_queries(*queries) if self._shard else [[] for _ in queries]

    def apply_changes(self, points: Sequence[Point], deleted_ids: Sequence[str], checkpoint: Checkpoint) -> None:
        self._delete_checkpoint_file()
        if points and not self._shard:
            self._shard = Shard.create(self._directory / _SHARD_DIRECTORY, len(points[0].dense_vector))
        if self._shard:
            self._shard.apply_changes(points, deleted_ids)
        self._checkpoint = checkpoint

    def commit(self) -> None:
        if self._shard:
            self._shard.flush()
        with translate_errors():
            (self._directory / _CHECKPOINT_FILE).write_text(json.dumps(self._checkpoint))

    def clear(self) -> None:
        self._close_shard()
        self._delete_checkpoint_file()
        _remove_directory(self._directory / _SHARD_DIRECTORY)

    def discard(self) -> None:
        """Remove the directory after a failure. The replacement is built from SQL, since a copy may be corrupt too."""
        self._close_shard()
        if self._file_lock:
            _remove_directory(self._directory)
        self._should_copy = False
        self.close()

    def close(self) -> None:
        self._close_shard()
        if self._file_lock:
            self._file_lock.release()
        self._file_lock = None

    def _delete_checkpoint_file(self) -> None:
        with translate_errors():
            (self._directory / _CHECKPOINT_FILE).unlink(missing_ok=True)

    def _close_shard(self) -> None:
        shard = self._shard
        self._shard = None
        self._checkpoint = None
        if shard:
            with suppress(SearchIndexError):
                shard.close()

    def _load_directory(self, root: Path) -> None:
        """Lock an unused directory of this partition, or a new one, and load its shard and checkpoint."""
        existing_directories = _sort_newest_first(root.glob(f"{self._prefix}.*"))
        self._lock_directory(root, existing_directories)

        checkpoint = _read_checkpoint(self._directory)
        if not checkpoint:
            self.clear()
            if self._should_copy:
                checkpoint = self._copy_any_directory(existing_directories)

        with translate_errors():
            self._directory.touch()  # eviction orders directories by modification time
        if checkpoint and (self._directory / _SHARD_DIRECTORY).exists():
            self._shard = Shard.load(self._directory / _SHARD_DIRECTORY)
        self._checkpoint = checkpoint

    def _lock_directory(self, root: Path, existing_directories: Sequence[Path]) -> None:
        new_directories = [root / f"{self._prefix}.{uuid.uuid4().hex[:8]}" for _ in range(_NEW_DIRECTORY_ATTEMPTS)]
        for directory in (*existing_directories, *new_directories):
            if file_lock := _try_lock_directory(directory):
                self._directory = directory
                self._file_lock = file_lock
                return
        raise SearchIndexError(f"cannot lock any index directory in {root}")

    def _copy_any_directory(self, source_directories: Sequence[Path]) -> Checkpoint | None:
        for source_directory in source_directories:
            if source_directory == self._directory:
                continue
            if checkpoint := self._copy_directory(source_directory):
                return checkpoint
        return None

    def _copy_directory(self, source_directory: Path) -> Checkpoint | None:
        """Copy another process's index and return its checkpoint, or None if the index changed during the copy."""
        shard_directory = self._directory / _SHARD_DIRECTORY
        with suppress(OSError):
            if checkpoint := _read_checkpoint(source_directory):
                shutil.copytree(source_directory / _SHARD_DIRECTORY, shard_directory, copy_function=_copy_sparse_file)
                if _read_checkpoint(source_directory) == checkpoint:
                    (self._directory / _CHECKPOINT_FILE).write_text(json.dumps(checkpoint))
                    return checkpoint
        _remove_directory(shard_directory)
        return None


def _parse_partition_key(directory_name: str) -> str:
    return directory_name.partition(".")[0]


def _try_lock_directory(directory: Path) -> filelock.BaseFileLock | None:
    """Lock `directory` without waiting, creating it if necessary. Return None if it cannot be locked."""
    file_lock = filelock.FileLock(directory / "lock", timeout=0, thread_local=False)
    try:
        file_lock.acquire()
    except OSError:  # includes filelock.Timeout
        return None
    return file_lock


def _read_checkpoint(directory: Path) -> Checkpoint | None:
    try:
        return Checkpoint(*json.loads((directory / _CHECKPOINT_FILE).read_bytes()))
    except OSError, ValueError, TypeError:
        return None


def _sort_newest_first(directories: Iterable[Path]) -> list[Path]:
    modification_times = {}
    for directory in directories:
        with suppress(OSError):  # another process has just removed the directory
            modification_times[directory] = directory.stat().st_mtime
    return sorted(modification_times, key=modification_times.__getitem__, reverse=True)


def _copy_sparse_file(source_path: str, target_path: str) -> None:
    """Copy a file and skip its zero blocks. The engine's files are mostly holes, which `shutil` would allocate."""
    with open(source_path, "rb") as source_file, open(target_path, "wb") as target_file:
        while block := source_file.read(len(_ZERO_BLOCK)):
            if block == _ZERO_BLOCK:
                target_file.seek(len(block), os.SEEK_CUR)
            else:
                target_file.write(block)
        target_file.truncate()


def _remove_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)

"""Synchronises a knowledge collection with the files under a path."""

import asyncio
import hashlib
import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from perdure.core.errors import PerdureError
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.progress import ProgressCallback
from perdure.core.utils.text import compute_digest
from perdure.memory.knowledge.chunking import Block, chunk_blocks, parse_blocks
from perdure.services.documents.formats import BINARY_SUFFIXES, DOCUMENT_SUFFIXES, Format, detect_file_type
from perdure.services.documents.reader import read_file
from perdure.services.documents.results import UnreadableFileError
from perdure.services.search.billing import Payer
from perdure.services.search.embedding import Vectors
from perdure.services.search.partitions import Partitions
from perdure.services.search.points import prepend_heading
from perdure.store import documents
from perdure.store.documents import Document, LoadedFile, Passage

MAX_FILE_BYTES = 50_000_000
MAX_DOCUMENT_CHARS = 10_000_000
MAX_PASSAGES = 10_000
_EMBEDDING_BATCH_SIZE = 64
_PARSER_VERSION = 3  # part of each checksum; increment it when parsing or chunking changes, to reload every file
_IGNORED_DIRECTORY_PREFIXES = (".", "__MACOSX")
_IGNORED_FILE_PREFIXES = (".", "~$")  # Office creates a lock file named ~$… next to each open document


@dataclass
class LoadReport:
    """The result of `KnowledgeStore.load`. Files are named as they are cited.

    Args:
        added: The files that were loaded for the first time.
        updated: The files that had changed.
        unchanged: The files that had not changed.
        removed: The files that no longer exist, whose passages were deleted.
        skipped: The reason, for each file or directory that could not be read. Its existing passages are kept.
        ignored: The files in unsupported formats, such as images.
        left_out: The omitted content, for each file that was loaded only in part.
    """

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class DocumentLoader:
    """One load of `root` into a collection.

    A document is identified by its file's absolute path, called its origin, and is replaced in its own transaction.
    """

    partitions: Partitions
    partition_key: str
    tenant: str | None
    collection: str
    root: Path
    encoding: str | None
    replace: bool  # replace the documents of another directory whose citations would conflict
    progress: ProgressCallback  # counts files, with a fraction while a long file is embedded
    report: LoadReport = field(default_factory=LoadReport)
    # Directories that are unreadable or look unmounted. Their documents are kept although their files are missing.
    _unavailable_directories: list[Path] = field(default_factory=list)

    async def load_documents(self) -> LoadReport:
        """Load the new and changed files, remove the documents whose files are gone, and update the index."""
        stored_files = await documents.list_loaded_files(self.partitions.database, self.partition_key)
        paths = await asyncio.to_thread(self._list_document_paths, stored_files)
        displaced_files = await asyncio.to_thread(self._find_displaced_files, stored_files, paths)

        unmatched_files = {stored_file.origin: stored_file for stored_file in stored_files}
        for file_index, path in enumerate(paths):
            stored_file = unmatched_files.pop(_format_path(path), None)
            name = stored_file.file if stored_file else self._get_citation_name(path)
            self.progress(name, file_index, len(paths))
            report_fraction = partial(self._report_progress, name, file_index, len(paths))
            try:
                await self._load_file(path, name, stored_file.checksum if stored_file else None, report_fraction)
            except UnreadableFileError as error:
                self.report.skipped[name] = str(error)

        await self._remove_stale_documents(unmatched_files.values(), displaced_files)
        self.progress("", len(paths), len(paths))
        await self.partitions.sync_index(self.partition_key)
        return self.report

    def _report_progress(self, name: str, file_index: int, file_count: int, fraction: float) -> None:
        self.progress(name, file_index + fraction, file_count)

    def _get_citation_name(self, path: Path) -> str:
        """Return `path` starting from the name of `root`, so that citations do not reveal the machine's layout."""
        return _format_path(path.relative_to(self.root.parent))

    def _list_document_paths(self, stored_files: list[LoadedFile]) -> list[Path]:
        """Return the files to load, and record the ignored files and the unavailable directories."""
        if not os.path.exists(self.root):
            raise PerdureError(f"There is no file or directory {self.root}. Check the path.")
        if not self.root.is_dir():
            return [self.root]

        paths = []
        for directory, subdirectory_names, file_names in os.walk(self.root, onerror=self._record_listing_error):
            subdirectory_names[:] = sorted(
                name for name in subdirectory_names if not name.startswith(_IGNORED_DIRECTORY_PREFIXES)
            )
            is_empty = not subdirectory_names and all(name.startswith(".") for name in file_names)
            if is_empty and (removal_hint := self._build_removal_hint(Path(directory), stored_files)):
                self._mark_unavailable(Path(directory), f"is empty, as after a failed mount. {removal_hint}")
            paths += self._select_document_paths(Path(directory), file_names)

        if not paths and (removal_hint := self._build_removal_hint(self.root, stored_files)):
            raise PerdureError(f"{self.root} has no documents now, as after a failed mount. {removal_hint}")
        return paths

    def _select_document_paths(self, directory: Path, file_names: list[str]) -> list[Path]:
        paths = []
        for file_name in sorted(file_names):
            if file_name.startswith(_IGNORED_FILE_PREFIXES):
                continue
            path = directory / file_name
            if path.suffix.lower() in DOCUMENT_SUFFIXES:
                paths.append(path)
            else:
                self.report.ignored.append(self._get_citation_name(path))
        return paths

    def _record_listing_error(self, error: OSError) -> None:
        self._mark_unavailable(Path(error.filename), f"cannot be listed: {error.strerror}")

    def _mark_unavailable(self, directory: Path, reason: str) -> None:
        self._unavailable_directories.append(directory)
        self.report.skipped[self._get_citation_name(directory)] = reason

    def _build_removal_hint(self, directory: Path, stored_files: list[LoadedFile]) -> str | None:
        """Return a sentence with the command that removes the documents from `directory`, or None if it has none."""
        document_count = sum(_is_loaded_from(stored_file, directory) for stored_file in stored_files)
        if not document_count:
            return None
        command = ["perdure", "knowledge", "remove", _format_path(directory), "--collection", self.collection]
        if self.tenant:
            command += ["--tenant", self.tenant]
        return f"The {document_count} loaded from it stay, unless you run: {shlex.join(command)}"

    def _find_displaced_files(self, stored_files: list[LoadedFile], paths: list[Path]) -> set[LoadedFile]:
        """Return all documents of each other directory that has the name of `root` and shares a citation with `paths`.

        If those files no longer exist, the directory was moved to `root`.

        Raises:
            PerdureError: They still exist and `replace` is not set, so a citation would be ambiguous.
        """
        citation_names = set(map(self._get_citation_name, paths))
        root_name = self._get_citation_name(self.root)
        same_name_files = [
            stored_file
            for stored_file in stored_files
            if stored_file.file.partition("/")[0] == root_name and not _is_loaded_from(stored_file, self.root)
        ]
        conflicting_bases = {
            _get_base_path(stored_file) for stored_file in same_name_files if stored_file.file in citation_names
        }
        displaced_files = {
            stored_file for stored_file in same_name_files if _get_base_path(stored_file) in conflicting_bases
        }
        if self.replace:
            return displaced_files

        origins = [stored_file.origin for stored_file in displaced_files]
        if existing_origins := list(filter(os.path.exists, origins)):
            raise PerdureError(
                f"Another {self.root.name} is already loaded, with {min(existing_origins)}, and the two would have the "
                "same citations. Pass --replace to replace it. To keep both, rename one, or use another collection."
            )
        return displaced_files

    async def _load_file(
        self, path: Path, name: str, stored_checksum: str | None, report_fraction: Callable[[float], None]
    ) -> None:
        while parsed_file := await asyncio.to_thread(self._parse_if_changed, path, name, stored_checksum):
            checksum, blocks = parsed_file
            if await self._save_document(path, name, checksum, blocks, report_fraction):
                file_names = self.report.updated if stored_checksum else self.report.added
                file_names.append(name)
                return
            # Another process changed the document concurrently, so start again.
        self.report.unchanged.append(name)

    def _parse_if_changed(self, path: Path, name: str, stored_checksum: str | None) -> tuple[str, list[Block]] | None:
        """Return the file's checksum and passages, or None if the checksum equals `stored_checksum`. This blocks."""
        data = _read_file_bytes(path)
        checksum = compute_digest(hashlib.sha256(data).hexdigest(), self.encoding, _PARSER_VERSION)
        if checksum == stored_checksum:
            return None
        blocks, omissions = split_document(data, path.suffix.lower(), self.encoding)
        if omissions:
            self.report.left_out[name] = omissions
        return checksum, blocks

    async def _save_document(
        self, path: Path, name: str, checksum: str, blocks: list[Block], report_fraction: Callable[[float], None]
    ) -> bool:
        """Embed the new passages and replace the document. Return False if a concurrent change prevented that."""
        origin = _format_path(path)
        document_key = compute_digest(self.partition_key, origin)
        # A passage's id is a hash of its content, so only the passages that an edit changed are embedded again.
        blocks_by_id = {compute_digest(document_key, block.heading, block.page, block.text): block for block in blocks}
        stored_ids = await documents.list_passage_ids(self.partitions.database, document_key)
        new_ids = list(blocks_by_id.keys() - stored_ids)

        vectors_by_id: dict[str, Vectors] = {}
        for start in range(0, len(new_ids), _EMBEDDING_BATCH_SIZE):
            batch_ids = new_ids[start : start + _EMBEDDING_BATCH_SIZE]
            batch_blocks = [blocks_by_id[passage_id] for passage_id in batch_ids]
            texts = [prepend_heading(block.heading, block.text) for block in batch_blocks]
            vectors = await self.partitions.embedder.embed(texts, Payer(self.tenant))
            vectors_by_id.update(zip(batch_ids, vectors, strict=True))
            report_fraction(start / len(new_ids))

        document = Document(self.collection, self.tenant, name, origin, len(blocks_by_id), get_utc_now())
        passages = [
            Passage(passage_id, block.text, self.collection, name, block.heading, block.page)
            for passage_id, block in blocks_by_id.items()
        ]
        return await self.partitions.write(
            self.partition_key,
            lambda transaction: documents.save_document(
                transaction, document_key, document, checksum, passages, vectors_by_id
            ),
            next(iter(vectors_by_id.values()), None),
        )

    async def _remove_stale_documents(
        self, unmatched_files: Iterable[LoadedFile], displaced_files: set[LoadedFile]
    ) -> None:
        """Of the stored documents that matched no file, delete the displaced ones and those deleted under `root`."""
        loaded_names = {*self.report.added, *self.report.updated, *self.report.unchanged}
        for stored_file in unmatched_files:
            is_displaced = stored_file in displaced_files and stored_file.file not in self.report.skipped
            if not (is_displaced or self._is_deleted(stored_file)):
                continue
            await self.partitions.write(self.partition_key, partial(documents.delete_documents, keys=[stored_file.key]))
            is_moved = is_displaced and stored_file.file in loaded_names
            if not is_moved:
                self.report.removed.append(stored_file.file)

    def _is_deleted(self, unmatched_file: LoadedFile) -> bool:
        if not _is_loaded_from(unmatched_file, self.root):
            return False
        return not any(_is_loaded_from(unmatched_file, directory) for directory in self._unavailable_directories)


def split_document(data: bytes, suffix: str, encoding: str | None = None) -> tuple[list[Block], list[str]]:
    """Return a file's passages, and descriptions of the content that they omit. This blocks.

    Raises:
        UnreadableFileError: The file cannot be parsed, or exceeds a limit.
    """
    file_type = detect_file_type(data, suffix, encoding)
    if file_type.format is Format.IMAGE:
        raise UnreadableFileError(f"is an image ({file_type.media_type}); run OCR on it first")
    if suffix in BINARY_SUFFIXES and file_type.text is not None:
        # This is probably the error page of a failed download, which must not replace the document's passages.
        raise UnreadableFileError(f"is text, not a readable {suffix} file; download it again, or rename it")

    file_text = read_file(data, file_type)
    if file_text.character_count > MAX_DOCUMENT_CHARS:
        raise UnreadableFileError(f"has more than {MAX_DOCUMENT_CHARS:,} characters of text; split it")

    blocks = parse_blocks(file_text, plain=file_type.format is Format.TEXT)
    passages = list(islice(chunk_blocks(blocks), MAX_PASSAGES + 1))
    if len(passages) > MAX_PASSAGES:
        raise UnreadableFileError(f"has more than {MAX_PASSAGES} passages; split it")
    omitted_attachments = [f"the attachment {attachment.name!r}" for attachment in file_text.attachments]
    omissions = [*file_text.omissions, *omitted_attachments]
    if file_type.guessed_encoding:
        omissions.append(f"any characters that the guessed encoding {file_type.guessed_encoding} misreads")
    return passages, omissions


def _read_file_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableFileError("is not a regular file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnreadableFileError(f"is larger than {MAX_FILE_BYTES // 10**6} MB; split it")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableFileError(f"cannot be read: {error.strerror}") from None


def _is_loaded_from(stored_file: LoadedFile, path: Path) -> bool:
    return Path(stored_file.origin).is_relative_to(_format_path(path))


def _get_base_path(stored_file: LoadedFile) -> str:
    """Return the part of the document's origin that its citation name omits."""
    return stored_file.origin.removesuffix(stored_file.file)


def _format_path(path: Path) -> str:
    """Convert `path` to a string that does not depend on the locale. Names that are not UTF-8 stay distinct."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")

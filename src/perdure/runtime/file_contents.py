"""A worker's cache of the text and images that are extracted from files for a model."""

import asyncio
from collections.abc import Callable

from cachetools import TTLCache

from perdure.app.file import File
from perdure.core.masking.masker import Masker
from perdure.core.payloads.files import FileInfo
from perdure.core.prompts import render_prompt
from perdure.services.documents.contents import ExtractedContents, extract_contents, render_scan
from perdure.store.files import FileMissingError, FileOwner, FileStore
from perdure.store.task_files import TaskFileStore
from perdure.store.tasks import TaskRecord

_CACHE_BYTES = 128_000_000
_CACHE_TTL_SECONDS = 600
_MAX_CONVERTERS = 4  # each is a process that may use a gigabyte of memory


type _Extractor = Callable[[File], ExtractedContents]


class FileContentsCache:
    """Extracts the contents of files, with limited concurrency, and caches them for each owner."""

    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._converters = asyncio.Semaphore(_MAX_CONVERTERS)
        self._cache: TTLCache[tuple[FileOwner, str, _Extractor], ExtractedContents] = TTLCache(
            _CACHE_BYTES, _CACHE_TTL_SECONDS, getsizeof=lambda contents: min(contents.memory_bytes, _CACHE_BYTES)
        )

    async def get_contents(self, task: TaskRecord, file: FileInfo) -> ExtractedContents:
        """Return the text, images and attachments of one of the task's files."""
        return await self._extract_contents(task, file, extract_contents)

    async def get_images(self, task: TaskRecord, file: FileInfo) -> tuple[File, ...]:
        """Return the pages or tiles of an image, or the pages of a scanned PDF."""
        contents = await self.get_contents(task, file)
        return (await self._extract_contents(task, file, render_scan) if contents.is_scan else contents).images

    async def add_attachments(self, task_files: TaskFileStore, task: TaskRecord, file: FileInfo) -> list[FileInfo]:
        """Store the attachments of an e-mail as files of the task, and return them. This is idempotent."""
        attachments = (await self.get_contents(task, file)).attachments
        stored_files = [
            await self._files.add_file(attachment, task_files.owner, seed=file.id) for attachment in attachments
        ]
        return [await task_files.register_file(attachment) for attachment in stored_files]

    async def _extract_contents(self, task: TaskRecord, file: FileInfo, extractor: _Extractor) -> ExtractedContents:
        owner = FileOwner(task.tenant, task.user)
        cache_key = owner, file.id, extractor
        if not (contents := self._cache.get(cache_key)):
            async with self._converters:
                try:
                    stored_file = await self._files.get_file(file.id, owner)
                except FileMissingError:  # retention can remove a file of an earlier turn
                    return ExtractedContents(unreadable_reason="has been deleted")
                contents = self._cache[cache_key] = await asyncio.to_thread(extractor, stored_file)
        return contents


def render_file_page(file: FileInfo, text: str, offset: int, limit: int, masker: Masker, tool: str | None) -> str:
    """Render one masked page of a file's text. If `tool` names the file reader, explain how to read the rest."""
    page_text, end = masker.mask_range(text, offset, min(offset + limit, len(text)))
    position = {"start": offset, "end": end, "length": len(text)}
    return render_prompt("file_text", name=masker.mask_text(file.name), text=page_text, tool=tool, **position)

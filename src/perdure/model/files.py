"""Files in a prompt: the image or PDF if the model supports it, otherwise its text or a note that it has none."""

import asyncio
from collections.abc import Mapping, Sequence

from perdure.app.file import File
from perdure.core.payloads.files import FileInfo
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import compute_clip_length, compute_digest, count_bytes
from perdure.runtime.file_contents import render_file_page
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.transcript import render_file_list
from perdure.services.documents.contents import ExtractedContents
from perdure.services.providers.endpoint import Endpoint
from perdure.store.actions import Action
from perdure.store.exchange import PromptFile
from perdure.store.task_files import TaskFileStore
from perdure.tools.files import get_attachment_tool_name, get_image_offsets

_MAX_FILES_PER_MESSAGE = 10  # in one message; further files are listed by name only
_EXCERPT_CHARS = 2000  # for a call that routes, plans or judges
_MAX_FILES_PER_REQUEST = 20
_MAX_FILE_BYTES_PER_REQUEST = 20_000_000


async def list_result_files(runtime: Runtime, task: RunningTask, results: Sequence[Action]) -> list[FileInfo]:
    """Return the files of the task that `results` refer to."""
    result_files = [file for result in results for file in result.files]
    if not result_files:
        return []
    task_files = set(await TaskFileStore(runtime.database, task.record).list_files())
    return list(dict.fromkeys(file for file in result_files if file in task_files))


async def build_prompt_files(
    runtime: Runtime,
    task: RunningTask,
    files: Sequence[FileInfo],
    endpoint: Endpoint,
    max_native_bytes: int,
    results: Sequence[Action],
) -> list[PromptFile]:
    """Return the prompt entries for `files` and their e-mail attachments. Each image has its own entry.

    The images and PDFs share `max_native_bytes`, and the texts share the size limit of one tool result.
    `results` are the new tool results, which may request a file's later images.
    """
    contents_by_file, attachments_by_mail = await _load_with_attachments(runtime, task, files)
    image_offsets = get_image_offsets(results)
    selection = _NativeSelection(endpoint, max_native_bytes)
    entries: dict[FileInfo, list[PromptFile]] = {}
    for index, (file, contents) in enumerate(contents_by_file.items()):
        # A budget reserves a token for each byte of a prompt, so the two can be added.
        pdf_size = contents.page_count * endpoint.image_tokens + count_bytes(contents.text)
        # A PDF cannot be masked, so one that contains a secret is sent as text.
        if contents.pdf and selection.can_add_file(contents.pdf, pdf_size) and not await _has_secret(task, contents):
            selection.add_file(contents.pdf, pdf_size)
            heading = _render_heading(task, file)
            rules_hash = _hash_masking_rules(task) if contents.text else None
            entries[file] = [
                PromptFile(
                    file=file, text=heading, heading=heading, native_size=pdf_size, masking_rules_hash=rules_hash
                )
            ]
        elif endpoint.supports_media_type("image/png") and max_native_bytes:
            images = await runtime.file_contents.get_images(task.record, file)
            later_file_count = sum(
                not later_contents.text for later_contents in list(contents_by_file.values())[index + 1 :]
            )
            sizes_by_index = selection.add_images(images, image_offsets.get(file.id, 0), later_file_count)
            entries[file] = _build_image_entries(task, file, sizes_by_index, len(images), contents.image_omissions)
    text_contents = {file: contents for file, contents in contents_by_file.items() if not entries.get(file)}
    for entry in _build_text_entries(
        task, text_contents, attachments_by_mail, endpoint.max_result_chars, get_attachment_tool_name(task)
    ):
        entries[entry.file] = [entry]
    return [entry for file in contents_by_file for entry in entries[file]]


async def build_excerpts(runtime: Runtime, task: RunningTask, files: Sequence[FileInfo]) -> list[PromptFile]:
    """Return the start of each file that has text."""
    contents_by_file, attachments_by_mail = await _load_with_attachments(runtime, task, files)
    text_contents = {file: contents for file, contents in contents_by_file.items() if contents.text}
    return _build_text_entries(task, text_contents, attachments_by_mail, _EXCERPT_CHARS, None)


async def load_native_files(
    runtime: Runtime, task: RunningTask, visible_files: Sequence[PromptFile], endpoint: Endpoint
) -> dict[str, File]:
    """Return the newest images and PDFs that fit in one request, by `PromptFile.key`."""
    native_files: dict[str, File] = {}
    for entry in reversed(visible_files):
        if not entry.native_size or entry.key in native_files:
            continue
        if entry.masking_rules_hash not in (None, _hash_masking_rules(task)):  # It was scanned under other rules.
            continue
        native_file = await _get_native_file(runtime, task, entry)
        if native_file and endpoint.accepts_file(native_file, native_files.values()):
            if not _fits_in_request([*native_files.values(), native_file]):
                break
            native_files[entry.key] = native_file
    return native_files


class _NativeSelection:
    """The images and PDFs of one message, within the limits of a request and `max_size` bytes of the prompt."""

    def __init__(self, endpoint: Endpoint, max_size: int) -> None:
        self._endpoint = endpoint
        self._remaining_size = max_size
        self._files: list[File] = []

    def can_add_file(self, file: File, prompt_size: int) -> bool:
        is_accepted = self._endpoint.accepts_file(file, self._files) and _fits_in_request([*self._files, file])
        return is_accepted and prompt_size <= self._remaining_size

    def add_file(self, file: File, prompt_size: int) -> None:
        self._files.append(file)
        self._remaining_size -= prompt_size

    def add_images(self, images: Sequence[File], offset: int, reserved_count: int) -> dict[int, int]:
        """Add `images` from `offset` on, leaving space for `reserved_count` more. Return their sizes by index."""
        image_size = self._endpoint.image_tokens
        capacity = min(_MAX_FILES_PER_REQUEST - len(self._files), self._remaining_size // image_size)
        sizes_by_index = {}
        for index in range(offset, min(len(images), offset + max(1, capacity - reserved_count))):
            if not self.can_add_file(images[index], image_size):
                break
            self.add_file(images[index], image_size)
            sizes_by_index[index] = image_size
        return sizes_by_index


def _fits_in_request(files: Sequence[File]) -> bool:
    return len(files) <= _MAX_FILES_PER_REQUEST and sum(len(file.data) for file in files) <= _MAX_FILE_BYTES_PER_REQUEST


async def _get_native_file(runtime: Runtime, task: RunningTask, entry: PromptFile) -> File | None:
    contents = await runtime.file_contents.get_contents(task.record, entry.file)
    if entry.image_index is None and contents.pdf:
        return contents.pdf
    images = await runtime.file_contents.get_images(task.record, entry.file)
    index = entry.image_index or 0  # release 0.2.0 stored no index
    return images[index] if index < len(images) else None


async def _load_with_attachments(
    runtime: Runtime, task: RunningTask, files: Sequence[FileInfo]
) -> tuple[dict[FileInfo, ExtractedContents], dict[FileInfo, list[FileInfo]]]:
    """Return the contents of the first files and of their attachments, and each e-mail's attachments."""
    contents_by_file = await _load_contents(runtime, task, files[:_MAX_FILES_PER_MESSAGE])
    task_files = TaskFileStore(runtime.database, task.record)
    attachments_by_mail = {
        file: await runtime.file_contents.add_attachments(task_files, task.record, file)
        for file, contents in contents_by_file.items()
        if contents.attachments
    }
    attachments = [attachment for attachments in attachments_by_mail.values() for attachment in attachments]
    new_files = [attachment for attachment in attachments if attachment not in contents_by_file]
    contents_by_file |= await _load_contents(runtime, task, new_files[: _MAX_FILES_PER_MESSAGE - len(contents_by_file)])
    return contents_by_file, attachments_by_mail


async def _load_contents(
    runtime: Runtime, task: RunningTask, files: Sequence[FileInfo]
) -> dict[FileInfo, ExtractedContents]:
    contents = await asyncio.gather(*(runtime.file_contents.get_contents(task.record, file) for file in files))
    return dict(zip(files, contents, strict=True))


def _build_image_entries(
    task: RunningTask, file: FileInfo, sizes_by_index: Mapping[int, int], image_count: int, omissions: Sequence[str]
) -> list[PromptFile]:
    entries = []
    for index, image_size in sizes_by_index.items():
        is_last_shown = index + 1 < image_count and index + 1 not in sizes_by_index
        tool_name = get_attachment_tool_name(task) if is_last_shown else None
        text = _render_heading(
            task, file, image_number=index + 1, image_count=image_count, tool=tool_name, left_out=omissions
        )
        heading = _render_heading(task, file)
        entries.append(PromptFile(file=file, text=text, heading=heading, native_size=image_size, image_index=index))
    return entries


def _build_text_entries(
    task: RunningTask,
    contents_by_file: Mapping[FileInfo, ExtractedContents],
    attachments_by_mail: Mapping[FileInfo, list[FileInfo]],
    max_chars: int,
    tool_name: str | None,
) -> list[PromptFile]:
    max_file_chars = compute_clip_length([len(contents.text) for contents in contents_by_file.values()], max_chars)
    entries = []
    for file, contents in contents_by_file.items():
        if contents.text:
            text = render_file_page(file, contents.text, 0, max_file_chars, task.masker, tool_name)
        else:
            text = _render_heading(task, file, problem=task.masker.mask_text(contents.unreadable_reason))
        if attachments := attachments_by_mail.get(file):
            # An attachment is renamed if the task already has a file of its name.
            text += f"\n{task.masker.mask_text(render_file_list('mail', attachments))}"
        is_complete = len(contents.text) <= max_file_chars and not attachments
        entries.append(PromptFile(file=file, text=text, heading=_render_heading(task, file), is_complete=is_complete))
    return entries


def _render_heading(task: RunningTask, file: FileInfo, **details: object) -> str:
    defaults = {"problem": "", "image_number": 1, "image_count": 1, "tool": None, "left_out": ()}
    return render_prompt("file", name=task.masker.mask_text(file.name), **(defaults | details))


async def _has_secret(task: RunningTask, contents: ExtractedContents) -> bool:
    text = f"{contents.text}\n{contents.hidden_text}"
    return await asyncio.to_thread(task.masker.mask_text, text) != text


def _hash_masking_rules(task: RunningTask) -> str:
    return compute_digest(task.masking.enabled, dict(task.masking.patterns))[:8]

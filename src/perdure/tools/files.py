"""Loads the files in a tool's arguments, stores the files in its result, and defines the `read_attachment` tool."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from perdure.app.file import File, replace_file_placeholders, schema_contains_file
from perdure.app.results import serialize_result_async
from perdure.app.tool import AnyTool, tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.files import normalize_name, parse_file_reference, resolve_name
from perdure.core.utils.text import format_nearest_names
from perdure.runtime import task_models
from perdure.runtime.file_contents import render_file_page
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action
from perdure.store.files import FileMissingError
from perdure.store.states import MiddlewareState
from perdure.store.task_files import TaskFileStore
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin


@tool(effect="read", timeout=300)
@mark_builtin
async def read_attachment(ctx: ToolContext, name: str, offset: NonNegativeInt = 0) -> Any:
    """Read one of this task's files, or more of one that was too long to show whole.

    Args:
        name: The file's name.
        offset: The character to start from, or the number of images to skip.
    """
    deps: BuiltinToolDeps = ctx.deps
    runtime = deps.runtime
    task = deps.task

    task_files = await TaskFileStore(runtime.database, task.record).list_files()
    files_by_masked_name = {task.masker.mask_text(file.name): file for file in task_files}
    file = files_by_masked_name.get(resolve_name(name, files_by_masked_name) or name)
    if file is None:
        suggestions = format_nearest_names(name, files_by_masked_name)
        raise ToolError(f"There is no file {name!r}. The files are: {suggestions}.")

    contents = await runtime.file_contents.get_contents(task.record, file)
    images = await runtime.file_contents.get_images(task.record, file) if offset else None
    if images:
        if offset >= len(images):
            raise ToolError(f"The file has only {len(images)} image(s).")
        return {"images_of": file.reference, "offset": offset}  # `get_image_offsets` reads this.
    if not contents.text or ((contents.pdf or contents.attachments) and not offset):
        return file.reference  # The model call attaches the file in the best format that its model supports.
    if offset >= len(contents.text):
        raise ToolError(f"The file has only {len(contents.text)} characters.")

    endpoint = await task_models.get_keyless_endpoint(runtime, task)
    page_chars = endpoint.max_result_chars * 4 // 5  # below the limit on a result, so the page is not truncated again
    await runtime.placeholder_store.load_restored(task.masker)
    page = render_file_page(file, contents.text, offset, page_chars, task.masker, get_attachment_tool_name(task))
    await runtime.placeholder_store.save_placeholders(task.masker, task.record)
    return page


def get_attachment_tool_name(task: RunningTask) -> str:
    """Return a name for `read_attachment` that none of the task's own tools has."""
    return task.get_unused_tool_name(read_attachment.name, "_file")


def get_image_offsets(results: Sequence[Action]) -> dict[str, int]:
    """Return, by file id, the index of the first image that a call of `read_attachment` among `results` requested."""
    offsets = {}
    for result in reversed(results):
        match result.output:
            case {"images_of": reference, "offset": int(offset)} if offset > 0:
                if file := parse_file_reference(reference):
                    offsets[file.id] = offset
    return offsets


async def load_referenced_files(
    runtime: Runtime, task: RunningTask, tool: AnyTool, value: Any, *, for_undo: bool = False
) -> dict[str, File | None]:
    """Return the task's files by name, or nothing if the signature of `tool` has no `File`.

    Only the files whose name or id occurs in the JSON `value` are loaded. The others map to None, so that a validation
    error can list them. With `for_undo`, files that middleware has withheld are included.
    """
    if not schema_contains_file([tool.signature.schema, tool.signature.returns]):
        return {}

    file_store = TaskFileStore(runtime.database, task.record)
    referenced_names = {normalize_name(text) for text in _iterate_strings(value)}
    files_by_name: dict[str, File | None] = {}
    for file_info in await file_store.list_files(include_withheld=for_undo):
        file = None
        is_referenced_by_id = file_info.id in referenced_names
        if is_referenced_by_id or normalize_name(file_info.name) in referenced_names:
            stored_file = await runtime.files.get_file(file_info.id, file_store.owner)
            file = File(file_info.name, file_info.media_type, stored_file.data)
        files_by_name[file_info.name] = file
        if is_referenced_by_id:
            files_by_name[file_info.id] = file
    return files_by_name


async def store_result_files(runtime: Runtime, call: Action, result: Any) -> Any:
    """Store the files in a tool's `result`, and return the result as JSON with a reference in place of each file."""
    files_by_placeholder: dict[str, File] = {}
    output = await serialize_result_async(result, files_by_placeholder)
    if not files_by_placeholder:
        return output

    task = await runtime.get_task(call.task)
    file_store = TaskFileStore(runtime.database, task.record)
    references = {}
    for placeholder, file in files_by_placeholder.items():
        file_info = await runtime.files.add_file(file, file_store.owner, call.root)
        registered_file = await file_store.register_file(file_info, call)
        references[placeholder] = registered_file.reference
    return replace_file_placeholders(output, references)


def store_files_in_transaction(
    connection: Any, runtime: Runtime, task: RunningTask, call: Action, files_by_placeholder: Mapping[str, File]
) -> dict[str, Any]:
    """Store files in a transactional tool's own transaction, and return their references by placeholder."""
    file_store = TaskFileStore(runtime.database, task.record)
    references = {}
    for placeholder, file in files_by_placeholder.items():
        file_info = runtime.files.add_file_in_transaction(connection, file, file_store.owner, call.root)
        references[placeholder] = file_store.register_file_in_transaction(connection, file_info, call).reference
    return references


async def adopt_result_files(runtime: Runtime, task: RunningTask, call: Action) -> None:
    """Register with a fork or an evaluation the files of a result that it reuses from an earlier run."""
    file_store = TaskFileStore(runtime.database, task.record)
    for file_info in call.files:
        with suppress(FileMissingError):  # The file has been deleted, or has another owner.
            await runtime.files.get_info(file_info.id, file_store.owner)
            await file_store.register_file(file_info, replace(call, middleware_state=MiddlewareState.NOT_REQUIRED))


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, except for the keys of objects."""
    match value:
        case str():
            yield value
        case dict():
            yield from _iterate_strings(list(value.values()))
        case list():
            for item in value:
                yield from _iterate_strings(item)

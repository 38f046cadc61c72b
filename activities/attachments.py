"""Storing and assigning the files that are attached to a task when it starts."""

from dataclasses import asdict

from perdure.app.file import File
from perdure.core.payloads.files import MAX_ATTACHMENTS, FileInfo, FileInput, is_named_in
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.transcript import render_file_list
from perdure.store.files import FileOwner
from perdure.store.task_files import TaskFileStore
from perdure.store.tasks import TaskRecord

_MAX_OTHER_FILES_LISTED = 20
_MAIL_SUFFIXES = (".eml", ".msg", "winmail.dat")
_MAIL_MEDIA_TYPES = ("message/rfc822", "application/vnd.ms-outlook", "application/ms-tnef")


async def store_input_files(runtime: Runtime, record: TaskRecord, file_inputs: list[FileInput]) -> None:
    """Store the files of a task's input. A file that the input names by id must belong to the task's user."""
    owner = FileOwner(record.tenant, record.user)
    files: list[FileInfo] = []
    for file_input in file_inputs:
        if file_input.id:
            files.append(await runtime.files.get_info(file_input.id, owner))
        else:
            file = File(file_input.name or "", file_input.media_type, file_input.decode_data())
            files.append(await runtime.files.add_file(file, owner, record.key))
    record.attached = list(map(asdict, dict.fromkeys(files))) or None


async def assign_attached_files(runtime: Runtime, task: RunningTask) -> dict[str, str]:
    """Register the attached files under unique names, and return the background entries that list files.

    A member's attached files are those that its goal names.
    """
    record = task.record
    file_store = TaskFileStore(runtime.database, record)
    if not record.parent:
        registered_files = [await file_store.register_file(file) for file in record.attached_files]
        record.attached = list(map(asdict, await _add_mail_attachments(runtime, record, registered_files))) or None
    task_files = await file_store.list_files() if record.parent or (record.history or {}).get("turns") else []

    is_assignment = record.parent and not task.transfers
    if is_assignment:
        # A goal that is forwarded unchanged also lists the coordinator's other files, which must not be attached.
        coordinator_record = (await runtime.get_task(record.parent or "")).record
        goal = record.goal.replace(task.masker.mask_text(coordinator_record.background.get("other files", "")), "")
        record.attached = [
            asdict(file) for file in task_files if is_named_in(goal, task.masker.mask_text(file.name))
        ] or None

    attached_files = record.attached_files
    other_files = [file for file in task_files if file not in attached_files][-_MAX_OTHER_FILES_LISTED:]
    return {
        "other files": render_file_list("others", other_files),
        "files": "" if is_assignment else render_file_list("attached", attached_files),
    }


async def _add_mail_attachments(runtime: Runtime, record: TaskRecord, files: list[FileInfo]) -> list[FileInfo]:
    """Return `files` followed by the attachments of the e-mails among them.

    Only files that are labelled as e-mails are fetched here. Any other is unpacked when a model is shown it.
    """
    task_files = TaskFileStore(runtime.database, record)
    attachments = []
    for file in files:
        if file.name.lower().endswith(_MAIL_SUFFIXES) or file.media_type in _MAIL_MEDIA_TYPES:
            attachments += await runtime.file_contents.add_attachments(task_files, record, file)
    return list(dict.fromkeys([*files, *attachments]))[:MAX_ATTACHMENTS]

"""Live progress of a task in the terminal, and prompts for its pending requests."""

import asyncio
import shlex
import sys
from collections.abc import Awaitable
from contextlib import aclosing
from pathlib import Path
from urllib.parse import quote

from perdure.cli import output_files
from perdure.cli.render.streaming import StreamingText
from perdure.cli.render.terminal import TextSpan, get_console, get_login_name, print_json, print_line
from perdure.cli.servers import TemporalConnection
from perdure.client import stopped_tasks
from perdure.client.client import Client
from perdure.client.events import StreamPosition, watch_changes
from perdure.client.handle import TaskHandle
from perdure.client.pattern_masker import PatternMasker
from perdure.client.poller import SharedPoller
from perdure.client.views import formatting
from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import DECISIONS, USER_ROLE, Decision, Pending, TaskResult
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import make_preview, to_text
from perdure.store.actions import MessageAction, WaitAction
from perdure.store.database import Database
from perdure.store.tasks import TaskRecord, TaskStore

EXIT_UNFINISHED = 3
_DECISION_ALIASES = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}


async def show_progress[T](
    client: Client,
    task_id: str,
    completion: Awaitable[T],
    *,
    respond_to: str | None = None,
    stderr: bool = False,
    only_new: bool = False,
    next_message: asyncio.Future[str] | None = None,
    as_user: bool = False,
) -> T:
    """Show a task's steps until `completion` is done, and return its result. Prompt for each pending request.

    In a chat, the user need not decide. `next_message` then receives the line that they typed instead.
    With `as_user`, the terminal's user is the task's user, and can confirm its calls.
    """
    completion_future = asyncio.ensure_future(completion)
    started_at = get_utc_now()
    prompt_tasks: dict[str, asyncio.Task[None]] = {}
    printed_message_keys: set[str] = set()
    masker: PatternMasker | None = None
    prompt_lock = asyncio.Lock()
    streaming_text = StreamingText(get_console(stderr=stderr))

    async def prompt_for_pending(pending: Pending) -> None:
        async with prompt_lock:
            streaming_text.stop()
            try:
                typed_message = await _prompt_for_decision(
                    client.task(respond_to or task_id),
                    pending,
                    stderr,
                    in_chat=bool(next_message),
                    as_user=as_user or bool(next_message),
                )
                if next_message and typed_message is not None and not next_message.done():
                    next_message.set_result(typed_message)
            finally:
                if not completion_future.done():
                    streaming_text.start()

    try:
        stream = watch_changes(
            client.temporal, SharedPoller(client.settings), task_id, completion_future, StreamPosition()
        )
        async with aclosing(stream):
            with streaming_text:
                async for change, record in stream:
                    # Members run concurrently, so prefix each line with the agent's name.
                    speaker: TextSpan = f"[{record.agent}] " if record.parent else "", "bold"
                    streaming_text.update(change, speaker)
                    if (
                        not (action := change.action)
                        or action.key in printed_message_keys
                        or formatting.is_routine(action)
                    ):
                        continue
                    if isinstance(action, WaitAction) and action.status == "pending":
                        prompt_tasks[action.key] = prompt_tasks.get(action.key) or asyncio.create_task(
                            prompt_for_pending(action.pending)
                        )
                    elif action.status != "pending" and not (only_new and action.updated_at < started_at):
                        if prompt_task := prompt_tasks.pop(action.key, None):
                            prompt_task.cancel()
                            await asyncio.wait([prompt_task])
                        if isinstance(action, MessageAction):
                            printed_message_keys.add(action.key)
                        masker = masker or await _load_masker(client, record)
                        print_line(speaker, *formatting.format_action(masker.mask_action(action)), stderr=stderr)
        if completion_future.exception():
            await _record_termination(client, task_id)
        return completion_future.result()
    finally:
        for task in (completion_future, *prompt_tasks.values()):
            task.cancel()


async def _record_termination(client: Client, task_id: str) -> None:
    """Record a termination now: only Temporal knows of it, and a development server stops with this command."""
    if not Database.exists(client.settings):
        return
    async with Database.open(client.settings) as database:
        if record := await TaskStore(database).get_latest_by_id(task_id):
            await stopped_tasks.record_if_stopped(client.temporal, TaskStore(database), record)


async def _load_masker(client: Client, record: TaskRecord) -> PatternMasker:
    async with Database.open(client.settings, retries_outages=True) as database:
        return await PatternMasker.load(TaskStore(database), [record])


def print_result(result: TaskResult, *, as_json: bool) -> int:
    """Print a result, and return the exit code."""
    if as_json:
        print_json(result)
    else:
        print_line()
        print_line((result.answer, "bold"))
        print_line()
        for line in formatting.format_undo_report(result.undo) if result.undo else ():
            print_line(*line)
        for section, value in (result.handoff or {}).items():
            if value and section in ("history", "actions", "analysis"):
                print_line((f"Handoff, {section}: ", "yellow"), make_preview(to_text(value), 1000))
        for file in result.files:
            print_line(("File: ", "dim"), formatting.format_file(file))
        for conflict in result.conflicts:
            print_line(("Conflict: ", "yellow"), conflict)
        print_line(
            formatting.format_status(result.status, capitalize=True),
            f": {formatting.format_usage(result.usage)}. {result.reason or ''}".rstrip(),
        )
    print_line(("See it again: ", "dim"), f"perdure show {shlex.quote(result.task_id)}", stderr=as_json)
    return 0 if result.status == "completed" else EXIT_UNFINISHED


async def _prompt_for_decision(
    task: TaskHandle, pending: Pending, stderr: bool, *, in_chat: bool, as_user: bool
) -> str | None:
    """Prompt for a decision on `pending`. Returns None once one has been sent, or else the last input line."""
    for line in formatting.format_request(pending):
        print_line(*line, stderr=stderr)
    is_user_confirmation = as_user and pending.role == USER_ROLE
    needs_other_responder = pending.kind == "deferred" or (pending.count and not is_user_confirmation)
    input_line = ""
    while sys.stdin.isatty() and not needs_other_responder:
        input_line = await _read_response_line(pending, in_chat=in_chat, stderr=stderr)
        if not input_line:
            break
        decisions, text = _match_decisions(pending, input_line, in_chat=in_chat)
        if in_chat and not (decisions and input_line.strip()):
            break
        if len(decisions) == 1:
            try:
                await task.respond(pending.id, decisions[0], text or None, by=_get_responder(pending, as_user=as_user))
                return None
            except PerdureError as error:
                print_line(str(error), stderr=stderr)
    print_line(formatting.format_respond_command(task.id, pending), stderr=stderr)
    return input_line.strip()


def _get_responder(pending: Pending, *, as_user: bool) -> str | None:
    """Return the name under which the terminal responds: the task's user or the operator."""
    login_name = get_login_name()
    if not as_user:
        return login_name
    if pending.role == USER_ROLE or pending.kind == "question":
        return pending.user or login_name
    if login_name and pending.user and login_name.casefold() == pending.user.casefold():
        return f"{login_name} (operator)"  # `approval=True` refuses a vote under the name of the task's user
    return login_name


async def _read_response_line(pending: Pending, *, in_chat: bool, stderr: bool) -> str:
    """Print the prompt for `pending`, and read one line. Returns an empty string at end of input."""
    if pending.kind == "question":
        prompt = "Your answer"
    else:
        prompt = f"{' or '.join(DECISIONS[pending.kind])}, and any remark"
        if in_chat:
            prompt += " (or just go on talking)"
    get_console(stderr=stderr).print(f"{prompt}: ", end="")
    input_line = ""
    try:
        input_line = await read_line()
    finally:
        if not input_line:  # no newline was echoed, so end the prompt's line
            print_line(stderr=stderr)
    return input_line


def _match_decisions(pending: Pending, input_line: str, *, in_chat: bool) -> tuple[list[Decision], str]:
    """Return the valid decisions that the first word of `input_line` matches, and the accompanying text."""
    if pending.kind == "question":
        return ["answer"], input_line.strip()
    keyword, _, text = input_line.strip().partition(" ")
    keyword = keyword.lower()
    is_chat_sentence = in_chat and text and keyword in _DECISION_ALIASES
    if not keyword or is_chat_sentence:
        return [], text
    keyword = _DECISION_ALIASES.get(keyword, keyword)
    valid_decisions = DECISIONS[pending.kind]
    if in_chat:  # no prefix matching, or "a moment, please" would approve
        return [decision for decision in valid_decisions if decision == keyword], text
    return [decision for decision in valid_decisions if decision.startswith(keyword)], text


async def read_line() -> str:
    """Read a line from the terminal. This uses no thread, so it can be cancelled when someone else answers first."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(sys.stdin.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sys.stdin.fileno())
    return sys.stdin.readline()


async def await_with_worker[T](worker: asyncio.Task[None] | None, awaitable: Awaitable[T]) -> T:
    """Await `awaitable`, which depends on this process's `worker`. If the worker fails first, raise its error."""
    task = asyncio.ensure_future(awaitable)
    try:
        await asyncio.wait([task, *filter(None, [worker])], return_when=asyncio.FIRST_COMPLETED)
        if worker and worker.done():
            worker.result()
        return await task
    finally:
        task.cancel()


async def follow_task(
    servers: TemporalConnection,
    task: TaskHandle,
    worker: asyncio.Task[None] | None,
    as_json: bool,
    output_directory: Path = output_files.DEFAULT_OUTPUT_DIRECTORY,
) -> int:
    """Follow a task to its end, print its result, save its files, and return the exit code."""
    workflow_url = (
        f"{servers.ui_url}/namespaces/{servers.client.temporal.namespace}/workflows/{quote(task.id, safe='')}"
    )
    print_line(("Task ", "dim"), task.id, (f"  {workflow_url}" if servers.ui_url else "", "dim"), stderr=as_json)
    try:
        result = await show_progress(
            servers.client, task.id, await_with_worker(worker, task.result()), stderr=as_json, as_user=True
        )
    except asyncio.CancelledError:
        quoted_id = shlex.quote(task.id)
        print_line(f"\nInterrupted; the task is kept. Pick it up with: perdure run --resume {quoted_id}", stderr=True)
        print_line(f"Or end it with: perdure cancel {quoted_id}", stderr=True)
        raise
    exit_code = print_result(result, as_json=as_json)
    try:
        await output_files.save_files(servers.client.settings, task.id, result.files, output_directory, stderr=as_json)
    finally:
        await wait_for_post_task_jobs(task, worker)
    return exit_code


async def wait_for_post_task_jobs(task: TaskHandle, worker: asyncio.Task[None] | None) -> None:
    """If this process is the task's worker, wait for the jobs that follow the task, such as remembering it.

    They would be left undone if the worker stopped first.
    """
    for job, reason in (await await_with_worker(worker, task.settled()) if worker else {}).items():
        print_line((f"Could not {job}: ", "yellow"), reason, stderr=True)

"""`perdure chat`: a turn for each line. A turn that waits for a person does not block the next line."""

import asyncio
import shlex
import sys
import uuid
from contextlib import AsyncExitStack, suppress
from typing import Any

from perdure.app.loading.loader import load_app
from perdure.cli import event_loop, follow, output_files, servers
from perdure.cli.follow import read_line
from perdure.cli.options import StringList
from perdure.cli.render import terminal
from perdure.cli.render.conversation import print_turns
from perdure.cli.render.terminal import get_console, print_error, print_line
from perdure.client import connection
from perdure.client.client import Client
from perdure.client.handle import TaskHandle
from perdure.client.views import task_tree
from perdure.core.errors import PerdureError, TaskFailed
from perdure.core.payloads.contract import TaskInput, parse_payload
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils.text import make_preview
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.database import Database

_MAX_HISTORY_TURNS = 5


def run_chat(
    *,
    app: str | None = None,
    agent: str | None = None,
    user: str | None = None,
    tenant: str | None = None,
    conversation: str | None = None,
    permission: StringList = None,
    task_queue: str | None = None,
) -> int:
    """Talk with an agent, a task a line, starting whatever is missing. Ctrl-D ends it.

    Args:
        app: A file or module with agents. Without it, a small parcel desk answers.
        agent: Which agent, if the app has several.
        user: Who is talking; by default, your login name.
        tenant: The user's tenant.
        conversation: The conversation to go on with; by default, a new one.
        permission: A permission to grant. Repeat it for more.
        task_queue: Talk to the workers of this queue, instead of running an app here.
    """
    if app and task_queue:
        raise PerdureError("Give --app to run an app here, or --task-queue to use running workers, but not both.")
    conversation_fields = {
        "user": terminal.get_login_name() if user is None else user,
        "tenant": tenant,
        "conversation": conversation,
    }
    source = None if task_queue else app or "perdure.demo"
    return event_loop.run_command(
        _run_chat(source, task_queue, {"agent": agent, **conversation_fields, "permissions": permission})
    )


async def _run_chat(source: str | None, queue: str | None, task_fields: dict[str, Any]) -> int:
    name = uuid.uuid4().hex[:12]
    if task_fields["conversation"] is None:
        task_fields["conversation"] = f"chat-{name}"
    parse_payload(TaskInput, {"goal": "-", **task_fields}, "chat")
    settings = Settings.load()
    app = load_app(source) if source else None
    queue = queue or PRIVATE_QUEUE_PREFIX + name
    if app:
        task_fields["agent"] = app.get_agent(task_fields["agent"]).name
    async with AsyncExitStack() as exit_stack:
        client = (await exit_stack.enter_async_context(servers.connect_or_start_temporal(settings))).client
        worker = await exit_stack.enter_async_context(
            servers.serve_private_queue(client, app, queue, check_models=True)
        )
        if not worker and not await connection.has_worker(client.temporal, queue):
            raise PerdureError(f"No worker serves the queue {queue!r}. Start one, or run the app here with --app.")
        session = _ChatSession(client, worker, {**task_fields, "task_queue": queue})
        exit_stack.callback(session.close)
        turns = await session.list_open_turn_views()
        scope = {name: task_fields[name] for name in ("user", "tenant", "agent")}
        for message in await client.messages(task_fields["conversation"], turns=_MAX_HISTORY_TURNS, **scope):
            if all(message.task_id != turn_view.turn.task for turn_view in turns):
                print_line((f"{'> ' if message.role == 'user' else ''}{message.text}", "dim"))
        print_turns(turns, 1000)
        # An earlier chat's open turns are on that chat's own queue, which has no worker now, so serve it too.
        for earlier_queue in {turn_view.task.task_queue for turn_view in turns if turn_view.task}:
            await exit_stack.enter_async_context(servers.serve_private_queue(client, app, earlier_queue))
        for turn_view in turns:
            session.schedule_report(client.task(turn_view.turn.task), turn_view.turn.goal)
        try:
            return await session.run_input_loop()
        finally:
            print_line(
                ("Go on later with: ", "dim"), f"--conversation {shlex.quote(task_fields['conversation'])}", stderr=True
            )


class _ChatSession:
    def __init__(self, client: Client, worker: asyncio.Task[None] | None, task_fields: dict[str, Any]) -> None:
        self._client = client
        self._worker = worker
        self._task_fields = task_fields
        self._started_tasks: list[TaskHandle] = []
        self._report_tasks: dict[str, asyncio.Task[None]] = {}
        self._exit_code = 0

    async def run_input_loop(self) -> int:
        line = ""
        while line := line or await _read_message():
            line = await self._run_turn(line.strip()) if line.strip() else ""
        # Piped input ends before anyone can have answered, so wait for every turn. At a terminal the user has chosen to
        # leave, so do not wait for the turns that wait for a person.
        waiting_task_ids = (
            {turn_view.turn.task for turn_view in await self.list_open_turn_views() if turn_view.waits}
            if sys.stdin.isatty()
            else set()
        )
        for task in self._started_tasks:
            if task.id in waiting_task_ids:
                continue
            if report := self._report_tasks.get(task.id):
                await report
            await follow.wait_for_post_task_jobs(task, self._worker)
        return self._exit_code

    async def list_open_turn_views(self) -> list[task_tree.TurnView]:
        settings = self._client.settings
        task_fields = self._task_fields
        if not Database.exists(settings):
            return []
        async with Database.open(settings) as database:
            id = ConversationId(
                task_fields["tenant"], task_fields["user"], task_fields["conversation"], task_fields["agent"]
            )
            turns = await (await Conversation.resolve_id(database, id)).list_open_turns()
            return [
                turn_view
                for turn_view in await task_tree.load_turn_views(settings, database, turns)
                if turn_view.turn.state
            ]

    def schedule_report(self, task: TaskHandle, goal: str) -> None:
        """Print a turn's answer whenever it comes."""

        async def report_result() -> None:
            with suppress(TaskFailed):
                await follow.await_with_worker(self._worker, task.result())
            print_line((f"\nAbout {make_preview(goal, 60)!r}:", "dim"), stderr=True)
            await self._print_result(task)

        self._report_tasks[task.id] = asyncio.create_task(report_result())

    def close(self) -> None:
        for report in self._report_tasks.values():
            report.cancel()

    async def _run_turn(self, goal: str) -> str:
        """Run one turn. Returns the next message, if the user typed one where a decision was asked for."""
        preceding_turns = [turn_view.turn for turn_view in await self.list_open_turn_views() if not turn_view.waits]
        try:
            self._started_tasks.append(task := await self._client.start(goal=goal, **self._task_fields))
        except PerdureError as error:
            print_error(str(error))
            self._exit_code = 1
            return ""
        for turn in preceding_turns[-1:]:
            print_line((f"Queued behind {turn.task}, {make_preview(turn.goal, 60)!r}.", "yellow"), stderr=True)
        next_message: asyncio.Future[str] = asyncio.Future()
        try:
            await follow.show_progress(
                self._client,
                task.id,
                self._wait_for_result_or_message(task, next_message),
                stderr=True,
                next_message=next_message,
            )
        except asyncio.CancelledError:
            print_line(f"\nInterrupted; the turn is kept. Pick it up with: perdure run --resume {task.id}", stderr=True)
            raise
        if next_message.done():
            self.schedule_report(task, goal)
            return next_message.result()
        await self._print_result(task)
        return ""

    async def _wait_for_result_or_message(self, task: TaskHandle, next_message: asyncio.Future[str]) -> None:
        result_task = asyncio.create_task(follow.await_with_worker(self._worker, task.result()))
        try:
            await asyncio.wait(
                list[asyncio.Future[Any]]([result_task, next_message]), return_when=asyncio.FIRST_COMPLETED
            )
            if result_task.done():
                with suppress(TaskFailed):
                    result_task.result()
        finally:
            result_task.cancel()

    async def _print_result(self, task: TaskHandle) -> None:
        try:
            result = await task.result()
        except TaskFailed as error:
            print_error(str(error))
            self._exit_code = 1
            return
        print_line((result.answer, "bold"))
        await output_files.save_files(
            self._client.settings, task.id, result.files, output_files.DEFAULT_OUTPUT_DIRECTORY, stderr=True
        )
        if result.status != "completed":
            print_line((f"{result.status.capitalize()}: {result.reason}", "yellow"), stderr=True)


async def _read_message() -> str:
    """Read one line. Returns an empty string at end of input."""
    if not sys.stdin.isatty():
        return (await asyncio.to_thread(sys.stdin.buffer.readline)).decode("utf-8-sig", "replace")
    get_console(stderr=True).print("> ", end="")
    return await read_line()

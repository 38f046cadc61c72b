"""The commands that act on one task: `watch`, `respond`, `complete`, `steer`, `cancel`, `retry`, `undo`, `feedback`."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from perdure.cli import event_loop, follow
from perdure.cli.options import AsJson, StringList, Tenant, parse_json_option
from perdure.cli.render import terminal
from perdure.cli.render.terminal import print_json, print_line
from perdure.cli.servers import connect_or_start_temporal, find_task_record, is_orphaned_queue, serve_private_queue
from perdure.client import connection, repairs
from perdure.client.client import Client
from perdure.client.handle import TaskHandle
from perdure.client.views import formatting
from perdure.core.errors import PerdureError, TaskFailed
from perdure.core.payloads.approvals import get_refusal_reason
from perdure.core.payloads.contract import Decision, Response, parse_payload
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord


def watch_task(id: str, /) -> int:
    """Follow a task until it ends: its steps and, at a terminal, the words that its models are writing.

    Args:
        id: The task's id.
    """
    return event_loop.run_command(_watch_task(id))


def respond_to_task(
    id: str,
    pending: str,
    decision: Decision,
    text: str | None = None,
    *,
    by: str | None = None,
    role: StringList = None,
    note: str | None = None,
    arguments: str | None = None,
) -> None:
    """Decide something that a task waits for.

    Args:
        id: The task's id.
        pending: The id of what waits, as `perdure show` prints it.
        decision: An approval takes approve or reject; a question, answer or reject; an unknown outcome, happened,
            retry or reject; a deferred call, complete or fail.
        text: The answer, the reason, or the result of a call that happened.
        by: Who decides; by default your login name.
        role: A role that they hold. Repeat it for more.
        note: A note for the audit, which no model or user sees.
        arguments: Approve the call with these arguments instead, as a JSON object.
    """
    response_fields = {
        "id": pending,
        "decision": decision,
        "text": text,
        "by": by or terminal.get_login_name(),
        "roles": role,
    }
    response_fields |= {"note": note, "arguments": parse_json_option("--arguments", arguments)}
    event_loop.run_command(_respond_to_task(id, parse_payload(Response, response_fields, "response")))


def complete_deferred_call(
    reference: str, result: str | None = None, /, *, error: str | None = None, tenant: Tenant = None
) -> None:
    """Give the outcome of a deferred call, by its reference.

    Args:
        reference: What the tool returned in Deferred.
        result: The result, as JSON.
        error: Instead of a result, why the call had no effect.
    """
    event_loop.run_command(_complete_deferred_call(reference, parse_json_option("The result", result), error, tenant))


def steer_task(id: str, text: str, /) -> None:
    """Say something to a running task.

    Args:
        id: The task's id.
        text: What its next model call should be told.
    """
    event_loop.run_command(_steer_task(id, text))


def cancel_task(id: str, /, *, action: str | None = None, by: str | None = None) -> None:
    """Cancel a task, or one of its running tool calls.

    Args:
        id: The task's id.
        action: Cancel only this call, and let the task go on. Its id is in the status query's `running`.
        by: Who cancels the call; by default your login name.
    """
    event_loop.run_command(_cancel_task(id, action, by or terminal.get_login_name()))


def retry_call(id: str, action: str, /, *, by: str | None = None) -> int:
    """Make a failed tool call again.

    Args:
        id: The task's id.
        action: The call's id, as `perdure show` prints it.
        by: Who retries it; by default your login name.
    """
    return event_loop.run_command(_retry_call(id, action, by or terminal.get_login_name()))


def undo_task(id: str, /, *, json: AsJson = False) -> int:
    """Take back the side effects of a task that has ended, newest first.

    Args:
        id: The task's id.
    """
    with terminal.reserve_stdout(json):
        return event_loop.run_command(_undo_task(id, json))


def record_feedback(id: str, score: str, text: str | None = None, /, *, by: str | None = None) -> None:
    """Record what a person thought of a task's answer.

    Args:
        id: The task's id.
        score: good, bad, or a number from 0 (bad) to 1 (good).
        text: What they said.
        by: Who thought so; by default your login name. Their later feedback replaces this.
    """
    try:
        numeric_score = float({"good": "1", "bad": "0"}.get(score.lower(), score))
    except ValueError:
        raise PerdureError(f"{score!r} is not a score. Give good, bad, or a number from 0 to 1.") from None
    event_loop.run_command(_record_feedback(id, numeric_score, text, by or terminal.get_login_name()))


@dataclass
class _TargetTask:
    """The task that a command acts on. `record` is None if the database does not have the task."""

    client: Client
    task: TaskHandle
    record: TaskRecord | None

    @property
    def is_orphaned(self) -> bool:
        return bool(self.record and is_orphaned_queue(self.client.settings, self.record.task_queue))

    async def run_with_worker[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation`, and serve the task's queue meanwhile if the `perdure run` that served it has gone."""
        app, queue = (self.record.app, self.record.task_queue) if self.record else (None, "")
        async with serve_private_queue(self.client, app, queue):
            return await operation()

    async def print_resume_hint(self) -> None:
        if self.is_orphaned and await self.task.is_running():
            print_line(
                f"No worker is running this task. Pick it up with: perdure run --resume {shlex.quote(self.task.id)}"
            )

    async def warn_if_no_worker(self) -> None:
        queue = self.record.task_queue if self.record else await self._fetch_task_queue()
        if not self.is_orphaned and not await connection.has_worker(self.client.temporal, queue):
            print_line(f"Waiting for a worker on the task queue {queue}.", stderr=True)

    async def _fetch_task_queue(self) -> str:
        with connection.translate_errors(self.task.id):
            return (await self.client.temporal.get_workflow_handle(self.task.id).describe()).task_queue


@asynccontextmanager
async def _open_target(task_id: str) -> AsyncIterator[_TargetTask]:
    settings = Settings.load()
    record = await find_task_record(settings, task_id)
    if not settings.home.exists():  # so no development server has ever run here
        client = Client(await connection.connect_to_temporal(settings), settings=settings)
        yield _TargetTask(client, client.task(task_id), record)
        return
    async with connect_or_start_temporal(settings) as servers:
        yield _TargetTask(servers.client, servers.client.task(task_id), record)


async def _watch_task(task_id: str) -> int:
    async with _open_target(task_id) as target:
        if await target.task.is_running():
            await target.print_resume_hint()
            await target.warn_if_no_worker()
        return follow.print_result(
            await follow.show_progress(target.client, task_id, target.task.result()), as_json=False
        )


async def _respond_to_task(task_id: str, response: Response) -> None:
    async with _open_target(task_id) as target:
        orphaned_record = target.record if target.is_orphaned and await target.task.is_running() else None
        if orphaned_record and await _signal_response(target, orphaned_record, response):
            print_line(f"Decided: {response.decision}.")
        else:
            print_line(await target.run_with_worker(lambda: _send_response(target.task, response)))
        await target.print_resume_hint()


async def _send_response(task: TaskHandle, response: Response) -> str:
    """Send `response`, and return the confirmation message to print."""
    await task.respond(**vars(response))
    if response.decision == "approve":
        with suppress(PerdureError):  # the vote has counted, whatever happens now
            pending = (await task._query_status()).pending
            if open_request := next((item for item in pending if item.id == response.id), None):
                return f"Approved by {response.by}: {len(open_request.approved_by)} of {open_request.count}."
        if response.roles or response.arguments is not None:
            return f"Approved by {response.by}. `perdure pending` lists what still waits."
    return f"Decided: {response.decision}."


async def _complete_deferred_call(reference: str, result: Any, error: str | None, tenant: str | None) -> None:
    async with connect_or_start_temporal(Settings.load()) as servers:
        status = await servers.client.complete(reference, result, error=error, tenant=tenant)
    tenant_text = f"of the tenant {tenant}" if tenant else "without a tenant"
    kept_message = f"No call {tenant_text} has this reference yet. The outcome is kept for the first that does."
    kept_message += "" if tenant else " If the call's task has a tenant, give --tenant."
    conflict_message = (
        "That call already has its outcome, and this one differs. The first stands; `perdure show` has both."
    )
    duplicate_message = "That call already has this outcome."
    print_line(
        {"recorded": "Recorded.", "duplicate": duplicate_message, "conflict": conflict_message, "kept": kept_message}[
            status
        ]
    )


async def _steer_task(task_id: str, text: str) -> None:
    async with _open_target(task_id) as target:
        await target.task.steer(text)
        print_line("The next model call will be told.")
        await target.print_resume_hint()


async def _cancel_task(task_id: str, action: str | None, by: str | None) -> None:
    async with _open_target(task_id) as target:
        await target.task.cancel(action, by=by)
        if action or not target.is_orphaned:
            return print_line(f"Cancelling {action or task_id}.")
        with suppress(TaskFailed):
            await target.run_with_worker(
                lambda: follow.show_progress(target.client, task_id, target.task.result(), only_new=True)
            )
        return print_line(f"Cancelled {task_id}.")


async def _record_feedback(task_id: str, score: float, text: str | None, by: str | None) -> None:
    async with _open_target(task_id) as target:
        await target.task.feedback(score, text, by=by)
        print_line("Recorded.")
        if target.is_orphaned and target.task.feedback_jobs:
            for reason in (await target.run_with_worker(target.task.settled)).values():
                print_line(("Not finished: ", "yellow"), reason, stderr=True)


async def _retry_call(task_id: str, action: str, by: str | None) -> int:
    async with _open_target(task_id) as target:
        outcome = await _run_repair(target, lambda: target.task.retry(action, by=by), action, stderr=False)
    print_line(f"{outcome['call']} {outcome['status']}: {outcome['result']}")
    return 0 if outcome["status"] == "succeeded" else follow.EXIT_UNFINISHED


async def _undo_task(task_id: str, as_json: bool) -> int:
    async with _open_target(task_id) as target:
        report = await _run_repair(target, target.task.undo, None, stderr=as_json)
    if as_json:
        print_json(report)
    for line in () if as_json else formatting.format_undo_report(report):
        print_line(*line)
    return follow.EXIT_UNFINISHED if report.failed or report.irreversible or report.unknown or report.remaining else 0


async def _run_repair[T](
    target: _TargetTask, operation: Callable[[], Awaitable[T]], action: str | None, *, stderr: bool
) -> T:
    task_id = target.task.id
    repair_workflow_id = repairs.get_repair_workflow_id(target.task.id, action)
    if target.record:
        await target.warn_if_no_worker()
    return await target.run_with_worker(
        lambda: follow.show_progress(
            target.client, task_id, operation(), respond_to=repair_workflow_id, stderr=stderr, only_new=True
        )
    )


async def _signal_response(target: _TargetTask, record: TaskRecord, response: Response) -> bool:
    """Respond to a task that has no worker. Returns False if that takes one, to count votes or check arguments.

    An update needs a worker to validate it. So validate against the ledger and send a signal, which Temporal keeps
    until there is a worker.
    """
    async with Database.open(target.client.settings) as database:
        ledger = Ledger(database)
        waits = await ledger.list_waits([record.root], include_decided=True)
        if not (matching_wait := next((wait for wait in waits if wait.pending.id == response.id), None)):
            raise PerdureError(f"Nothing with the id {response.id!r} is waiting. See: perdure show {record.id}")
        if (
            refusal_reason := matching_wait.response.describe_conflict()
            if matching_wait.response
            else get_refusal_reason(matching_wait.pending, response)
        ):
            raise PerdureError(refusal_reason)
        if matching_wait.pending.count or response.arguments is not None:
            return False
        with connection.translate_errors(record.id):
            await target.client.temporal.get_workflow_handle(record.id).signal("respond", asdict(response))
        await ledger.record_votes(matching_wait, [], response)
    return True

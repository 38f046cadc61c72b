"""`perdure runs` and `perdure audit`. They read the ledger, and need no worker."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from perdure.cli import event_loop
from perdure.cli.options import JSON_LIMIT, AsJson, Flag, Labels, Limit, parse_labels
from perdure.cli.render.json_output import serialize_action, serialize_votes
from perdure.cli.render.terminal import print_json, print_line, print_table
from perdure.client import lists
from perdure.client.lists import ListReader
from perdure.client.pagination import Page, TaskSummary
from perdure.client.pattern_masker import PatternMasker
from perdure.client.views import formatting
from perdure.client.views.task_tree import record_stopped_tasks
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import DEFAULT_PRIORITY
from perdure.core.payloads.names import SHORT_ID_CHARS
from perdure.core.settings import Settings
from perdure.core.utils.clock import format_local_time
from perdure.core.utils.text import format_call, make_preview
from perdure.store.actions import CallAction, UndoAction, Vote
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.listings import CallFilter, ListingStore, TaskFilter, Totals
from perdure.store.tasks import TaskStore


def list_runs(
    *,
    agent: str | None = None,
    user: str | None = None,
    tenant: str | None = None,
    state: lists.TaskState | None = None,
    label: Labels = None,
    priority: int | None = None,
    since: str | None = None,
    until: str | None = None,
    cases: Flag = False,
    limit: Limit | None = None,
    json: AsJson = False,
) -> None:
    """List tasks, newest first.

    Args:
        agent: Only this agent's.
        user: Only this user's.
        tenant: Only this tenant's.
        state: Only those in this state.
        priority: Only those of this priority.
        since: Started after this time: 2026-05-01, 2026-05-01T09:30, or an age such as 90m, 12h or 7d.
        until: Started before this time.
        cases: List each run of an evaluation's cases. Without it, the evaluation's own line has their cost.
        limit: At most this many; by default 20, or with --json up to 10,000.
    """
    filters = lists.parse_owner_options(tenant, user) | {"agent": agent, "labels": parse_labels(label)}
    task_filter = lists.build_task_filter(state, priority, cases, **filters | {"since": since, "until": until})
    event_loop.run_command(print_runs(task_filter, limit or (JSON_LIMIT if json else 20), json))


def list_tool_calls(
    *,
    user: str | None = None,
    tenant: str | None = None,
    tool: str | None = None,
    outcome: Literal[
        "succeeded", "failed", "denied", "rejected", "cancelled", "unknown", "undone", "pending", "deferred"
    ]
    | None = None,
    since: str | None = None,
    until: str | None = None,
    limit: Limit | None = None,
    json: AsJson = False,
) -> None:
    """List tool calls: for whom, with which arguments, approved by whom, and how each ended.

    Args:
        user: Only calls for this user.
        tenant: Only calls for this tenant.
        tool: Only calls of this tool.
        outcome: Only calls that ended so. Denied and rejected calls are among the failed.
        since: After this time: 2026-05-01, 2026-05-01T09:30, or an age such as 90m, 12h or 7d.
        until: Before this time.
        limit: At most this many, the newest; by default 50, or with --json up to 10,000.
    """
    call_filter = lists.build_call_filter(
        tool, outcome, **lists.parse_owner_options(tenant, user) | {"since": since, "until": until}
    )
    event_loop.run_command(_print_audit(call_filter, limit or (JSON_LIMIT if json else 50), json))


async def print_runs(task_filter: TaskFilter, limit: int, json: bool) -> None:
    """Print up to `limit` tasks that match `task_filter`, with the totals of all matches."""
    settings = Settings.load()
    page = Page[TaskSummary]([])
    totals = ""
    if Database.exists(settings):
        async with Database.open(settings) as database:
            listings = ListingStore(database)
            await record_stopped_tasks(
                settings, TaskStore(database), await listings.list_tasks(replace(task_filter, state="running"), limit)
            )
            page = await lists.collect_pages(limit, partial(ListReader(database, masked=True).list_tasks, task_filter))
            totals = _format_totals(await listings.get_totals(task_filter)) if page.items and not json else ""
    if json:
        warn_if_truncated(bool(page.next), limit, "tasks")
        return print_json(page.items)
    if not page.items:
        return print_line(
            "No tasks match."
            if task_filter != lists.build_task_filter(cases=task_filter.include_cases)
            else "No tasks yet."
        )
    _print_task_table(page.items)
    return print_line((f"{len(page.items):,} listed of {totals}", "dim"))


def _print_task_table(tasks: Sequence[TaskSummary]) -> None:
    has_labels_or_priority = any(task.labels or task.priority != DEFAULT_PRIORITY for task in tasks)
    headings = ["ID", "STARTED", "AGENT", "USER", "STATE", "STEPS", "COST", "FEEDBACK"]
    if has_labels_or_priority:
        headings += ["PRIORITY", "LABELS"]
    rows = []
    for task in tasks:
        scores = " ".join(f"{feedback['score']:g}" for feedback in task.feedback[-3:])
        row: list[object] = [task.task_id, format_local_time(task.started_at), task.agent, task.user, task.status]
        row += [task.usage.steps, formatting.format_cost(task.usage.cost_usd, "-"), scores or None]
        if has_labels_or_priority:
            row += [task.priority, formatting.format_labels(task.labels) or None]
        rows.append([*row, make_preview(task.goal, 60)])
    print_table([*headings, "GOAL"], rows)


def _format_totals(totals: Totals) -> str:
    usage_parts = [
        formatting.format_count(totals.model_calls, "step"),
        formatting.format_count(totals.tokens, "token"),
        formatting.format_cost(totals.cost_usd),
    ]
    unpriced_text = (
        f", and {formatting.format_count(totals.unpriced_calls, 'call')} unpriced" if totals.unpriced_calls else ""
    )
    return f"{totals.tasks:,}. In all: {', '.join(usage_parts)}{unpriced_text}"


async def _print_audit(call_filter: CallFilter, limit: int, json: bool) -> None:
    async with Database.open_existing(settings := Settings.load()) as database:
        calls = await ListingStore(database).list_calls(call_filter, limit + 1)
        store = TaskStore(database)
        warn_if_truncated(len(calls) > limit, limit, "calls")
        calls = calls[-limit:]
        waiting_root_keys = {call.root for call in calls if call.status == "pending"}
        await record_stopped_tasks(settings, store, list((await store.get_tasks(waiting_root_keys)).values()))
        ended_root_keys = {
            key for key, task in (await store.get_tasks(waiting_root_keys)).items() if task.status != "running"
        }
        tasks_by_key = await store.get_tasks({call.task for call in calls})
        root_ids = {key: task.root_id for key, task in tasks_by_key.items()}
        masker = await PatternMasker.load(store, tasks_by_key.values())
        votes = defaultdict[str, list[Vote]](list)
        for wait in await Ledger(database).list_waits_for_calls(calls):
            votes[wait.parent or ""] += masker.mask_action(wait).votes if wait.name != "question" else []
        calls = list(map(masker.mask_action, calls))
    for call in calls:  # a terminated task could not withdraw its pending calls, so show them as cancelled
        if (
            call.status == "pending"
            and call.root in ended_root_keys
            and not (isinstance(call, UndoAction) or call.decided_by)
        ):
            call.status = "cancelled"
    calls = [call for call in calls if call_filter.outcome != "pending" or call.status == "pending"]
    if json:
        return print_json(
            [
                {
                    "task_id": root_ids.get(call.task),
                    **serialize_action(call),
                    "votes": serialize_votes(votes[call.key]),
                }
                for call in calls
            ]
        )
    rows = (row for call in calls for row in _build_audit_rows(call, root_ids.get(call.task), votes[call.key]))
    return print_table(["TIME", "TASK", "ACTION", "USER", "OUTCOME", "DECIDED BY", "CALL"], rows)


def _build_audit_rows(call: CallAction, task_id: str | None, votes: list[Vote]) -> Iterator[list[Any]]:
    """Yield a row for `call`, then one for each vote that adds information to it."""
    outcome = call.error if call.error in ("denied", "rejected") else call.status
    text = ("undo " if isinstance(call, UndoAction) else "") + format_call(call.name, redact_secrets(call.input))
    yield [
        format_local_time(call.started_at),
        task_id,
        call.key[:SHORT_ID_CHARS],
        call.user,
        outcome,
        call.decided_by,
        text,
    ]
    for vote in votes:
        details = formatting.format_vote_details(vote)
        if len(votes) > 1 or vote.by != call.decided_by or details:
            yield [format_local_time(vote.at), "", "", "", f"  {vote.decision}", vote.by, details]


def warn_if_truncated(is_truncated: bool, limit: int, item_name: str) -> None:
    """Warn on stderr if a list was truncated to `limit` items."""
    if is_truncated:
        print_line(
            (f"Only the newest {limit:,} of the matching {item_name} are listed. Raise --limit for more.", "yellow"),
            stderr=True,
        )

"""Renders a task as HTML: the timeline of its steps, and the self-contained page of `perdure show --html`."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from perdure.client.views import formatting
from perdure.client.views.formatting import TextSpan
from perdure.client.views.task_tree import TaskTree
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import UndoReport
from perdure.core.payloads.names import SHORT_ID_CHARS
from perdure.core.utils.clock import format_local_time, get_utc_now
from perdure.core.utils.text import escape_control_codes
from perdure.store.actions import Action, CallAction, ModelAction, WaitAction
from perdure.store.database import Database
from perdure.store.files import FileMissingError, FileOwner, FileStore
from perdure.store.tasks import TaskRecord

TEMPLATE_DIRECTORY = Path(__file__).parent
TIMELINE_STYLESHEET = TEMPLATE_DIRECTORY / "timeline.css"
# SVG is safe to embed, because an <img> element does not run its scripts.
_IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")
_MAX_TOTAL_IMAGE_BYTES = 20_000_000
_MAX_TITLE_CHARS = 160
_TICK_COUNT = 4
# Text is redacted this far past the truncation point, so that a secret that spans it is still recognized.
_REDACTION_MARGIN_CHARS = 1000


@dataclass
class StepRow:
    """A row of the timeline, for an action or a team member."""

    key: str
    depth: int
    path: str
    kind: str
    status: str
    title: str
    duration: str
    cost: str
    start_percent: float
    width_percent: float
    details: dict[str, str]


@dataclass
class Timeline:
    """The context of the template `timeline.html`."""

    ticks: list[str]
    rows: list[StepRow]
    omitted_step_count: int


def build_timeline(tree: TaskTree, width: int, *, max_steps: int | None = None) -> Timeline:
    """Build the timeline of `tree`, or of its newest `max_steps` steps. Each text is truncated to `width`."""
    omitted_keys = {step.key for step in tree.steps[:-max_steps]} if max_steps else set()
    builder = _RowBuilder(tree, width, omitted_keys)
    tick_seconds = builder.total_seconds / _TICK_COUNT
    ticks = [formatting.format_duration(tick_seconds * number) for number in range(1, _TICK_COUNT + 1)]
    return Timeline(ticks, list(builder.build_rows(tree.task, 0)), len(omitted_keys))


async def load_images(database: Database, tree: TaskTree) -> dict[str, str]:
    """Return the task's images as data URLs by file id. Images that would exceed the total size limit are skipped."""
    owner = FileOwner(tree.task.tenant, tree.task.user)
    remaining_bytes = _MAX_TOTAL_IMAGE_BYTES
    data_urls = {}
    for file_info in (*tree.output_files, *tree.task.attached_files):
        if file_info.media_type in _IMAGE_MEDIA_TYPES and file_info.size <= remaining_bytes:
            with suppress(FileMissingError):
                file = await FileStore(database).get_file(file_info.id, owner)
                data_urls[file_info.id] = f"data:{file_info.media_type};base64,{base64.b64encode(file.data).decode()}"
                remaining_bytes -= file_info.size
    return data_urls


def render_task_page(tree: TaskTree, width: int, images: dict[str, str]) -> str:
    """Render the page of `perdure show --html`. `images` is the result of `load_images`."""
    task = tree.task
    metadata = {
        "Agent": task.agent,
        "User": task.user,
        "Tenant": task.tenant,
        "Conversation": task.conversation,
        "Fork of": tree.origin.id if tree.origin else None,
        "Started": format_local_time(task.started_at),
        "Took": formatting.format_elapsed_time(task),
        "Used": formatting.format_usage(tree.get_usage(task)),
    }
    undo_lines = formatting.format_undo_report(UndoReport(**task.undo)) if task.undo else []
    content = {
        "Goal": task.goal,
        "Answer": task.answer,
        "Reason": task.reason,
        "Handoff": task.handoff,
        "Waiting for": "\n".join(wait.text for wait in tree.waits),
        "Undo": "\n".join(map(_strip_styles, undo_lines)),
        "Plan": _format_plan(tree, task),
    }
    file_sections = {}
    for heading, files in (("Attached", task.attached_files), ("Files", tree.output_files)):
        if files:
            file_sections[heading] = [
                (escape_control_codes(formatting.format_file(file_info)), images.get(file_info.id))
                for file_info in files
            ]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("task_page.html").render(
        id=escape_control_codes(task.id),
        status=tree.status,
        metadata=_format_fields(metadata, width),
        content=_format_fields(content, width),
        file_sections=file_sections,
        initial_prompt=_format_fields(_get_prompt_fields(task), width),
        timeline=build_timeline(tree, width),
    )


class _RowBuilder:
    """Builds the rows of a timeline, and positions their bars within the duration of the whole tree."""

    def __init__(self, tree: TaskTree, width: int, omitted_keys: set[str]) -> None:
        self._tree = tree
        self._width = width
        self._omitted_keys = omitted_keys
        self._start_time = tree.task.started_at
        step_end_times = [step.ended_at or step.started_at for step in tree.steps]
        self._end_time = max([tree.task.ended_at or get_utc_now(), *step_end_times])
        self.total_seconds = max((self._end_time - self._start_time).total_seconds(), 0.001)

    def build_rows(self, task: TaskRecord, depth: int) -> Iterator[StepRow]:
        """Yield a row for each step of `task`. An assignment is followed by its member's row and steps."""
        for step, member in self._tree.iter_steps(task):
            if member or step.key not in self._omitted_keys:
                yield self._build_step_row(step, depth)
            if member:
                yield self._build_member_row(member, depth + 1)
                yield from self.build_rows(member, depth + 1)

    def _build_step_row(self, step: Action, depth: int) -> StepRow:
        summary = formatting.summarize_action(step, _MAX_TITLE_CHARS)
        start_percent, width_percent = self._compute_bar(step)
        return StepRow(
            key=step.key,
            depth=depth,
            path=formatting.format_path(step),
            kind=_strip_styles([summary.kind]),
            status=step.status,
            title=_strip_styles(summary.spans),
            duration="reused" if step.reused else formatting.format_elapsed_time(step),
            cost=formatting.format_cost(step.cost_usd or None, ""),
            start_percent=start_percent,
            width_percent=width_percent,
            details=_format_fields(_get_step_details(step), self._width),
        )

    def _build_member_row(self, member: TaskRecord, depth: int) -> StepRow:
        usage = self._tree.get_usage(member)
        details = {
            "Task": member.id,
            "Used": formatting.format_usage(usage),
            "Reason": member.reason,
            **_get_prompt_fields(member),
            "Plan": _format_plan(self._tree, member),
        }
        start_percent, width_percent = self._compute_bar(member)
        return StepRow(
            key=member.key,
            depth=depth,
            path="",
            kind="agent",
            status=member.status,
            title=member.agent,
            duration=formatting.format_elapsed_time(member),
            cost=formatting.format_cost(usage.cost_usd or None, ""),
            start_percent=start_percent,
            width_percent=width_percent,
            details=_format_fields(details, self._width),
        )

    def _compute_bar(self, record: Action | TaskRecord) -> tuple[float, float]:
        """Return the offset and width of the bar of `record`, as percentages of the timeline."""
        start_percent = self._convert_to_percent(record.started_at)
        end_percent = self._convert_to_percent(record.ended_at or self._end_time)
        return round(start_percent, 3), round(max(0, end_percent - start_percent), 3)

    def _convert_to_percent(self, timestamp: datetime) -> float:
        percent = 100 * (timestamp - self._start_time).total_seconds() / self.total_seconds
        return min(100, max(0, percent))


def _format_plan(tree: TaskTree, task: TaskRecord) -> str:
    return "\n".join(f"{step['id']}. {step['task']} ({step['status']})" for step in tree.get_plan(task))


def _format_fields(fields: dict[str, Any], width: int) -> dict[str, str]:
    """Format each value for display, and drop the empty ones."""
    return {name: _format_value(value, width) for name, value in fields.items() if value not in (None, "", [], {})}


def _format_value(value: Any, width: int) -> str:
    if isinstance(value, str):
        text = redact_secrets(value[: width + _REDACTION_MARGIN_CHARS])
    else:
        text = json.dumps(redact_secrets(value), indent=2, ensure_ascii=False)
    truncation_notice = "\n… The rest is left out: ask for it with --full." if len(text) > width else ""
    return escape_control_codes(text[:width]) + truncation_notice


def _get_prompt_fields(task: TaskRecord) -> dict[str, Any]:
    background = {name.capitalize(): text for name, text in task.background.items()}
    return {"Instructions": task.instructions, **background}


def _get_step_details(step: Action) -> dict[str, Any]:
    common_details = {
        "Decided by": step.decided_by,
        "Attempts": step.attempts if step.attempts > 1 else None,
        "Traceback": step.traceback,
        "Began": format_local_time(step.started_at),
        "Id": step.key[:SHORT_ID_CHARS],
    }
    match step:
        case ModelAction():
            exchange = step.exchange
            cached_tokens = formatting.format_cached_tokens(step.usage)
            return {
                "Told": "\n\n".join(exchange.input_texts),
                "Thinking": step.thinking,
                "Said": step.output,
                "Calls": [{call.tool: call.arguments} for call in exchange.calls],
                "Fault": exchange.detail or exchange.fault,
                "Model": step.name,
                "Tokens": f"{step.input_tokens:,} in{cached_tokens}, {step.output_tokens:,} out",
                **common_details,
            }
        case CallAction():
            return {"Arguments": step.input, "Result": step.output, "Effect": step.effect, **common_details}
        case WaitAction():
            votes = [f"{vote.by}: {vote.decision} {formatting.format_vote_details(vote)}" for vote in step.votes]
            return {"About": step.input, "Decision": step.output, "Votes": "\n".join(votes), **common_details}
        case _:
            return {"About": step.input, "Text": step.output, **common_details}


def _strip_styles(spans: Iterable[TextSpan]) -> str:
    return escape_control_codes("".join(span if isinstance(span, str) else span[0] for span in spans)).strip()

"""Formats actions, usage and pending requests as styled text, for both live output and recorded tasks."""

import shlex
from dataclasses import dataclass, field, replace

from rich import filesize

from perdure.client.pattern_masker import PatternMasker
from perdure.core.masking.previews import build_redacted_preview, redact_secrets
from perdure.core.payloads.contract import DECISIONS, USER_ROLE, Feedback, Pending, UndoReport, Usage
from perdure.core.payloads.files import FileInfo
from perdure.core.payloads.names import PART_HIDDEN_NOTICE, RELEASED, SHORT_ID_CHARS
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import format_call, make_preview, to_text
from perdure.store.actions import (
    Action,
    CallAction,
    CheckAction,
    EmbeddingAction,
    MessageAction,
    MiddlewareAction,
    ModelAction,
    NoteAction,
    Vote,
    WaitAction,
)
from perdure.store.states import MiddlewareState
from perdure.store.tasks import TaskRecord

# Plain text, or a (text, Rich style) pair.
TextSpan = str | tuple[str, str]
STATUS_STYLES = {"succeeded": "green", "completed": "green", "failed": "red", "running": "cyan", "executing": "cyan"}

_MIN_PATH_WIDTH = 6
_KIND_WIDTH = 7
_DURATION_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))
_FAULT_DESCRIPTIONS = {
    "declined": "no tool is needed",
    "empty": "gave no answer",
    "format": "did not keep to the format",
    "output": "did not fit the output type",
    "truncated": "was cut off",
    "unfinished": "has more to say",
}
_STEP_DESCRIPTIONS = {"perdure.think": "The model call", "perdure.check": "The check"}


@dataclass(frozen=True)
class ActionSummary:
    """The parts of an action's line: the kind of action, the main text, and the annotations in brackets."""

    kind: str
    kind_style: str
    spans: list[TextSpan]
    annotations: list[str] = field(default_factory=list)


def format_action(action: Action, width: int = 200, path_width: int = 0) -> list[TextSpan]:
    """Format `action` as one line. Each text is truncated to `width`, and the path is padded to `path_width`."""
    summary = summarize_action(action, width)
    annotations = [*_format_timing(action), *summary.annotations]
    if action.decided_by:
        annotations.append(f"by {action.decided_by}")
    return [
        (f"{format_path(action):>{max(_MIN_PATH_WIDTH, path_width)}} ", "dim"),
        (f"{summary.kind:<{_KIND_WIDTH}}", summary.kind_style),
        " ",
        *summary.spans,
        (f"  [{', '.join(annotations) or action.status}]", "dim"),
    ]


def summarize_action(action: Action, width: int) -> ActionSummary:
    """Describe `action` according to its type, with secrets redacted and each text truncated to `width`."""
    output = format_output(action, width)
    match action:
        case ModelAction():
            return _summarize_model_call(action, output, width)
        case EmbeddingAction():
            annotations = [format_count(action.input_tokens, "token"), format_cost(action.cost_usd)]
            return ActionSummary("embed", "magenta", [action.name], annotations)
        case WaitAction():
            return _summarize_wait(action, width)
        case MiddlewareAction():
            verdict = "denied: " if action.status == "failed" else ""
            return ActionSummary("policy", "blue", [f"{action.name}: ", (verdict, "red"), output or "passed"])
        case MessageAction():
            route = f"{action.sender} → {action.recipient}: "
            return ActionSummary(action.name, "blue", [route, output], [action.status])
        case NoteAction():
            return ActionSummary(action.name, "blue", _format_note(action, width) or [output])
        case CheckAction():
            return ActionSummary("check", "blue", [(output or "passed", STATUS_STYLES[action.status])])
    return _summarize_tool_call(action, output, width)


def _format_timing(action: Action) -> list[str]:
    if isinstance(action, MessageAction):
        return []
    annotations = []
    if action.reused:
        annotations.append("reused")
    elif action.ended_at:
        annotations.append(format_elapsed_time(action))
    if action.attempts > 1 and not isinstance(action, WaitAction):
        annotations.append(f"{action.attempts} attempts")
    return annotations


def _summarize_model_call(action: ModelAction, output: str, width: int) -> ActionSummary:
    exchange = action.exchange
    texts = [output or build_redacted_preview(action.thinking, width)]
    if exchange.fault:
        texts.append(f"({_FAULT_DESCRIPTIONS[exchange.fault]})")
    elif exchange.calls:
        texts.append(f"(calls {', '.join(call.tool for call in exchange.calls)})")

    annotations = [f"{action.input_tokens}+{action.output_tokens} tokens{format_cached_tokens(action.usage)}"]
    if action.cost_usd:
        annotations.append(format_cost(action.cost_usd))
    return ActionSummary(action.purpose or "think", "magenta", [" ".join(filter(None, texts))], annotations)


def _summarize_wait(action: WaitAction, width: int) -> ActionSummary:
    response = action.response
    outcome: str = response.decision if response else action.status
    if response and response.text:
        outcome += f" ({build_redacted_preview(response.text, width)})"
    votes = [
        f"{vote.by}: {vote.decision} {format_vote_details(vote, width)}".strip()
        for vote in action.votes
        if format_vote_details(vote) or action.pending.count
    ]
    kind = "wait" if action.name == "deferred" else "person"
    return ActionSummary(kind, "yellow", [build_redacted_preview(action.pending.text, width), " → ", outcome], votes)


def _summarize_tool_call(action: Action, output: str, width: int) -> ActionSummary:
    if isinstance(action, CallAction) and action.explanation:
        output = build_redacted_preview(action.explanation, width)
    elif action.status == "succeeded" and action.output is None:
        output = "done"

    status_text = ""
    if action.status != "succeeded":
        status_text = f"{action.status}: " if output else action.status
    call_text = make_preview(format_call(action.name, redact_secrets(action.input)), width)
    spans: list[TextSpan] = [call_text, " → ", (status_text, STATUS_STYLES.get(action.status, "yellow")), output]

    annotations = []
    if isinstance(action, CallAction):
        if action.changed_by:
            annotations.append(f"arguments from {action.changed_by}")
        if action.raw is not None and action.middleware_state is not MiddlewareState.PENDING:
            annotations.append("result changed by middleware")
    annotations.append(f"id {action.key[:SHORT_ID_CHARS]}")
    return ActionSummary(action.kind, "cyan", spans, annotations)


def _format_note(note: NoteAction, width: int) -> list[TextSpan]:
    """Format the structured output of `note`. Return an empty list if its name has no specific format."""

    def redact_text(text: str) -> str:
        return build_redacted_preview(text, width)

    match note.name, note.output:
        case "plan", steps:
            return [redact_text("; ".join(f"{step['id']} {step['status']}" for step in steps))]
        case "grade", {"name": name, "value": value, "comment": comment}:
            return [f"{name} ", _format_grade(value), f": {redact_text(comment)}" if comment else ""]
        case "feedback", {"score": score, "text": text}:
            style = "red" if Feedback(score).is_bad else "green"
            return [(f"{score:g}", style), f": {redact_text(text)}" if text else ""]
        case "error", message:
            step_description = _STEP_DESCRIPTIONS.get(note.input["step"], "The step")
            return [(f"{step_description} failed: ", "red"), redact_text(message)]
        case "withheld", draft:
            return [("This answer has not passed its checks, and was not delivered: ", "yellow"), redact_text(draft)]
        case "ignored", outcome:
            outcome_text = redact_text(to_text(redact_secrets(outcome)))
            return [("Another outcome was reported, and does not count: ", "yellow"), outcome_text]
        case "case", {"name": name}:
            return [redact_text(name)]
        case "run", {"task_id": task_id, "passed": has_passed}:
            return [f"{task_id} ", ("passed", "green") if has_passed else ("failed", "red")]
    return []


def _format_grade(value: float) -> TextSpan:
    if value == 1:
        return "passed", "green"
    return f"{value:.0%}" if value else "failed", "red"


def is_routine(action: Action) -> bool:
    """Return whether `action` only records that middleware or the answer checks passed. Views hide such actions."""
    if isinstance(action, NoteAction):
        return action.name == RELEASED
    return isinstance(action, MiddlewareAction) and action.output is None


def format_output(action: Action, width: int) -> str:
    """Return a redacted one-line preview of the output of `action`."""
    text = action.text if isinstance(action.output, str | None) else to_text(redact_secrets(action.output))
    return build_redacted_preview(text, width)


def format_path(action: Action) -> str:
    """Return the step number of `action`. It is empty for grades and feedback, whose path repeats their name."""
    if isinstance(action, NoteAction) and action.name in ("grade", "graded", "feedback"):
        return ""
    return action.path


def format_elapsed_time(record: Action | TaskRecord) -> str:
    """Format the duration of `record`, up to the current time if it has not ended."""
    end_time = record.ended_at or get_utc_now()
    return format_duration((end_time - record.started_at).total_seconds())


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which it is at least two, such as "3.5 min", or else in s or ms."""
    for unit, unit_seconds in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 0.1 else f"{max(0, seconds) * 1000:.0f} ms"


def format_vote_details(vote: Vote, width: int = 1000) -> str:
    """Format the roles, edited arguments and note of `vote`. The result is empty if it has none of them."""
    details = {
        "as": ", ".join(vote.roles or ()),
        "with": None if vote.arguments is None else to_text(redact_secrets(vote.arguments)),
        "note:": vote.note,
    }
    return "; ".join(f"{prefix} {build_redacted_preview(text, width)}" for prefix, text in details.items() if text)


def format_labels(labels: dict[str, str]) -> str:
    """Format `labels` as space-separated NAME=VALUE pairs."""
    return " ".join(f"{name}={value}" for name, value in labels.items())


def format_file(file_info: FileInfo) -> str:
    """Format a file's redacted name, media type and size."""
    name = build_redacted_preview(file_info.name, 255)
    return f"{name} ({file_info.media_type}, {filesize.decimal(file_info.size)})"


def format_status(status: str, *, capitalize: bool = False) -> TextSpan:
    """Return the status of a task or an action with its colour."""
    return status.capitalize() if capitalize else status, STATUS_STYLES.get(status, "yellow")


def format_cost(cost_usd: float | None, unpriced_text: str = "unpriced") -> str:
    """Format a cost in US dollars, or return `unpriced_text` if the price is unknown."""
    return unpriced_text if cost_usd is None else f"${cost_usd:.4f}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, such as "1,200 tokens"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cached_tokens(usage: Usage) -> str:
    """Return a suffix such as " (800 cached)", or an empty string if no tokens were cached."""
    return f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""


def format_usage(usage: Usage, *, include_tool_calls: bool = True) -> str:
    """Format the steps, tool calls, tokens and cost in `usage` as a comma-separated list."""
    parts = [format_count(usage.steps, "step")]
    if include_tool_calls:
        parts.append(format_count(usage.tool_calls, "tool call"))
    parts.append(format_count(usage.input_tokens + usage.output_tokens, "token") + format_cached_tokens(usage))
    parts.append(format_cost(usage.cost_usd))
    return ", ".join(parts)


def format_masked_request(task_id: str, pending: Pending, masker: PatternMasker) -> list[list[TextSpan]]:
    """Mask the text and arguments of `pending`, and format it with `format_request_with_hint`."""
    text = masker.mask_text(redact_secrets(pending.text))
    arguments = masker.mask_value(redact_secrets(pending.arguments))
    masked_pending = replace(pending, text=text, arguments=arguments)
    return format_request_with_hint(task_id, masked_pending, masked=arguments != pending.arguments)


def format_request_with_hint(task_id: str, pending: Pending, *, masked: bool) -> list[list[TextSpan]]:
    """Format `pending` and the command that responds to it. With `masked`, warn first that values are hidden."""
    lines: list[list[TextSpan]] = []
    if masked:
        warning = "Secrets in this call are masked. Before you decide, see it whole with: "
        lines.append([(warning, "yellow"), f"perdure watch {shlex.quote(task_id)}"])
    return [*lines, *format_request(pending), [format_respond_command(task_id, pending)]]


def format_request(pending: Pending) -> list[list[TextSpan]]:
    """Format the text of `pending`, its full arguments if the text truncates them, and its required approvers."""
    text = pending.text.removeprefix(PART_HIDDEN_NOTICE).strip()
    heading = "Waiting: " if pending.kind == "deferred" else "Waiting for a person: "
    lines: list[list[TextSpan]] = [[(heading, "bold yellow"), text]]
    if pending.arguments and format_call(pending.tool or "", pending.arguments) not in text:
        lines.append([("In full: ", "yellow"), to_text(pending.arguments)])
    if pending.count:
        progress = f". Approved so far by {', '.join(pending.approved_by)}" if pending.approved_by else ""
        lines.append([("Needs: ", "yellow"), f"{format_required_approvers(pending)}{progress}."])
    return lines


def format_required_approvers(pending: Pending) -> str:
    """Describe the `Approval` rule of `pending`, such as "2 people with the role finance, other than ann"."""
    if pending.role == USER_ROLE:
        return f"the confirmation of {pending.user}"
    text = "1 person" if pending.count == 1 else f"{pending.count} people"
    if pending.role:
        text += f" with the role {pending.role}"
    if pending.user:
        text += f", other than {pending.user}"
    return text


def format_respond_command(task_id: str, pending: Pending) -> str:
    """Return the indented `perdure respond` command for `pending`, with the options that its approval rule requires."""
    options = []
    if pending.role == USER_ROLE:
        options += ["--by", pending.user or ""]
    else:
        if pending.count:
            options += ["--by", "NAME"]
        if pending.role:
            options += ["--role", pending.role]

    decisions = "|".join(DECISIONS[pending.kind])
    if pending.kind == "deferred":
        decisions += " [RESULT]"
    return f"  perdure respond {shlex.quote(task_id)} {pending.id} {decisions} {shlex.join(options)}".rstrip()


def format_undo_report(report: UndoReport) -> list[list[TextSpan]]:
    """Format one line for each call in `report`, grouped by outcome."""
    groups = [
        ("Undone", "green", report.undone),
        ("Undo failed", "red", report.failed),
        ("Cannot be undone", "yellow", report.irreversible),
        ("Outcome unknown", "yellow", report.unknown),
        ("Left for another pass", "yellow", [f"{report.remaining} calls"] if report.remaining else []),
    ]
    lines: list[list[TextSpan]] = []
    for heading, style, calls in groups:
        for call in calls:
            lines.append([(f"{heading}: ", style), redact_secrets(call)])
    return lines or [["There is nothing to undo."]]

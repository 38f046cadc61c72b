"""Builds a member's report for its coordinator, and the handoff of an escalated task for a person."""

from typing import Any

from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import (
    CollectReportRequest,
    FinishTaskRequest,
    FinishTaskResult,
    MemberReport,
    TaskOutcome,
)
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, format_call, make_preview
from perdure.model.attempts import charge_lost_requests
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.task_summary import expand_references
from perdure.store.action_metadata import NoteMetadata
from perdure.store.actions import CheckAction, NoteAction, ToolAction, WaitAction, filter_by_kind

_MAX_PREVIEW_CHARS = 300
_HANDOFF_STEPS = 50
_HANDOFF_SOURCE_CHARS = 12_000  # enough to mask any secret that starts within a preview
_WITHHELD_REASON = "It ended without an answer that passed its checks."


async def send_member_report(
    runtime: Runtime, member: RunningTask, request: FinishTaskRequest, answer: FinishTaskResult
) -> MemberReport:
    """Record a member's result as a message to its coordinator."""
    outcome = request.outcome
    coordinator = await runtime.get_task(member.record.parent or "")
    reason = outcome.reason and member.build_redacted_preview(outcome.reason, _MAX_PREVIEW_CHARS)
    report = MemberReport(member=member.record.agent, status=outcome.status, key="", reason=reason, usage=request.usage)
    report.limit = outcome.exhausted_limit
    report.agent = answer.agent
    report.draft = outcome.answer if request.withheld else None
    if isinstance(answer.output, dict):
        confidence = answer.output.get("confidence")
        report.confidence = min(1, max(0, confidence)) if isinstance(confidence, int | float) else 1
    report.digest = _compute_answer_digest(answer)
    await _record_result_message(runtime, member, coordinator, report, member.record.key, answer)
    report.text = member.build_preview(answer.text, action_key=report.key)
    return report


def _compute_answer_digest(answer: FinishTaskResult) -> str:
    """Return the digest by which votes are grouped. It ignores confidence, case, spacing and final punctuation."""
    value = answer.output
    if isinstance(value, dict):
        fields = {name: field_value for name, field_value in value.items() if name != "confidence"}
        value = fields.get("answer", fields)
    if value is None:
        value = answer.text
    if isinstance(value, str):
        value = " ".join(value.casefold().split()).strip(".!。")
    return compute_digest(value)[:12]


async def build_handoff(
    runtime: Runtime, task: RunningTask, outcome: TaskOutcome, draft: str, history: str
) -> dict[str, Any]:
    """Return what a person needs to take over: the conversation, the tool calls, and the verdicts on them."""
    actions = await runtime.ledger.list_handoff_actions(task.record, limit=_HANDOFF_STEPS)
    tool_calls = filter_by_kind(ToolAction, actions)
    assessments = [
        action for action in actions if isinstance(action, NoteAction | CheckAction) or action.purpose == "judge"
    ]
    await runtime.placeholder_store.load_restored(task.masker)

    def mask_preview(text: str) -> str:
        return build_redacted_preview(
            task.masker.mask_restored_secrets(text[:_HANDOFF_SOURCE_CHARS]), _MAX_PREVIEW_CHARS, task.masking
        )

    return {
        "reason": outcome.reason,
        "goal": task.masking.mask_text(task.record.goal),
        "user": task.record.user,
        "history": history or task.record.background.get("conversation", ""),
        "actions": [
            {
                "call": mask_preview(format_call(action.name, action.input)),
                "status": action.status,
                "result": mask_preview(action.text),
            }
            for action in tool_calls
        ],
        "analysis": [
            {action.purpose or action.name: _truncate_value(action.typed_output or action.output)}
            for action in assessments
            if action.output
        ],
        "draft": draft,
    }


def _truncate_value(value: Any) -> Any:
    return value if len(str(value)) <= 2000 else make_preview(str(value), 2000)


async def _record_result_message(
    runtime: Runtime,
    sender: RunningTask,
    coordinator: RunningTask,
    report: MemberReport,
    key: str,
    answer: FinishTaskResult,
) -> None:
    # After a reset the same member can end differently. The key includes the status, so the new one gets its own
    # message.
    report.key = compute_digest(key, "result", report.status, answer.text)
    # A check's fault can quote the answer that it rejected, so the coordinator's model is not shown it.
    reason = _WITHHELD_REASON if report.draft else await expand_references(runtime, sender, report.reason)
    text = answer.text if report.status == "completed" else f"{answer.text}\n[{reason}]".lstrip()
    step = Step(task=sender.record.key, key=report.key, path="end")
    result = sender.create_action(NoteAction, step, name="result", output=text)
    result.add_metadata(NoteMetadata(typed_output=answer.output))
    if text != answer.text:
        result.add_metadata(NoteMetadata(answer_text=answer.text))
    if answer.files:
        result.add_metadata(NoteMetadata(enclosed_references=[file.reference for file in answer.files]))
    message = result.to_message(report.member, coordinator.record.agent, coordinator.record.key)
    report.recorded_at = (await runtime.ledger.record_action(message)).started_at.timestamp()


async def collect_member_report(runtime: Runtime, request: CollectReportRequest) -> MemberReport:
    """Build the report of a member that never started, failed or was cancelled, with its usage from the ledger."""
    coordinator = await runtime.get_task(request.task)
    record = await runtime.tasks.get_task(request.key)
    reason = coordinator.build_redacted_preview(request.reason, _MAX_PREVIEW_CHARS)
    report = MemberReport(member=request.member, status=request.status, key="", reason=reason, limit=request.limit)
    if record:
        subtree = await runtime.tasks.list_subtree_tasks(record.key)
        await charge_lost_requests(runtime, await runtime.model_requests.list_for_tasks([task.key for task in subtree]))
        report.usage = await runtime.tasks.get_subtree_usage(record)
        report.withdrawn_ids = [
            wait.pending.id for wait in filter_by_kind(WaitAction, await runtime.ledger.cancel_pending(record))
        ]
        for task in [task for task in subtree if task.status == "running"]:
            await runtime.tasks.update_task(
                task.key, status=request.status, reason=report.reason, ended_at=get_utc_now()
            )
            await runtime.telemetry.on_task_ended(task.key)
    await _record_result_message(
        runtime,
        RunningTask(record, coordinator.definition) if record else coordinator,
        coordinator,
        report,
        request.key,
        FinishTaskResult(),
    )
    return report

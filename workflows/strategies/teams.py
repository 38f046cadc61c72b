"""Steps that the team strategies share: extracting entities, and building the team's outcome from members' reports."""

from collections.abc import Container

from perdure.core.errors import PerdureError
from perdure.core.payloads.steps import CallMode
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.workflows import versioning
from perdure.workflows.engine.answers import check_answer, get_member_answer
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react

_MAX_EXTRACTION_ATTEMPTS = 2


async def extract_entities(ctx: Engine) -> None:
    """Extract the team's `entities` once, before its first member starts. Without a valid reply there are none."""
    if not ctx.options.get("entities") or ctx.task.entities is not None:
        return
    transcript = TranscriptState(
        path="entities.", mode=CallMode(tools="none", is_final=False, purpose="extract", extracts_entities=True)
    )
    transcript.add_prompt("entities")
    for _ in range(_MAX_EXTRACTION_ATTEMPTS):
        if not (await ctx.call_model(transcript)).fault:
            ctx.task.entities = transcript.window.head
            return
    ctx.task.entities = ""


async def adopt_member_result(ctx: Engine, transcript: TranscriptState, report: MemberReport) -> TaskOutcome:
    """Make one member's result the team's."""
    reason = f"{report.member}: {report.reason}"
    if report.status == "exhausted" or report.status == "escalated":
        answer = get_member_answer(ctx, report) or ctx.task.latest_text_key
        limit = None if report.usage.steps else report.limit
        return TaskOutcome(status=report.status, reason=reason, answer=answer, limit=limit, agent=report.agent)
    if report.status != "completed":
        raise PerdureError(f"The member {reason}")
    inherits_output_type = any(rules.has_output_type for rules in ctx.task.settings.inherited_rules)
    if inherits_output_type or not ctx.task.settings.members[report.member].has_team_output_type:
        return await integrate_results(ctx, transcript, [report])
    if fault := await check_answer(ctx, transcript.branch(), report.key):
        return TaskOutcome(status="exhausted", reason=f"A check failed: {fault}", answer=report.key)
    return TaskOutcome(answer=report.key, agent=report.agent)


async def select_partial_result(ctx: Engine, transcript: TranscriptState, reports: list[MemberReport]) -> TaskOutcome:
    """End a team in which no member completed. Prefer a member that escalated, then one that wrote some text."""
    best = max(
        reports, key=lambda report: (report.status == "escalated", bool(report.text), report.status == "exhausted")
    )
    return add_team_caveats(
        await adopt_member_result(ctx, transcript, best), [report for report in reports if report is not best], []
    )


async def integrate_results(
    ctx: Engine,
    transcript: TranscriptState,
    reports: list[MemberReport],
    conflicts: list[str] | None = None,
    *,
    unaccepted_keys: Container[str] = (),
) -> TaskOutcome:
    """Have the team's own model write one answer from several results. This is short, so it takes no checkpoint.

    `unaccepted_keys` has the keys of the results that a supervisor did not accept. The prompt marks them.
    """
    branch = transcript.branch(tools="none", final=True)
    names = [_label_report(report, report.key in unaccepted_keys) for report in reports]
    branch.add_prompt(
        "integrate", {"results": [report.key for report in reports]}, names=names, conflicts=conflicts or []
    )
    confidences = [[report.member, report.confidence] for report in reports if report.confidence < 1]
    if confidences and len(reports) > 1 and versioning.shows_member_confidences():
        branch.prompt_messages[-1].values["confidences"] = confidences
    outcome = await react.run(ctx, react.ReactState(transcript=branch), checkpoints=False)
    return add_team_caveats(outcome, reports, conflicts or [])


def _label_report(report: MemberReport, is_unaccepted: bool) -> str:
    if report.status != "completed":
        return f"{report.member} ({report.status})"
    return f"{report.member} (not accepted, so do not rely on it)" if is_unaccepted else report.member


def add_team_caveats(outcome: TaskOutcome, reports: list[MemberReport], conflicts: list[str]) -> TaskOutcome:
    """Add to an outcome which members did not finish, and where members disagree."""
    unfinished = [
        f"{report.member} is {report.status}: {report.reason}" for report in reports if report.status != "completed"
    ]
    reasons = [outcome.reason, *unfinished[:10], "The members disagree." if conflicts else None]
    outcome.reason = " ".join(filter(None, reasons)) or None
    outcome.conflicts = conflicts
    if outcome.status == "completed" and any(report.status == "escalated" for report in reports):
        outcome.status = "escalated"
    return outcome

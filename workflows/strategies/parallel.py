"""Parallel: all members run concurrently, and their answers are merged. Conflicts are reported in the result."""

from collections import defaultdict
from contextlib import nullcontext, suppress

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.steps import PromptMessage
from perdure.core.payloads.structured_outputs import Conflicts
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.core.utils.text import make_preview
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.dependencies import run_by_dependencies
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.teams import (
    add_team_caveats,
    adopt_member_result,
    integrate_results,
    select_partial_result,
)


class ParallelState(PayloadModel):
    """The reports of the members that have ended, by name."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    reports: dict[str, MemberReport] = Field(default_factory=dict)


async def run(ctx: Engine, state: ParallelState) -> TaskOutcome:
    """Run all members, and merge their answers by the `merge` option."""
    merge = ctx.options["merge"]
    transcript = state.transcript
    with ctx.reserve_for_answer(2) if merge == "model" else nullcontext():
        reports = await fan_out(ctx, state, ctx.options["order"])
    # The members that completed, grouped by their answer.
    groups: dict[str, list[MemberReport]] = defaultdict(list)
    for report in reports:
        if report.status == "completed":
            groups[report.digest].append(report)
    if not groups:
        return await select_partial_result(ctx, transcript, reports)
    most_confident = max(
        (report for group in groups.values() for report in group), key=lambda report: report.confidence
    )
    if most_confident.confidence < ctx.options.get("min_confidence", 0):
        reason = (
            "No member is sure enough. "
            f"The highest confidence is {most_confident.confidence:g}, from {most_confident.member}."
        )
        return add_team_caveats(TaskOutcome(status="escalated", reason=reason, answer=most_confident.key), reports, [])
    if merge == "model":
        contradictions = await _find_conflicts(ctx, transcript, reports) if len(groups) > 1 else []
        return await integrate_results(ctx, transcript, reports, contradictions)

    def compute_support(report: MemberReport) -> float:
        return 1 if merge == "vote" else float(ctx.options["weights"].get(report.member, 1)) * report.confidence

    ranked = sorted(groups.values(), key=lambda group: -sum(map(compute_support, group)))
    conflicts = []
    for group in ranked[:20]:
        member_names = make_preview(", ".join(report.member for report in group))
        conflicts.append(f"{member_names} (support {sum(map(compute_support, group)):g}): {group[0].text}")
    return add_team_caveats(
        await adopt_member_result(ctx, transcript, max(ranked[0], key=compute_support)),
        reports,
        conflicts if len(ranked) > 1 else [],
    )


async def fan_out(ctx: Engine, state: ParallelState, members: list[str], about: str = "the goal") -> list[MemberReport]:
    """Delegate the goal to each of `members` concurrently, and return their reports in the same order."""

    async def run_member(name: str) -> None:
        state.reports[name] = await ctx.team.delegate(
            state.transcript.branch(name), name, PromptMessage(prompt="goal"), about=about
        )

    await run_by_dependencies(ctx, dict.fromkeys(members, ()), state.reports, run_member, ctx.options["concurrency"])
    return [state.reports[name] for name in members]


async def _find_conflicts(ctx: Engine, transcript: TranscriptState, reports: list[MemberReport]) -> list[str]:
    finished = [report for report in reports if report.status == "completed"]
    branch = transcript.branch()
    branch.add_prompt(
        "conflicts", {"results": [report.key for report in finished]}, names=[report.member for report in finished]
    )
    with suppress(BudgetExhaustedError), ctx.reserve_for_answer():
        if comparison := await ctx.request_structured_output(branch, "compare", Conflicts):
            return [make_preview(conflict, 400) for conflict in comparison.conflicts if conflict.strip()]
    return ["The members' answers differ, and could not be compared."]

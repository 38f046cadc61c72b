"""Split the goal, assign the parts, accept each result or send it back, and integrate."""

from typing import Any

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.plans import find_dependency_error
from perdure.core.payloads.steps import PromptMessage
from perdure.core.payloads.structured_outputs import Assignment, SupervisorDecision
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.core.utils.text import make_preview
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.dependencies import run_by_dependencies
from perdure.workflows.engine.engine import MAX_REPLY_RETRIES, Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react, teams
from perdure.workflows.strategies.teams import integrate_results

_MAX_STORED_RESULTS = 100  # results that later assignments can build on


class AssignmentResult(PayloadModel):
    """An assignment's original task, and the report of its latest attempt."""

    task: str
    after: list[str]
    tries: int
    content_digest: str = Field(alias="gist")
    report: MemberReport


class SupervisorState(PayloadModel):
    """The current round's assignments, and the results of earlier rounds."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    supervisor_transcript: TranscriptState = Field(
        default_factory=lambda: TranscriptState(path="lead.").add_prompt("supervise"), alias="directing"
    )
    round: list[Assignment] = Field(default_factory=list)  # the assignments under way
    ended: list[str] = Field(default_factory=list)  # the ids of those that have ended
    results: dict[str, AssignmentResult] = Field(
        default_factory=dict, alias="parts"
    )  # everything that has a result, by id
    order: list[str] = Field(default_factory=list)  # the keys of `results`, whose order continue-as-new would lose
    unaccepted: list[str] = Field(default_factory=list)  # sent back more often than `returns` allows
    unreviewed: list[str] = Field(default_factory=list)  # the ids of the newest round that has ended
    has_invalid_decision: bool = Field(
        default=False, alias="confused"
    )  # the supervisor's last directions could not be used
    react_state: react.ReactState | None = Field(default=None, alias="own")


async def run(ctx: Engine, state: SupervisorState) -> TaskOutcome:
    """Run rounds of assignments until the supervisor makes none, then write the answer."""
    limit_outcome = None
    try:
        with ctx.reserve_for_answer():
            while not state.react_state and (state.round or await _request_assignments(ctx, state)):
                await teams.extract_entities(ctx)
                await _run_assignments(ctx, state)
                ctx.checkpoint()
    except BudgetExhaustedError as limit:
        limit_outcome = TaskOutcome.from_limit(limit.name, None)
    if not state.results:  # nothing was assigned, so the supervisor answers for itself
        state.react_state = state.react_state or react.ReactState(
            transcript=state.transcript.branch(final=True).add_prompt("goal")
        )
        outcome = await react.run(ctx, state.react_state)
    else:
        reports = [state.results[name].report for name in state.order]
        unaccepted_keys = _get_unaccepted_keys(state) if versioning.reports_unaccepted_results() else set()
        outcome = await integrate_results(ctx, state.transcript, reports, unaccepted_keys=unaccepted_keys)
        if unaccepted_keys and outcome.status == "completed" and not limit_outcome:
            outcome.status = "exhausted"
    if limit_outcome and outcome.status == "completed":
        outcome.status = limit_outcome.status
        outcome.reason = limit_outcome.reason
    unaccepted = (
        f"The supervisor never accepted {make_preview(', '.join(state.unaccepted))}." if state.unaccepted else None
    )
    invalid_decision_reason = (
        "The supervisor gave no valid assignments, and went on without." if state.has_invalid_decision else None
    )
    outcome.reason = " ".join(filter(None, [outcome.reason, unaccepted, invalid_decision_reason])) or None
    return outcome


def _get_unaccepted_keys(state: SupervisorState) -> set[str]:
    """Return the keys of the results that were sent back too often, or whose review returned no valid directions."""
    assignment_ids = [*state.unaccepted, *(state.unreviewed if state.has_invalid_decision else ())]
    return {state.results[id].report.key for id in assignment_ids if id in state.results}


async def _request_assignments(ctx: Engine, state: SupervisorState) -> bool:
    """Ask for the next assignments. An assignment that reuses an id sends that id's result back."""
    done = state.order
    decision = await ctx.request_structured_output(
        state.supervisor_transcript, "direct", SupervisorDecision, tries=MAX_REPLY_RETRIES, done=done
    )
    requested = decision.assignments if decision else []
    state.has_invalid_decision = not decision
    repeating_accepts = not versioning.reads_repeating_accepts() or (decision and decision.repeating_accepts)
    if repeating_accepts and all(
        _is_repeated_assignment(assignment, state.results.get(assignment.id)) for assignment in requested
    ):
        requested = []
    over_limit_ids = [
        assignment.id
        for assignment in requested
        if (result := state.results.get(assignment.id)) and result.tries > ctx.options["returns"]
    ]
    state.unaccepted = list(dict.fromkeys([*state.unaccepted, *over_limit_ids]))[-_MAX_STORED_RESULTS:]
    state.round = [assignment for assignment in requested if assignment.id not in over_limit_ids]
    for assignment in state.round:  # work that is sent back keeps its dependencies, unless they would make a cycle
        if not assignment.after and (result := state.results.get(assignment.id)):
            dependencies = [dependency for dependency in result.after if dependency in state.results]
            if not find_dependency_error(
                {other.id: other.after for other in state.round} | {assignment.id: dependencies}, done
            ):
                assignment.after = dependencies
    state.round.sort(key=lambda assignment: -assignment.priority)
    state.ended = []
    plan = [
        {"id": assignment.id, "task": make_preview(f"{assignment.member}: {assignment.task}"), "status": "pending"}
        for assignment in state.round
    ]
    ctx.task.plan = plan or ctx.task.plan
    return bool(state.round)


def _is_repeated_assignment(assignment: Assignment, result: AssignmentResult | None) -> bool:
    """Whether this is a completed assignment given again, with nothing to correct."""
    return bool(result and result.content_digest == assignment.content_digest and result.report.status == "completed")


async def _run_assignments(ctx: Engine, state: SupervisorState) -> None:
    assignments = {assignment.id: assignment for assignment in state.round}
    plan_entries = {step["id"]: step for step in ctx.task.plan}

    async def run_assignment(name: str) -> None:
        plan_entries[name]["status"] = "running"
        transcript = TranscriptState(path=f"{state.supervisor_transcript.count}.{list(assignments).index(name) + 1}.")
        assignment = assignments[name]
        transcript.is_retry = name in state.results
        report = await _delegate_assignment(ctx, transcript, assignment, state.results)
        previous = state.results.get(name)
        task, tries = (previous.task, previous.tries + 1) if previous else (make_preview(assignment.task, 1000), 1)
        state.results[name] = AssignmentResult(
            task=task, after=assignment.after[:20], tries=tries, content_digest=assignment.content_digest, report=report
        )
        state.ended.append(name)
        state.order = [*(other_id for other_id in state.order if other_id != name), name]
        plan_entries[name]["status"] = report.status

    after = {
        name: [dependency for dependency in assignment.after if dependency in assignments]
        for name, assignment in assignments.items()
    }
    await run_by_dependencies(ctx, after, state.ended, run_assignment, ctx.options["concurrency"])
    if versioning.orders_reports_by_end_time():
        state.order.sort(key=lambda name: state.results[name].report.recorded_at)
    await ctx.record_note(state.transcript, "plan", ctx.task.plan)
    reports = [state.results[name].report for name in assignments]
    ended = [
        {"id": name, "member": report.member, "status": report.status}
        for name, report in zip(assignments, reports, strict=True)
    ]
    state.supervisor_transcript.add_prompt("review", {"results": [report.key for report in reports]}, ended=ended)
    state.unreviewed = list(assignments)
    state.round = []
    while len(state.order) > _MAX_STORED_RESULTS:
        del state.results[state.order.pop(0)]


async def _delegate_assignment(
    ctx: Engine, transcript: TranscriptState, assignment: Assignment, results: dict[str, AssignmentResult]
) -> MemberReport:
    """A member is given its part and the results that it builds on, and nothing else."""
    dependencies = [dependency for dependency in assignment.after if dependency in results]
    previous_results = [results[assignment.id]] if assignment.id in results else []
    values: dict[str, Any] = {"task": assignment.task, "standard": assignment.standard, "names": dependencies}
    prompt_message = PromptMessage(
        prompt="assignment",
        values=values | {"asked": [result.task for result in previous_results]},
        outputs={
            "inputs": [results[dependency].report.key for dependency in dependencies],
            "earlier": [result.report.key for result in previous_results],
        },
    )
    seconds = max(assignment.seconds, ctx.options["min_seconds"]) if assignment.seconds else None
    delegation_options: dict[str, Any] = {"about": assignment.task, "seconds": seconds, "priority": assignment.priority}
    report = await ctx.team.delegate(transcript, assignment.member, prompt_message, **delegation_options)
    if report.status == "unavailable" and (fallback := ctx.options["fallback"]):
        return await ctx.team.delegate(transcript, fallback, prompt_message, **delegation_options)
    return report

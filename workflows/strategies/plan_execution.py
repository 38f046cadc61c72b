"""Plan execution, shared by `chain` and `plan`, which differ only in their planner."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import Field

from perdure.core.payloads.approvals import ApprovalRule
from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.contract import Pending
from perdure.core.payloads.names import DECIDED_BY_DEADLINE, PART_HIDDEN_NOTICE
from perdure.core.payloads.plans import PlanStep, create_fallback_plan
from perdure.core.payloads.steps import PlannedCall, PromptMessage
from perdure.core.payloads.structured_outputs import ReplanDecision
from perdure.core.payloads.task import TaskOutcome, describe_exhausted_limit
from perdure.core.utils.text import compute_digest, format_call, make_preview
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.dependencies import run_by_dependencies
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react
from perdure.workflows.strategies.plan_step import StepProgress, execute_step


class CompletedStep(PayloadModel):
    """A step that succeeded. `result` is the key of the action that holds its output."""

    index: int = Field(alias="place")  # its position in the plan, since a payload does not keep the order of a dict
    task: str
    result: str


class PlanState(PayloadModel):
    """The current plan, the progress of its steps, and the reasons to replan."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    plan_count: int = Field(default=0, alias="plans")
    # `steps` has the newest plan's unfinished steps. By step id, `progress` has the state of the started ones, and
    # `failed` the fault of each failed one.
    steps: list[PlanStep] = Field(default_factory=list)
    progress: dict[str, StepProgress] = Field(default_factory=dict, alias="work")
    failed: dict[str, str] = Field(default_factory=dict)
    done: dict[str, CompletedStep] = Field(default_factory=dict)
    skipped_paths: list[str] = Field(default_factory=list)  # of the newest plan's steps that were not started
    approval_rules: list[ApprovalRule] = Field(default_factory=list)  # under which the newest plan was approved
    # The digests of the steps that were planned in response to a failure, and so may redo an earlier plan's work.
    redo_steps: list[str] = Field(default_factory=list)
    # `advice` comes from reflection, and `planned_advice` is what the planner last saw of it. `rejection_reason` is the
    # text with which a person rejected the plan.
    advice: list[str] = Field(default_factory=list)
    planned_advice: list[str] = Field(default_factory=list, alias="planned_with")
    rejection_reason: str | None = Field(default=None, alias="objection")
    # For a plan that adapts: why the results require a new plan, and the finished steps that have been reviewed.
    change_reason: str | None = Field(default=None, alias="surprise")
    reviewed: list[str] = Field(default_factory=list)
    # `reasons` say why the result is not what was planned.
    reasons: list[str] = Field(default_factory=list)
    unfinished: bool = False
    answer_state: react.ReactState | None = Field(default=None, alias="answering")

    @property
    def finished(self) -> list[str]:
        """The ids of the steps that succeeded, in the plan's order rather than the order in which they ended."""
        return sorted(self.done, key=lambda name: self.done[name].index)


Planner = Callable[[Engine, PlanState, TranscriptState], Awaitable[list[PlanStep] | None]]


class _PlanningFailedError(Exception):
    """No further plan will be made. The argument is the reason."""


async def execute_plan(ctx: Engine, state: PlanState, planner: Planner) -> TaskOutcome:
    """Plan with `planner`, run the steps and replan as needed, then have the model write the final answer."""
    if not state.answer_state:
        try:
            with ctx.reserve_for_answer():
                while not state.plan_count or state.steps:
                    await _review_stage(ctx, state)
                    plan_is_invalid = state.failed or state.rejection_reason or state.change_reason
                    needs_plan = not state.plan_count or plan_is_invalid or _has_new_advice(ctx, state)
                    if needs_plan and not state.progress:  # steps that a checkpoint stopped halfway finish first
                        await _create_plan(ctx, state, planner)
                    if not state.rejection_reason:
                        await _run_steps(ctx, state)
        except BudgetExhaustedError as limit:
            state.reasons = [*state.reasons, describe_exhausted_limit(limit.name)]
            state.unfinished = True
        except _PlanningFailedError as error:
            state.reasons = [*state.reasons, error.args[0]]
            state.unfinished = True
        await _prepare_final_answer(ctx, state)
    assert state.answer_state
    try:
        outcome = await react.run(ctx, state.answer_state)
    except BudgetExhaustedError as limit:
        outcome = TaskOutcome.from_limit(limit.name, ctx.task.latest_text_key)
    outcome.status = "exhausted" if state.unfinished else outcome.status
    outcome.reason = " ".join(dict.fromkeys(filter(None, [*state.reasons, outcome.reason]))) or None
    return outcome


def build_planner_prompt(state: PlanState, prompt: str, **values: object) -> PromptMessage:
    """Build a planner's prompt, with the finished steps, the remaining ones, and their faults."""
    remaining_steps = [
        {"id": step.id, "task": _format_step_title(step), "fault": state.failed.get(step.id)} for step in state.steps
    ]
    progress_values = {"done": [(name, state.done[name].task) for name in state.finished], "left": remaining_steps}
    feedback_values = {"advice": state.advice, "objection": state.rejection_reason}
    feedback_values |= {"surprise": state.change_reason} if state.change_reason else {}
    results = [state.done[name].result for name in state.finished]
    return PromptMessage(
        prompt=prompt,
        values=progress_values | feedback_values | values,
        outputs={"results": results},
        includes_effects=bool(state.plan_count),
    )


async def _review_stage(ctx: Engine, state: PlanState) -> None:
    """Once a stage has ended well, ask whether its results change what remains. No verdict counts as a change."""
    if not _is_adaptive(ctx, state) or state.progress or state.failed or state.reviewed == state.finished:
        return
    transcript = state.transcript.branch()
    transcript.prompt_messages.append(build_planner_prompt(state, "surprise"))
    verdict = await ctx.request_structured_output(transcript, "review the plan", ReplanDecision)
    state.reviewed = state.finished
    if verdict and verdict.change:
        state.change_reason = verdict.reason or "They are not what the plan expected."
    elif verdict is None and versioning.rejects_missing_verdicts():
        state.change_reason = "The review of the results returned no valid verdict."


def _is_adaptive(ctx: Engine, state: PlanState) -> bool:
    if not ctx.options.get("adapt"):
        return False
    return state.plan_count <= ctx.options["replans"] or versioning.reviews_plans_without_replans()


async def _create_plan(ctx: Engine, state: PlanState, planner: Planner) -> None:
    replan_reason = next(
        (f"Step {name} failed: {fault.rstrip('.')}." for name, fault in sorted(state.failed.items())), None
    )
    replan_reason = replan_reason or (
        state.rejection_reason and f"The plan was rejected: {state.rejection_reason.rstrip('.')}."
    )
    if state.plan_count > ctx.options["replans"]:
        replan_reason = replan_reason or (
            state.change_reason and f"The plan had to change: {state.change_reason.rstrip('.')}."
        )
        raise _PlanningFailedError(f"{replan_reason} No more plans are allowed.")
    transcript = state.transcript.branch()
    steps = await planner(ctx, state, transcript)
    state.skipped_paths = []
    state.plan_count = state.plan_count + 1
    state.planned_advice = list(state.advice)
    change_reason = state.change_reason
    state.change_reason = None
    state.reviewed = state.finished
    if change_reason and not steps:  # what remains has been judged wrong, so it must not run
        replan_reason = replan_reason or f"The plan had to change: {change_reason.rstrip('.')}."
    if state.plan_count == 1 and not steps:
        state.reasons.append(f"The model gave no valid plan ({transcript.fault}), so the standard one was used.")
        steps = create_fallback_plan()
    elif not steps or _compute_plan_fingerprint(steps) == _compute_plan_fingerprint(state.steps):
        if replan_reason:
            reason = "the same plan again" if steps else f"no valid new plan ({transcript.fault})"
            raise _PlanningFailedError(f"{replan_reason} The model gave {reason}.")
        return
    if state.failed:
        unstarted_steps = {_digest_step(step) for step in state.steps if step.id not in state.failed}
        state.redo_steps = sorted({*state.redo_steps, *({*map(_digest_step, steps)} - unstarted_steps)})
    state.steps = steps
    state.progress = {}
    state.failed = {}
    state.rejection_reason = None
    ctx.task.plan = [entry for entry in ctx.task.plan if entry["status"] == "completed"]
    ctx.task.plan += [
        {
            "id": item.id,
            "task": _format_step_title(item),
            "status": "pending",
            "after": item.after,
            "priority": item.priority,
        }
        for item in steps
    ]
    about = await ctx.record_note(state.transcript, "plan", ctx.task.plan)
    await _request_approval(ctx, state, about)


async def _request_approval(ctx: Engine, state: PlanState, about: str) -> None:
    """Have the plan approved under the rule that is deployed when the last vote comes. A rejection sends it back."""
    steps = [step.to_payload() for step in state.steps]
    text = "\n".join(["Approve this plan?", *(f"{step.id}. {_format_step_title(step)}" for step in state.steps)])
    if any(_format_step_title(step) != _format_step_title(step, 10**6) for step in state.steps):
        text = f"{PART_HIDDEN_NOTICE} {text}"
    state.approval_rules = []
    while (fields := await _get_approval_fields(ctx, state, steps)) is not None:
        rule = ApprovalRule(role=fields.get("role"), count=fields.get("count"))
        if any(approved_rule.implies_rule(rule) for approved_rule in state.approval_rules):
            return
        request_id = compute_digest(about, len(state.approval_rules)) if state.approval_rules else about
        pending = Pending(request_id[:12], "approval", text, arguments={"steps": steps}, **fields)
        response = await ctx.human_input.ask(state.transcript.allocate_path(), pending, about=about)
        if response.decision != "approve":
            if not response.text or response.by == DECIDED_BY_DEADLINE:
                raise _PlanningFailedError(f"The plan was rejected by {response.by or 'a person'}.")
            state.rejection_reason = make_preview(response.text, 2000)
            return
        state.approval_rules.append(rule)
        if not versioning.rechecks_plan_approval():
            return


async def _get_approval_fields(ctx: Engine, state: PlanState, steps: list[Any]) -> dict[str, Any] | None:
    """The rule that the plan needs, as fields of a `Pending`, or None if it needs no approval."""
    approval = ctx.options["approval"]
    if approval and ctx.options["approval_rule"]:
        # The recheck has a transcript of its own, so that it does not shift the paths of later steps.
        recheck_transcript = TranscriptState(path=f"{state.plan_count}-approval-{len(state.approval_rules)}.")
        transcript = recheck_transcript if state.approval_rules else state.transcript
        _, approval = await ctx.evaluate(transcript, "needs_approval", planner=ctx.options["name"], steps=steps)
    if isinstance(approval, dict):
        return approval
    return {} if approval else None


def _create_progress(ctx: Engine, state: PlanState, step: PlanStep, transcript: TranscriptState) -> StepProgress:
    progress = StepProgress(transcript=transcript)
    if _digest_step(step) in state.redo_steps:
        transcript.redone_paths = [f"{number}-" for number in range(1, state.plan_count)]
    if ctx.options["approval"] and step.tool:
        planner = ctx.options["name"]
        progress.planned_call = PlannedCall(
            planner=planner, step=step.to_payload(), tool=step.tool, rules=state.approval_rules
        )
    return progress


async def _run_steps(ctx: Engine, state: PlanState) -> None:
    """Run steps until none is left, or the rest must be planned again. Steps that have begun may finish."""
    steps = {step.id: step for step in sorted(state.steps, key=lambda step: -step.priority)}
    plan_entries = {entry["id"]: entry for entry in ctx.task.plan}
    limits_reached: list[str] = []

    async def run_step(name: str) -> None:
        if name in state.failed:
            return
        transcript = TranscriptState(path=f"{state.plan_count}-{name}.", is_retry=state.plan_count > 1)
        if name not in state.progress:
            if _is_adaptive(ctx, state) and not set(steps[name].after) <= set(state.reviewed):
                return  # it belongs to a later stage
            if not await _may_start_step(ctx, state, transcript):
                return
        if ctx.is_near_deadline:
            limits_reached.append("seconds")
            return
        step = steps[name]
        progress = state.progress.setdefault(name, _create_progress(ctx, state, step, transcript))
        inputs = {dependency: state.done[dependency].result for dependency in step.after}
        plan_entries[name]["status"] = "running"
        try:
            succeeded = await execute_step(ctx, step, progress, inputs, state.advice)
        except BudgetExhaustedError as limit:
            limits_reached.append(limit.name)
            return
        finally:
            plan_entries[name]["status"] = "pending"
        if succeeded and progress.result:
            index = state.plan_count * 10_000 + list(plan_entries).index(name)
            state.done[name] = CompletedStep(index=index, task=_format_step_title(step), result=progress.result)
            state.steps.remove(step)
        else:
            state.failed[name] = progress.fault or "It gave no result."
        del state.progress[name]
        plan_entries[name]["status"] = "failed" if name in state.failed else "completed"
        await ctx.record_note(
            progress.transcript, "step", {"id": name, "status": plan_entries[name]["status"], "fault": progress.fault}
        )

    done_before = len(state.done)
    await run_by_dependencies(
        ctx, {name: step.after for name, step in steps.items()}, state.done, run_step, ctx.options["concurrency"]
    )
    # Give up only if no step finished. One that finished may have handed back the budget that another lacked.
    if limits_reached and len(state.done) == done_before:
        raise BudgetExhaustedError(limits_reached[0])


async def _may_start_step(ctx: Engine, state: PlanState, transcript: TranscriptState) -> bool:
    """A step starts unless the rest of the plan must be made again, which a parallel step can cause at any time."""
    is_plan_valid = not state.failed and not _has_new_advice(ctx, state)
    # A recorded skip counts once. The failure that caused it may not recur in a rerun, and the step must then start.
    if transcript.path in state.skipped_paths:
        return is_plan_valid
    may_start = await ctx.record_branch_decision(transcript, "start the step", is_plan_valid)
    if not may_start:
        state.skipped_paths.append(transcript.path)
    return may_start


async def _prepare_final_answer(ctx: Engine, state: PlanState) -> None:
    for entry in ctx.task.plan:
        entry["status"] = "skipped" if entry["status"] == "pending" else entry["status"]
    if ctx.task.plan:
        await ctx.record_note(state.transcript, "plan", ctx.task.plan)
    results = {state.done[name].result: state.done[name].task for name in state.finished}
    results |= {item.result: f"{name} (unfinished)" for name, item in sorted(state.progress.items()) if item.result}
    transcript = state.transcript.branch(tools="none", final=True)
    unfinished_titles = [_format_step_title(step) for step in state.steps]
    reason = state.reasons[-1] if state.unfinished else None
    transcript.add_prompt(
        "conclude", {"results": list(results)}, names=list(results.values()), undone=unfinished_titles, why=reason
    )
    state.answer_state = react.ReactState(transcript=transcript)
    state.steps = []
    state.progress = {}


def _has_new_advice(ctx: Engine, state: PlanState) -> bool:
    """Return whether reflection has added advice since the last plan, and unstarted steps can be replanned."""
    waiting = any(step.id not in state.progress for step in state.steps)
    return waiting and state.advice != state.planned_advice and state.plan_count <= ctx.options["replans"]


def _format_step_title(step: PlanStep, limit: int = 150) -> str:
    executor = step.member or (step.tool and format_call(step.tool, step.arguments or {}))
    return (
        f"{make_preview(step.task, limit)} [{make_preview(executor, limit)}]"
        if executor
        else make_preview(step.task, limit + 50)
    )


def _digest_step(step: PlanStep) -> str:
    return compute_digest(step.task, step.tool, step.arguments, step.member)


def _compute_plan_fingerprint(steps: list[PlanStep]) -> list[str]:
    """Plans are compared by what each step does and which others it waits for. Ids and priorities do not count."""
    digests = {step.id: _digest_step(step) for step in steps}
    if not versioning.compares_plan_dependencies():
        return sorted(digests.values())
    return sorted(
        compute_digest(digests[step.id], sorted(digests[name] for name in step.after if name in digests))
        for step in steps
    )

"""The `AgentTask` workflow: record the start, run the strategy, undo if configured, and record the outcome."""

import asyncio
from dataclasses import dataclass
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from perdure.core.errors import AgentDisabledError, PerdureError, TaskUndoneError
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import (
    Response,
    TaskInput,
    TaskResult,
    check_context_depth,
    check_name,
    parse_payload,
)
from perdure.core.payloads.names import UNIQUE_ID_MEMO
from perdure.core.payloads.operations import BEGIN_TASK, FINISH_TASK, WAIT_UNTIL_ENABLED
from perdure.core.payloads.task import AgentRef, BeginTaskRequest, FinishTaskRequest, TaskOutcome, TaskSettings
from perdure.core.utils.text import compute_digest, describe_error, format_ui_label
from perdure.workflows import versioning
from perdure.workflows.engine.answers import is_withheld, release_answer
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.handlers import Handlers
from perdure.workflows.engine.scheduling import (
    SuspendError,
    get_root_cause,
    run_ignoring_cancellation,
    run_shielded,
    schedule,
    stop,
)
from perdure.workflows.engine.state import TaskState
from perdure.workflows.engine.undo import undo
from perdure.workflows.jobs import post_task
from perdure.workflows.strategies import transfers
from perdure.workflows.strategies.registry import STRATEGIES

_NOT_RETRIED = "Its side effects have been undone, so it is not tried again. Start a new task."


@dataclass(frozen=True)
class MemberResult(TaskResult):
    """A member's result. Its whole answer is in the ledger, and its coordinator's history holds only the start."""

    report: dict[str, Any] | None = None


# The SDK raises these two types for input that does not decode, and for a signal's surplus arguments. Unless they fail
# the workflow, Temporal retries them for ever.
@workflow.defn(name="AgentTask", sandboxed=False, failure_exception_types=[RuntimeError, TypeError])
class AgentTask(Handlers):
    """Runs one agent on one goal."""

    def __init__(self) -> None:
        self.engine = Engine(TaskState(key=compute_digest(workflow.info().first_execution_run_id)))

    @workflow.run
    async def run(self, task: Any = None, _carry: Any = None, *_surplus: Any) -> TaskResult:
        """`task` is a `TaskInput`, its JSON, or just a goal."""
        versioning.record_format_marker()
        try:
            info = workflow.info()
            may_have_state = info.continued_run_id or info.parent or (isinstance(_carry, dict) and "trial" in _carry)
            if _surplus or (_carry is not None and not may_have_state):
                raise PerdureError('Bad task: AgentTask takes one argument, such as {"agent": "…", "goal": "…"}.')
            if _carry is None and versioning.checks_start_limits():
                check_name("id", info.workflow_id)
                check_context_depth(task.get("context") if isinstance(task, dict) else None)
            task_input = _parse_input(task)
            if _carry is not None:
                self.engine.resume(TaskState.model_validate(_carry))
            if not self.engine.task.settings.agent:
                await self._begin_task(task_input)
            goal_preview = (
                self.engine.task.settings.goal_preview
                or self.engine.build_preview(task_input.goal, 1000)
                or "not shown"
            )
            self.engine.heading = f"**Goal:** {format_ui_label(goal_preview, 1000)}"
            # The goal and any inline files are stored by now, so continue-as-new does not copy them into history.
            fields = {} if isinstance(task, str) else task
            return await self._run_task(fields | {"goal": goal_preview, "files": None})
        except Exception as error:
            raise to_application_error(error) from None

    async def _begin_task(self, task_input: TaskInput) -> None:
        info = workflow.info()
        state = self.engine.task
        if info.cron_schedule:
            raise PerdureError("Cron runs share one identity, so each would reuse the first's steps. Use a Schedule.")
        request = BeginTaskRequest(key=state.key, id=info.workflow_id, task_queue=info.task_queue, input=task_input)
        request.sent_at = info.workflow_start_time if versioning.queues_conversation_turns() else None
        request.priority = info.priority.priority_key
        request.has_unique_id = UNIQUE_ID_MEMO in workflow.memo()
        request.trial = state.trial
        state.trial = None
        if link := state.link:
            request.parent = link.parent
            request.assignment = link.assignment
            request.transfers = link.transfers
            request.entities = link.entities
        request.waits_if_disabled = versioning.waits_for_disabled_agent()
        started_at = info.workflow_start_time.timestamp()
        settings = await self._record_start(request)
        while settings.disabled and await self._wait_until_enabled(settings.agent):
            started_at = workflow.time()  # the wait does not count against the budget's seconds
            settings = await self._record_start(request)
        budget = settings.budget.restrict_to(link.budget if link else task_input.budget)
        state.settings = settings.model_copy(update={"budget": budget})
        if seconds := state.settings.budget.seconds:
            state.deadline = started_at + seconds
        self.engine.budget.limits = state.settings.budget

    async def _record_start(self, request: BeginTaskRequest) -> TaskSettings:
        # Not to be interrupted: a task that is cancelled at once must still be recorded as such.
        begin_activity = asyncio.create_task(schedule(BEGIN_TASK, request, "Begin", local=True))
        try:
            await run_shielded(begin_activity)
        except asyncio.CancelledError:
            self.state = "cancelled"
        return begin_activity.result()

    async def _wait_until_enabled(self, agent: str) -> bool:
        """Returns False if the task is cancelled first."""
        if self.state == "cancelled":
            return False
        self.state = "waiting"
        try:
            await schedule(WAIT_UNTIL_ENABLED, AgentRef(agent=agent), f"Wait until the agent {agent} is enabled")
        except asyncio.CancelledError:
            self.state = "cancelled"
            return False
        self.state = "running"
        return True

    async def _run_task(self, task: Any) -> TaskResult:
        engine = self.engine
        state = self.engine.task
        state_type, run_strategy = STRATEGIES[state.settings.strategy]
        strategy_state = state_type.model_validate(state.strategy)
        error: BaseException | None = None

        async def produce_outcome() -> TaskOutcome:
            try:
                outcome = await transfers.route_to_active_agent(engine) or await run_strategy(engine, strategy_state)
            except BudgetExhaustedError as limit:
                outcome = TaskOutcome.from_limit(limit.name, state.latest_text_key)
            return await release_answer(engine, outcome)

        try:
            if self.state == "cancelled":
                raise asyncio.CancelledError
            if state.settings.task_queue not in (None, workflow.info().task_queue):
                raise SuspendError
            if joined_outcome := await engine.turn.begin():
                outcome = joined_outcome
                error = _get_joined_turn_error(joined_outcome)
            else:
                outcome = await self._await_with_deadline(asyncio.create_task(produce_outcome()))
        except SuspendError:
            await workflow.wait_condition(workflow.all_handlers_finished)
            # Decisions are kept only to say who made them. Their texts are in the ledger, and could outgrow a payload.
            state.decided = {id: _strip_content(response) for id, response in state.decided.items()}
            state.strategy = strategy_state.model_dump(mode="json")
            state.usage = engine.budget.spent
            workflow.continue_as_new(args=[task, state.to_payload()], task_queue=state.settings.task_queue)
        except BudgetExhaustedError as limit:
            outcome = TaskOutcome.from_limit(limit.name, state.latest_text_key)
        except asyncio.CancelledError as cancelled:
            outcome = TaskOutcome(status="cancelled", answer=state.latest_text_key)
            error = cancelled
        except Exception as failed:
            outcome = TaskOutcome(status="failed", reason=to_application_error(failed).message)
            error = failed
        # From here on a cancellation is ignored, because the ledger and the workflow must name the same outcome.
        result = await run_ignoring_cancellation(self._finish_task(outcome, task))
        if error and result.status != "escalated":
            if result.undo and result.undo.undone and not isinstance(error, asyncio.CancelledError):
                raise (
                    PerdureError(f"{to_application_error(error).message} {_NOT_RETRIED}")
                    if workflow.info().retry_policy
                    else error
                )
            raise error
        return result

    async def _await_with_deadline(self, running: asyncio.Task[TaskOutcome]) -> TaskOutcome:
        engine = self.engine
        reports_idle = engine.task.settings.takes_turns or (engine.task.link and versioning.reports_idle_members())
        idle_reporter = [asyncio.create_task(engine.turn.report_idle_periods())] if reports_idle else []
        try:
            while True:
                deadline = engine.task.deadline
                if (seconds := engine.seconds_left) is None or seconds > 0:
                    await workflow.wait([running], timeout=seconds)
                if engine.queue.queued:  # time in the queue moves the deadline, so wait until it has moved
                    await workflow.wait_condition(lambda: not engine.queue.queued)
                if running.done():
                    return running.result()
                if engine.task.deadline == deadline:
                    raise BudgetExhaustedError("seconds")
        finally:
            await stop(running, *idle_reporter)

    async def _finish_task(self, outcome: TaskOutcome, task: Any) -> TaskResult:
        engine = self.engine
        report = None
        cause = outcome.status
        if outcome.status in engine.task.settings.escalate_on:
            outcome.status = "escalated"
        if {cause, outcome.status} & set(engine.task.settings.undo_on):
            self.state = "undoing"
            report = await undo(engine)
        request = FinishTaskRequest(task=engine.task.key, outcome=outcome, usage=engine.budget.spent, undo=report)
        request.resumed = engine.task.rerun
        request.withheld = is_withheld(engine, outcome)
        request.buffered = engine.checks_answers and not engine.coordinator_checks_answers
        request.reflection_triggers = engine.task.reflection_triggers if engine.task.settings.reflection else []
        summary = engine.format_summary(outcome.status.capitalize(), outcome.reason or engine.latest)
        answer = await schedule(FINISH_TASK, request, summary, local=True)
        if answer.post_task_jobs or answer.reviews:
            await post_task.start_jobs(engine, answer, outcome, _parse_input(task).budget)
        self.state = outcome.status
        engine.show_details(summary)
        reason = " ".join(filter(None, [outcome.reason, answer.truncation_notice])) or None
        fields: dict[str, Any] = {"status": outcome.status, "reason": reason, "conflicts": outcome.conflicts}
        fields |= {"answer": answer.text, "output": answer.output, "handoff": answer.handoff, "undo": report}
        fields |= {"files": answer.files, "agent": answer.agent}
        if answer.report:
            return MemberResult(
                workflow.info().workflow_id, usage=request.usage, report=answer.report.to_payload(), **fields
            )
        return TaskResult(workflow.info().workflow_id, usage=request.usage, **fields)


def _strip_content(response: Response) -> Response:
    edited: dict[str, Any] | None = None if response.arguments is None else {}
    return Response(response.id, response.decision, "…", response.by, arguments=edited)


def _get_joined_turn_error(joined_outcome: TaskOutcome) -> Exception | None:
    """Return an error if the turn that this one joined failed or was cancelled, and update `joined_outcome`."""
    if joined_outcome.status not in ("failed", "cancelled"):
        return None
    joined_outcome.reason = (
        f"The turn that this message joined ended as {joined_outcome.status}. {joined_outcome.reason or ''}".strip()
    )
    joined_outcome.status = "failed"
    return PerdureError(joined_outcome.reason)


def _parse_input(task: Any) -> TaskInput:
    return parse_payload(TaskInput, {"goal": task} if isinstance(task, str) else task, "task")


def to_application_error(error: BaseException) -> ApplicationError:
    """The error to fail the workflow with. Its message is that of the first cause.

    Temporal would retry any other type of exception for ever.
    """
    error = get_root_cause(error)
    message = error.message if isinstance(error, ApplicationError) else None
    message = message or (str(error) if isinstance(error, PerdureError) else describe_error(error))
    # Only bad input and an undone task are final: after anything else, a retry policy on the workflow may still help.
    kind = getattr(error, "type", None)
    is_final = isinstance(error, PerdureError) or kind == TaskUndoneError.failure_type
    return ApplicationError(
        redact_secrets(message),
        type=kind if kind == AgentDisabledError.failure_type else "PerdureError",
        non_retryable=is_final,
    )

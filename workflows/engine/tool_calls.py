"""Runs one tool call through any approval, wait, interruption or unknown outcome, until it has a final outcome."""

import asyncio
from collections.abc import Callable
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from perdure.core.payloads.contract import Running
from perdure.core.payloads.names import ASK_COORDINATOR, SHORT_ID_CHARS
from perdure.core.payloads.operations import EXECUTE_TOOL_CALL, WAIT_FOR_CALL
from perdure.core.payloads.steps import CallOutcome, CallRef, PromptMessage, ToolCallRequest, ToolCallSummary
from perdure.core.payloads.task import MemberReport
from perdure.workflows import versioning
from perdure.workflows.engine.call_window import CallWindow
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.delegation import Delegation
from perdure.workflows.engine.human_input import HumanInputManager
from perdure.workflows.engine.scheduling import run_shielded, schedule, stop
from perdure.workflows.engine.state import TranscriptState


class ToolCalls:
    """Schedules a task's tool calls, and tracks those that are running."""

    def __init__(self, ctx: TaskContext, human_input: HumanInputManager, team: Delegation) -> None:
        self._ctx = ctx
        self._human_input = human_input
        self._team = team
        self.running: dict[str, Running] = {}
        self.window = CallWindow()
        self._interrupts: dict[str, asyncio.Future[str]] = {}

    async def run(
        self, request: ToolCallRequest, call: ToolCallSummary, rationale: str = "", steering_offset: int | None = None
    ) -> CallOutcome:
        """Run a call to its final outcome. A steering message after `steering_offset` interrupts a sleep."""
        steering_offset = self._ctx.task.steering_count if steering_offset is None else steering_offset
        outcome = call.outcome or await self._run_in_window(request, call, rationale, steering_offset)
        if outcome.fatal_error:
            raise ApplicationError(outcome.fatal_error, type="PerdureError", non_retryable=True)
        self._ctx.latest = f"{call.text} → {outcome.text}"
        return outcome

    async def _run_in_window(
        self, request: ToolCallRequest, call: ToolCallSummary, rationale: str, steering_offset: int
    ) -> CallOutcome:
        if not versioning.starts_calls_in_sliding_window():
            return await self._run_until_settled(request, call, rationale, steering_offset, mark_started=lambda: None)
        async with self.window.open_call() as mark_started:
            return await self._run_until_settled(request, call, rationale, steering_offset, mark_started)

    async def _run_until_settled(
        self,
        request: ToolCallRequest,
        call: ToolCallSummary,
        rationale: str,
        steering_offset: int,
        mark_started: Callable[[], None],
    ) -> CallOutcome:
        ctx = self._ctx
        summary = f"{call.text} — {rationale}" if rationale else call.text
        request.first_run_suffix = "" if call.may_have_started else request.first_run_suffix
        try:
            while True:
                request.seconds = ctx.available_seconds
                request.on_blocked = "report" if versioning.reports_blocked_calls() else None
                outcome = await self._execute_interruptibly(request, call, summary)
                mark_started()
                # Only a worker with other code can run the call. Wait for one in the activity's retries, which add
                # nothing to the history.
                if outcome.blocked_reason and not outcome.blocking_call:
                    request.on_blocked = "wait"
                    outcome = await self._execute_interruptibly(
                        request, call, f"{call.text} waits. {outcome.blocked_reason}", outcome.blocked_reason
                    )
                if outcome.blocking_call:
                    if not (cancelled_by := await self._wait_for_blocking_call(request, call, outcome)):
                        continue
                    outcome = await self._close_call(request, call, cancelled_by)
                if outcome.agent and not request.report:
                    request.report = await self._run_agent(request, outcome.agent, call)
                    continue
                if outcome.agent_usage and not request.report:  # the agent ran before a reset
                    ctx.budget.spent += outcome.agent_usage
                if outcome.sleep_seconds is not None:
                    await self._sleep(request, call, outcome.sleep_seconds, steering_offset)
                    continue
                if not (pending := outcome.pending):
                    return outcome
                if (pending.kind, pending.tool) == ("question", ASK_COORDINATOR):
                    request.decision = await self._team.ask_coordinator(request.path, pending)
                else:
                    wait_options: dict[str, Any] = {
                        "wait": outcome.wait_seconds,
                        "polls": outcome.can_poll,
                        "task_queue": call.task_queue,
                    }
                    request.decision = await self._human_input.ask(
                        request.path, pending, about=request.key, **wait_options
                    )
        except asyncio.CancelledError:
            await run_shielded(self._close_call(request, call))
            raise

    async def _run_agent(self, request: ToolCallRequest, name: str, call: ToolCallSummary) -> MemberReport:
        transcript = TranscriptState(path=f"{request.path}.", is_retry=request.retry_path is not None)
        prompt_message = PromptMessage(prompt="request", call=request.key)
        return await self._team.delegate(transcript, name, prompt_message, about=call.text, as_tool=True)

    async def _sleep(
        self, request: ToolCallRequest, call: ToolCallSummary, seconds: float, steering_offset: int
    ) -> None:
        ctx = self._ctx
        action_id = request.key[:SHORT_ID_CHARS]
        interrupted_by = self._interrupts[action_id] = asyncio.Future()
        self.running[action_id] = Running(action_id, call.text)
        ctx.show_details(f"Sleeping for {seconds:,.0f} s")
        try:
            with ctx.queue.track_sleep():
                await workflow.wait_condition(
                    lambda: ctx.task.steering_count > steering_offset or interrupted_by.done(),
                    timeout=max(0.001, min(seconds, ctx.available_seconds or seconds)),
                    timeout_summary="Sleep",
                )
            request.woken_by = "operator" if interrupted_by.done() else "steering"
        except TimeoutError:
            request.woken_by = "timer"
        finally:
            del self.running[action_id], self._interrupts[action_id]

    def interrupt(self, action: str, by: str) -> None:
        """Cancel the running call with the short id `action`, on behalf of `by`."""
        if (interrupted_by := self._interrupts.get(action)) and not interrupted_by.done():
            interrupted_by.set_result(by)

    async def _execute_interruptibly(
        self, request: ToolCallRequest, call: ToolCallSummary, summary: str, blocked: str | None = None
    ) -> CallOutcome:
        if request.report or (call.is_quick and not (call.is_write or blocked)):
            return await self._ctx.run(EXECUTE_TOOL_CALL, request, summary, local=True)
        options: dict[str, Any] = {"task_queue": call.task_queue, "drain": call.is_write}
        running = asyncio.create_task(self._ctx.run(EXECUTE_TOOL_CALL, request, summary, **options))
        cancelled_by = await self._wait_unless_interrupted(running, request, call, blocked)
        return await self._close_call(request, call, cancelled_by) if cancelled_by else running.result()

    async def _wait_for_blocking_call(
        self, request: ToolCallRequest, call: ToolCallSummary, outcome: CallOutcome
    ) -> str | None:
        """Wait for the call that holds this one. Returns who cancelled this call, if anyone did.

        The wait is in an activity's retries, which add nothing to the history. Other turns can work meanwhile.
        """
        blocking_call = CallRef(task=request.task, call=outcome.blocking_call or "")
        summary = f"{call.text} waits. {outcome.blocked_reason}"
        waiting = asyncio.create_task(
            schedule(WAIT_FOR_CALL, blocking_call, summary, priority=self._ctx.get_priority())
        )
        with self._ctx.queue.track_sleep():
            cancelled_by = await self._wait_unless_interrupted(waiting, request, call, outcome.blocked_reason)
        if not cancelled_by:
            waiting.result()
        return cancelled_by

    async def _wait_unless_interrupted(
        self, activity: asyncio.Task[Any], request: ToolCallRequest, call: ToolCallSummary, blocked: str | None
    ) -> str | None:
        """List the call as running until `activity` ends. If someone cancels the call first, return their name."""
        action_id = request.key[:SHORT_ID_CHARS]
        interrupted_by = self._interrupts[action_id] = asyncio.Future()
        self.running[action_id] = Running(action_id, call.text, blocked)
        try:
            await workflow.wait(
                list[asyncio.Future[Any]]([activity, interrupted_by]), return_when=asyncio.FIRST_COMPLETED
            )
            return None if activity.done() else interrupted_by.result()
        finally:
            del self.running[action_id], self._interrupts[action_id]
            await stop(activity)

    async def _close_call(self, request: ToolCallRequest, call: ToolCallSummary, by: str | None = None) -> CallOutcome:
        request = request.model_copy(update={"is_closing": True, "cancelled_by": by})
        return await self._ctx.run(EXECUTE_TOOL_CALL, request, f"Cancel {call.text}", local=not call.is_write)

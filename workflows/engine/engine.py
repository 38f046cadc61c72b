"""The step engine. A strategy is a coroutine over these operations; budgets, approvals and steering live here."""

from contextlib import nullcontext
from itertools import batched
from typing import Any

from temporalio import workflow

from perdure.core.payloads.base import BranchDecision, OutputKeys
from perdure.core.payloads.contract import MAX_GOAL_BYTES, Usage
from perdure.core.payloads.names import NOTICE_SIGNAL
from perdure.core.payloads.operations import CALL_STRATEGY_METHOD, RECORD_BRANCH_DECISION, RECORD_NOTE
from perdure.core.payloads.steps import (
    CallMode,
    CallOutcome,
    DirectToolCall,
    ModelCallResult,
    NoteRequest,
    PromptMessage,
    StrategyMethodRequest,
    ToolCallRequest,
    ToolCallSummary,
    make_call_path,
)
from perdure.core.utils.text import compute_digest, count_bytes, format_call
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError, BudgetTracker
from perdure.workflows.engine.call_window import MAX_STARTING_CALLS
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.delegation import Delegation
from perdure.workflows.engine.human_input import HumanInputManager
from perdure.workflows.engine.member_budgets import BudgetExtensions
from perdure.workflows.engine.model_calls import ModelCalls
from perdure.workflows.engine.scheduling import gather
from perdure.workflows.engine.state import TaskState, TranscriptState
from perdure.workflows.engine.tool_calls import ToolCalls
from perdure.workflows.engine.turns import TurnTaking

MAX_REPLY_RETRIES = 3  # the number of retries after an invalid reply
_MIN_CHARS_TO_CONDENSE = 500


class Engine(TaskContext):
    """Workflow API for model calls, tool calls and delegation."""

    def __init__(self, task: TaskState) -> None:
        super().__init__(TaskState(key=task.key))
        self.extensions = BudgetExtensions(self)
        model = ModelCalls(self, self.extensions)
        self.call_model = model.call_model
        self.request_structured_output = model.request_structured_output
        self.human_input = HumanInputManager(self)
        self.team = Delegation(self, model, self.human_input, self.extensions)
        self.calls = ToolCalls(self, self.human_input, self.team)
        self.turn = TurnTaking(self, self.human_input, self.team)
        self.resume(task)

    def resume(self, task: TaskState) -> None:
        """Adopt a task's state. Decisions and steering that were signalled before this are kept."""
        info = workflow.info()
        early_state = self.task
        task.rerun = task.rerun or info.attempt > 1 or info.run_id != info.original_execution_run_id
        task.key = task.key or early_state.key
        task.decided = task.decided | early_state.decided
        self.task = task
        self.budget = BudgetTracker(task.settings.budget, task.usage)
        for text in early_state.steering:
            self.steer(text)

    async def execute_tool_calls(self, transcript: TranscriptState, reply: ModelCallResult) -> list[CallOutcome]:
        """Execute the tool calls of `reply` concurrently. The next model call on `transcript` sees their results."""

        async def run_call(index: int, call: ToolCallSummary) -> tuple[str, CallOutcome]:
            step = self.build_step(make_call_path(f"{transcript.path}{transcript.count}", index), call.digest)
            request = ToolCallRequest(
                **step, source=transcript.window.head or "", index=index, read_only=transcript.mode.tools == "read"
            )
            request.user_message_count = transcript.user_message_count
            request.planned_call = transcript.planned_call
            request = request.model_copy(update=self._get_redo_fields(transcript))
            outcome = await self.calls.run(request, call, reply.text, transcript.steering_offset)
            return await self._condense_result(request, call, outcome), outcome

        self.budget.spent += Usage(tool_calls=len(reply.calls))
        indexed_calls = list(enumerate(reply.calls))
        results = list[tuple[str, CallOutcome]]()
        with self.reserve_for_answer() if any(call.runs_agent for call in reply.calls) else nullcontext():
            is_windowed = versioning.starts_calls_in_sliding_window()
            for batch in [indexed_calls] if is_windowed else batched(indexed_calls, MAX_STARTING_CALLS, strict=False):
                results += await gather(run_call(*indexed_call) for indexed_call in batch)
        transcript.results = [key for key, _ in results]
        return [outcome for _, outcome in results]

    async def call_tool(self, transcript: TranscriptState, direct: DirectToolCall) -> tuple[str, CallOutcome]:
        """Call a tool directly, without a model call. Return the action's key and the call's outcome."""
        request = ToolCallRequest(
            **self.build_step(transcript.allocate_path(), direct.to_payload()),
            direct=direct,
            **self._get_redo_fields(transcript),
        )
        request.user_message_count = self.task.user_message_count
        text = self.build_preview(format_call(direct.tool, direct.arguments), 160) or f"{direct.tool}(…)"
        queue = self.task.settings.tool_queues.get(direct.tool)
        call = ToolCallSummary(
            text=text, digest=compute_digest(direct.tool, direct.arguments)[:16], is_write=True, task_queue=queue
        )
        self.budget.spent += Usage(tool_calls=1)
        return request.key, await self.calls.run(request, call)

    async def record_note(
        self, transcript: TranscriptState, name: str, value: Any = None, prompt_message: PromptMessage | None = None
    ) -> str:
        """Record `value`, or the rendered `prompt_message`, in the ledger. Return the note's key."""
        request = NoteRequest(
            **self.build_step(transcript.allocate_path(), name, value, prompt_message and prompt_message.to_payload()),
            name=name,
            value=value,
            prompt_message=prompt_message,
        )
        await self.run(RECORD_NOTE, request, self.format_summary(f"Record {name}", str(value or ""), 200), local=True)
        return request.key

    async def record_branch_decision(self, transcript: TranscriptState, name: str, value: bool) -> bool:
        """Record a decision of `transcript` that depends on how far other branches have got, and return it.

        A rerun gets the value that the first run recorded under this `name` at the same position of the transcript.
        """
        is_branch = bool(transcript.path)
        if not is_branch or not versioning.records_branch_decisions():
            return value
        key = compute_digest(self.task.key, transcript.path, transcript.count, name)
        request = BranchDecision(task=self.task.key, key=key, value=value)
        return bool((await self.run(RECORD_BRANCH_DECISION, request, f"Decide: {name}", local=True)).value)

    async def evaluate(
        self, transcript: TranscriptState, method: str, outputs: OutputKeys | None = None, **values: Any
    ) -> tuple[str, Any]:
        """Call `method` of the strategy object in an activity. Return the action's key and the result's value."""
        step = self.build_step(transcript.allocate_path(), method, outputs, values)
        request = StrategyMethodRequest(**step, method=method, outputs=outputs or {}, values=values)
        return request.key, (await self.run(CALL_STRATEGY_METHOD, request, f"Evaluate {method}")).value

    def steer(self, text: str, *, is_from_user: bool = True) -> None:
        """Queue `text` for the next model call of every transcript, and forward it to the running members."""
        task = self.task
        task.steering.append(text)
        task.steering_count += 1
        task.user_message_count += is_from_user
        while sum(map(count_bytes, task.steering)) > MAX_GOAL_BYTES:
            del task.steering[0]
        self.team.signal_members("steer" if is_from_user else NOTICE_SIGNAL, text)

    def _get_redo_fields(self, transcript: TranscriptState) -> dict[str, Any]:
        """The fields of `ToolCallRequest` that say which earlier work the transcript, or the whole task, redoes."""
        if not transcript.is_retry:
            return {"retry_path": "" if self.task.is_retry else None}
        parent_path = "".join(f"{part}." for part in transcript.path.split(".")[:-2])
        redone_paths = [parent_path, *transcript.redone_paths]
        return {"retry_path": transcript.path, "redone_paths": redone_paths, "is_in_task_redo": self.task.is_retry}

    async def _condense_result(self, request: ToolCallRequest, call: ToolCallSummary, outcome: CallOutcome) -> str:
        """The key of the action that the model is shown for a call: its result, or a model's summary of that."""
        if not call.condense or outcome.status != "succeeded" or outcome.length < _MIN_CHARS_TO_CONDENSE:
            return request.key
        condense_transcript = TranscriptState(
            path=f"{request.path}.", mode=CallMode(tools="none", is_final=False, purpose="condense")
        )
        condense_transcript.mode.validation_context = {"of": request.key}
        condense_transcript.add_prompt("condense", {"result": request.key}, call=call.text, keep=call.condense)
        try:
            with self.reserve_for_answer():
                reply = await self.call_model(condense_transcript)
        except BudgetExhaustedError:
            return request.key
        return request.key if reply.fault else condense_transcript.window.head or request.key

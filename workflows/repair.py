"""The `AgentRepair` workflow: undo a closed task, retry one failed action, or handle a call's late result."""

from dataclasses import asdict
from typing import Any

from temporalio import workflow

from perdure.core.payloads.names import LATE_OUTCOME, SHORT_ID_CHARS
from perdure.core.payloads.operations import FOLLOW_CALL
from perdure.core.payloads.steps import ToolCallRequest, ToolCallSummary
from perdure.core.payloads.task import FollowCallRequest, RepairInput
from perdure.core.utils.text import format_ui_label
from perdure.workflows import versioning
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.handlers import Handlers
from perdure.workflows.engine.state import TaskState
from perdure.workflows.engine.undo import undo, undo_write
from perdure.workflows.task import to_application_error


@workflow.defn(name="AgentRepair", sandboxed=False)
class AgentRepair(Handlers):
    """Operates on the calls of a task that has ended."""

    @workflow.init
    def __init__(self, request: Any) -> None:
        self.request = RepairInput.model_validate(request)
        self.engine = Engine(TaskState(key=self.request.task, settings=self.request.settings, rerun=True))
        self.engine.heading = f"**Repair of** {format_ui_label(self.request.task_id)}"

    @workflow.run
    async def run(self, request: Any) -> dict[str, Any]:
        """Run the operation that the `RepairInput` selects, and return its report."""
        versioning.record_format_marker()
        engine = self.engine
        action = self.request.action
        try:
            if key := self.request.review:
                close_request = ToolCallRequest(task=self.request.task, key=key, path="", is_closing=True)
                return {
                    "status": (
                        await engine.calls.run(close_request, ToolCallSummary(text="Check a late result", digest=key))
                    ).status
                }
            if key := self.request.follow:
                return await self._follow_call(key)
            if action is None:
                return asdict(await undo(engine))
            step = engine.build_step(f"retry.{action.key[:SHORT_ID_CHARS]}", action.key)
            call = ToolCallSummary(text=action.text, digest=action.key, is_write=True, task_queue=action.task_queue)
            outcome = await engine.calls.run(
                ToolCallRequest(**step, source=action.key, operation="repeat", by=self.request.by), call
            )
            action_id = step["key"][:SHORT_ID_CHARS]
            report = {"id": action_id, "call": action.text, "status": outcome.status, "result": outcome.text}
            return report | {"error": outcome.error}
        except Exception as error:
            raise to_application_error(error) from None

    async def _follow_call(self, key: str) -> dict[str, Any]:
        """Wait for the outcome of the write with `key`, and then run its undo if that was scheduled."""
        engine = self.engine
        request = FollowCallRequest(task=self.request.task, call=key)
        call_state = await engine.run(FOLLOW_CALL, request, "Check the call")
        while call_state.pending:
            request.decision = await engine.human_input.ask(
                f"{LATE_OUTCOME}.{key[:SHORT_ID_CHARS]}",
                call_state.pending,
                about=key,
                wait=call_state.wait_seconds,
                task_queue=call_state.task_queue,
                polls=call_state.can_poll,
            )
            call_state = await engine.run(FOLLOW_CALL, request, "Record the outcome", task_queue=call_state.task_queue)
        return {"undo": (await undo_write(engine, call_state.undo)).status if call_state.undo else None}

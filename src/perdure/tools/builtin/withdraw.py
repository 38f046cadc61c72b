"""The `withdraw` tool, with which a turn cancels an approval or a question that an earlier turn is waiting for."""

from perdure.app.tool import tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.contract import Response
from perdure.core.payloads.names import DECIDED_BY_LATER_TURN
from perdure.core.utils.text import make_preview
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import WaitAction
from perdure.store.conversations import Conversation
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin


# The effect is "read" because the tool changes nothing outside Perdure, and its idempotency key makes a retry harmless.
@tool(effect="read", retries=1)
@mark_builtin
async def withdraw(ctx: ToolContext, id: str = "") -> str:
    """Take back an approval or a question that an earlier turn is waiting for. Use it when the user no longer wants it.

    Args:
        id: The id of the request.
    """
    deps: BuiltinToolDeps = ctx.deps
    runtime = deps.runtime
    wait = _select_wait(await _list_withdrawable_waits(runtime, deps.task), request_id=id.strip())

    if wait.response is None:
        # The waiting workflow decides which response came first, as it does between two people.
        waiting_task = await runtime.get_task(wait.root)
        response = Response(wait.pending.id, "reject", by=DECIDED_BY_LATER_TURN)
        refusal = await runtime.workflows.send_response(
            waiting_task.record.id, response, request_id=ctx.idempotency_key
        )
    elif wait.decided_by == DECIDED_BY_LATER_TURN:
        refusal = None
    else:
        refusal = wait.response.describe_conflict()

    if refusal:
        raise ToolError(f"It is too late to withdraw it. {refusal} Tell the user.")
    return f"Withdrawn, so it will not happen: {make_preview(wait.pending.text)}"


async def _list_withdrawable_waits(runtime: Runtime, task: RunningTask) -> list[WaitAction]:
    """List the approvals and questions of the conversation's other turns, including those that are already decided."""
    record = task.record
    conversation_and_turn = None if task.trial else await Conversation.load_with_turn(runtime.database, record.root)
    if conversation_and_turn is None:
        raise ToolError("Nothing can be withdrawn from here.")
    conversation, _ = conversation_and_turn

    history_turn_keys = (record.history or {}).get("turns", [])
    open_turn_keys = [turn.key for turn in await conversation.list_open_turns()]
    other_turn_keys = {*history_turn_keys, *open_turn_keys} - {record.root}
    waits = await runtime.ledger.list_waits(other_turn_keys, include_decided=True)
    return [wait for wait in waits if wait.can_be_withdrawn]


def _select_wait(waits: list[WaitAction], request_id: str) -> WaitAction:
    """Return the wait with `request_id`. Without an id, return the only open wait, or else the last decided one."""
    open_waits = [wait for wait in waits if wait.status == "pending"]
    candidates = open_waits or waits[-1:]
    if request_id:
        candidates = [wait for wait in waits if wait.pending.id == request_id]

    if len(candidates) != 1:
        open_ids = ", ".join(wait.pending.id for wait in open_waits) or "none"
        raise ToolError(
            f"Give the id of an approval or a question that an earlier turn waits for. The ids: {open_ids}."
        )
    return candidates[0]

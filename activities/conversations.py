"""Activities that start and pause the turns of a conversation, and summarise the older turns."""

from dataclasses import replace
from typing import cast

from perdure.activities import transfers
from perdure.activities.preparation import prepare_task
from perdure.core.errors import TurnQueuedError
from perdure.core.payloads.base import EmptyPayload, FinalStatus, StepValue, TaskRef
from perdure.core.payloads.jobs import SummarizeTurnsRequest
from perdure.core.payloads.steps import PauseTurnRequest, TurnStart
from perdure.core.payloads.task import TaskOutcome
from perdure.core.prompts import render_prompt
from perdure.memory.conversations import history, queue
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import NoteAction
from perdure.store.conversations import Conversation, Turn
from perdure.store.tasks import TaskRecord

# The fields of a task's record that are set when its turn starts.
_PREPARED_FIELDS = ("history", "salt", "instructions", "background", "retrieved", "attached", "transfers")


async def start_turn(runtime: Runtime, request: TaskRef) -> TurnStart:
    """Start a new turn if it is first in its conversation, and pin its history and prompt context.

    The result says instead that the turn is queued, or gives the outcome of the turn that it joined as steering.
    """
    task = await runtime.get_task(request.task)
    if task.record.history:  # prepared by an earlier attempt, or before a workflow reset
        return TurnStart(transfer_path=transfers.get_turn_transfer_path(task.record))

    _, turn = await queue.get_turn(runtime, task)
    has_joined = turn.state in ("joined", None)
    host = await runtime.tasks.get_task(turn.joined) if turn.joined and has_joined else None
    if host and host.status == "running":
        return TurnStart(queued=True)
    if host:
        outcome = TaskOutcome(status=cast(FinalStatus, host.status), reason=host.reason, shared_with=host.key)
        return TurnStart(shared_outcome=outcome)

    try:
        conversation, turn = await queue.acquire_turn(runtime, task, resumed=True)
    except TurnQueuedError:
        return TurnStart(queued=True)
    record = await _prepare_turn(runtime, task, conversation, turn)
    return TurnStart(transfer_path=transfers.get_turn_transfer_path(record))


async def pause_turn(runtime: Runtime, request: PauseTurnRequest) -> EmptyPayload:
    """Release the conversation to the next turn, if this turn is still waiting for all of `request.pending_ids`."""
    task = await runtime.get_task(request.task)
    conversation, turn = await queue.get_turn(runtime, task)
    waits = await runtime.ledger.list_waits([turn.key])
    sleeping_calls = await runtime.ledger.list_sleeping_calls(turn.key)

    blocking_keys = [action.key for action in (*waits, *sleeping_calls)]
    open_pending_ids = {wait.pending.id for wait in waits}
    if blocking_keys and open_pending_ids.issuperset(request.pending_ids):
        await conversation.pause_turn(turn.key, blocking_keys)
        await queue.advance_queue(runtime, conversation, caller_key=turn.key, is_released=True)
    return EmptyPayload()


async def summarise_turns(runtime: Runtime, request: SummarizeTurnsRequest) -> StepValue:
    """Run one of the two steps around the model call that summarises a conversation.

    Without `request.summary`, record the turns that are due in a note, and return its key if there are any. With it,
    replace the turns in that note with the model's summary.
    """
    task = await runtime.get_task(request.task)
    conversation = await Conversation.load_for_task(runtime.database, task.record)
    if request.summary:
        turns_note = await runtime.ledger.require_action(request.key)
        summary_call = await runtime.ledger.require_action(request.summary)
        summary_text = task.masking.mask_text(summary_call.text)
        await conversation.save_summary(turns_note.input["turns"], summary_text, turns_note.input["after"])
        return StepValue()

    previous_summary = await conversation.get_summary()
    turn_keys = [turn.key for turn in await history.select_turns_to_summarise(runtime, task, conversation)]
    if not turn_keys:
        return StepValue()
    past_turns = await history.read_turns(runtime, task, turn_keys, previous_summary.text)
    note = task.create_action(
        NoteAction,
        request,
        name="turns",
        input={"turns": turn_keys, "after": previous_summary.last_turn},
        output=past_turns.history.shrink_to(past_turns.history.max_bytes).render_text(),
    )
    await runtime.ledger.record_action(note)
    return StepValue(value=request.key)


async def _prepare_turn(runtime: Runtime, task: RunningTask, conversation: Conversation, turn: Turn) -> TaskRecord:
    """Pin the turn's history, prepare its task, and store and return the updated record."""
    view = await history.pin_view(conversation, turn.key, task.spec.turns, turn.active_at)
    record = replace(task.record, history=view.to_payload(), salt=view.salt or turn.key)
    await prepare_task(runtime, runtime.get_agent(task), RunningTask(record, task.definition))

    recent_turns = await conversation.list_unsummarised_turns(limit=history.MAX_TURNS)
    newer_count = sum(recent_turn.sent_at > turn.sent_at for recent_turn in recent_turns)
    if newer_count:
        record.background["late"] = render_prompt("late", sent_at=turn.sent_at, newer=newer_count)

    await runtime.tasks.update_task(record.key, **{name: getattr(record, name) for name in _PREPARED_FIELDS})
    runtime.register_task(record, task.definition)
    return record

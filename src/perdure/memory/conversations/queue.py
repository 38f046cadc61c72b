"""The queue that lets one turn of a conversation run at a time. Its state is in the database.

If a turn may not run, its activity returns `queued`, and its workflow waits for a wake signal. Code that changes the
queue calls `advance_queue`, which sends that signal. A terminated turn cannot do so, so workers also run
`watch_blocked_conversations`.
"""

import asyncio
from datetime import datetime

from perdure.core.errors import PerdureError, TurnQueuedError
from perdure.core.logging import log
from perdure.core.payloads.names import WAKE_SIGNAL
from perdure.core.prompts import render_prompt
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import describe_error, format_call, make_preview
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.conversations import Conversation, Turn
from perdure.store.database import DatabaseError
from perdure.store.tasks import TaskRecord

_WATCH_INTERVAL_SECONDS = 3
_MAX_CONCURRENT_ADVANCES = 20
_MAX_GRACE_SECONDS = 0.5
_MAX_LISTED_WRITES = 10


async def enqueue_turn(runtime: Runtime, task: RunningTask, sent_at: datetime) -> None:
    """Add `task` to its conversation's queue, which is ordered by `sent_at`."""
    conversation = await Conversation.load_for_task(runtime.database, task.record)
    await conversation.enqueue_turn(task.record.key, task.record.id, task.masking.mask_text(task.record.goal), sent_at)

    # Whatever delayed this turn may also be delaying an earlier one. Wait as long again, so that it can enqueue too.
    delay_seconds = max(0, (get_utc_now() - sent_at).total_seconds())
    await asyncio.sleep(min(delay_seconds, _MAX_GRACE_SECONDS))


async def acquire_turn(runtime: Runtime, task: RunningTask, *, resumed: bool) -> tuple[Conversation, Turn]:
    """Make the task's turn the running turn of its conversation.

    A turn that has ended can be reopened only if it is `resumed`, as it is after a workflow reset.

    Raises:
        TurnQueuedError: Another turn goes first.
        PerdureError: The turn has ended, or its conversation was deleted.
    """
    conversation, turn = await get_turn(runtime, task)
    if turn.state == "working":
        return conversation, turn
    if turn.state is None and not resumed:
        raise PerdureError(f"The turn {turn.task} has ended, so it takes no more steps.")

    if not await conversation.try_start_turn(turn.key):
        await advance_queue(runtime, conversation, caller_key=turn.key)  # the turn ahead may have been terminated
        if not await conversation.try_start_turn(turn.key):
            raise TurnQueuedError
    await advance_queue(runtime, conversation, caller_key=turn.key, check_waiting_turns=True)
    return await get_turn(runtime, task)


async def get_turn(runtime: Runtime, task: RunningTask) -> tuple[Conversation, Turn]:
    """Load the conversation and the turn of the task's root, or raise `PerdureError` if they were deleted."""
    if conversation_and_turn := await Conversation.load_with_turn(runtime.database, task.record.root):
        return conversation_and_turn
    raise PerdureError("This task's conversation has been deleted.")


async def end_turn(runtime: Runtime, task: RunningTask, status: str, answer: str) -> Conversation:
    """Record the turn's status and answer, wake the next turn, and return the conversation."""
    conversation = await Conversation.load_for_task(runtime.database, task.record)
    await _record_turn_end(runtime, conversation, task, status, answer)
    await advance_queue(runtime, conversation, caller_key=task.record.key, is_released=True)
    return conversation


async def advance_queue(
    runtime: Runtime,
    conversation: Conversation,
    *,
    caller_key: str | None = None,
    check_waiting_turns: bool = False,
    is_released: bool = False,
) -> None:
    """End the blocking turns whose workflows have stopped, and wake the turns that can continue. This is idempotent.

    Args:
        runtime: The worker's runtime.
        conversation: The conversation to advance.
        caller_key: The turn that makes this call, which needs neither a check nor a signal.
        check_waiting_turns: Also end the stopped turns that wait for a person. Their approvals would otherwise appear
            open to the caller.
        is_released: A turn has just stopped running. The next turn is then woken even if it is already running,
            because one of its steps may have acquired the conversation while its other steps still wait.
    """
    while open_turns := await conversation.list_open_turns():
        running_turn = next((turn for turn in open_turns if turn.state == "working"), None)
        queued_turns = [turn for turn in open_turns if turn.state == "queued"]
        head_turn = running_turn or next(iter(queued_turns), None)

        blocking_turns = _select_blocking_turns(open_turns, head_turn, include_waiting=check_waiting_turns)
        stopped_flags = [
            await _end_turn_if_stopped(runtime, conversation, turn) for turn in blocking_turns if turn.key != caller_key
        ]
        if any(stopped_flags):  # the queue has changed, so read it again; the caller may now need a signal too
            is_released = True
            caller_key = None
            continue

        open_keys = {turn.key for turn in open_turns}
        turns_to_wake = [turn for turn in open_turns if turn.state == "joined" and turn.joined not in open_keys]
        if head_turn and (is_released or not running_turn):
            turns_to_wake.append(head_turn)
        for turn in turns_to_wake:
            if turn.key != caller_key:
                await runtime.workflows.send_signal(turn.task, WAKE_SIGNAL)

        if running_turn:
            await _offer_as_steering(runtime, conversation, running_turn, queued_turns)
        return


async def watch_blocked_conversations(runtime: Runtime, task_queue: str) -> None:
    """Periodically advance the conversations that may be blocked by a terminated or timed-out turn.

    Every worker of `task_queue` runs this loop, but only one of them advances the conversations in each interval.
    """
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_ADVANCES)
    job_name = f"conversations {task_queue}"

    async def advance_conversation(conversation: Conversation) -> None:
        try:
            async with semaphore:
                await advance_queue(runtime, conversation)
        except PerdureError as error:
            log.warning("could not advance a conversation", error=describe_error(error))

    while True:
        await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
        try:
            conversations = await Conversation.list_blocked_conversations(runtime.database, [task_queue])
            if conversations and await runtime.lease.try_claim_periodic_job(job_name, _WATCH_INTERVAL_SECONDS - 0.5):
                await asyncio.gather(*map(advance_conversation, conversations))
        except DatabaseError as error:
            log.warning("could not list blocked conversations", error=describe_error(error))


def _select_blocking_turns(open_turns: list[Turn], head_turn: Turn | None, *, include_waiting: bool) -> list[Turn]:
    """Return the head of the queue, each turn that another has joined, and optionally the waiting turns."""
    host_keys = {turn.joined for turn in open_turns if turn.state == "joined"}
    return [
        turn
        for turn in open_turns
        if turn is head_turn or turn.key in host_keys or (include_waiting and turn.state == "waiting")
    ]


async def _end_turn_if_stopped(runtime: Runtime, conversation: Conversation, turn: Turn) -> bool:
    """Take `turn` out of the queue and return True, if its workflow has stopped or its task was deleted."""
    record = await runtime.tasks.get_task(turn.key)
    if not record:
        await conversation.delete_turn(turn.key)
        return True
    if not await runtime.workflows.has_stopped(record):
        return False

    final_record = await runtime.tasks.get_task(turn.key) or record  # reread for the final status
    task = RunningTask(final_record, (await runtime.get_task(turn.key)).definition)
    await _record_turn_end(runtime, conversation, task, final_record.status, final_record.answer or "")
    return True


async def _record_turn_end(
    runtime: Runtime, conversation: Conversation, task: RunningTask, status: str, answer: str
) -> None:
    record = task.record
    if status != "completed":
        # The stored message lists the turn's writes, because they took effect although it did not complete.
        writes = await runtime.ledger.list_tree_writes([record.key], limit=_MAX_LISTED_WRITES)
        calls = [
            (make_preview(format_call(write.name, write.input)), write.status)
            for write in writes
            if write.status != "undone"
        ]
        answer = render_prompt("unfinished", answer=answer, status=status, calls=calls)

    masked_goal, masked_answer = await asyncio.to_thread(
        lambda: (task.masking.mask_text(record.goal), task.masking.mask_text(answer))
    )
    await conversation.end_turn(record.key, record.id, masked_goal, masked_answer, status)
    if not await runtime.tasks.get_task(record.key):  # the user was forgotten concurrently
        await conversation.delete_turn(record.key)


async def _offer_as_steering(
    runtime: Runtime, conversation: Conversation, running_turn: Turn, queued_turns: list[Turn]
) -> None:
    """Send the queued turns' goals to the running turn as steering, up to the first turn that may not join it.

    An offered turn stays queued until the running turn's model has been shown its goal.
    """
    host_record = (await runtime.get_task(running_turn.key)).record
    for turn in queued_turns:
        if turn.joined == host_record.key:  # already offered
            continue
        task = await runtime.get_task(turn.key)
        is_new_message = not turn.active_at and turn.sent_at >= running_turn.sent_at
        if not (is_new_message and _can_steer(task, host_record)):
            return
        if await conversation.offer_as_steering(turn.key, host_record.key):
            await runtime.workflows.send_signal(host_record.id, "steer", task.record.goal)


def _can_steer(task: RunningTask, host_record: TaskRecord) -> bool:
    record = task.record
    return (
        task.spec.overlap == "steer"
        and not record.attached  # steering carries only text
        and record.agent == host_record.agent
        and set(record.permissions) == set(host_record.permissions)
        and record.context == host_record.context
    )

"""Hooks that run before each model call and tool call of a turn, to acquire the conversation and read its state."""

from datetime import datetime

from perdure.core.payloads.steps import ModelCallRequest, PromptMessage
from perdure.core.prompts import render_prompt
from perdure.memory.conversations import history, queue
from perdure.memory.conversations.history import MAX_TURNS, ConversationView
from perdure.model.history import TurnContext
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, ToolAction
from perdure.store.conversations import Conversation, Turn

_MAX_MISSED_TURNS_BYTES = 24_000
_JOBS_WITHOUT_HISTORY = ("summarise", "remember")


async def prepare_model_call(
    runtime: Runtime, task: RunningTask, request: ModelCallRequest, *, resumed: bool
) -> TurnContext:
    """Return the conversation's part of a prompt: the earlier turns, and any that ran while this turn was waiting.

    This also removes stale steering from `request.prompt_messages`.

    Raises:
        TurnQueuedError: Another turn goes first.
    """
    if not task.record.history:
        return TurnContext()
    acquired_turn = await queue.acquire_turn(runtime, task, resumed=resumed) if request.requires_turn else None
    if request.job in _JOBS_WITHOUT_HISTORY:
        return TurnContext()
    past_turns = await history.get_past_turns(runtime, task)
    if not acquired_turn:
        return TurnContext(past_turns.history)

    conversation, turn = acquired_turn
    request.prompt_messages = await _remove_stale_steering(runtime, conversation, turn, request.prompt_messages)
    last_shown_at = await _get_last_shown_time(runtime, task, turn, request.window.head)
    if turn.active_at == last_shown_at:  # the turn has not been interrupted since
        return TurnContext(past_turns.history, turn.active_at, may_withdraw=past_turns.may_withdraw)

    active_turns = await conversation.list_turns_active_since(last_shown_at, limit=MAX_TURNS)
    missed_keys = [active_turn.key for active_turn in active_turns if active_turn.key != turn.key]
    missed_turns = await history.read_turns(runtime, task, missed_keys)
    notice = ""
    if missed_keys:
        max_bytes = min(_MAX_MISSED_TURNS_BYTES, missed_turns.history.max_bytes // 2)
        notice = render_prompt("meanwhile", shown=missed_turns.history.shrink_to(max_bytes).render_text())
    return TurnContext(past_turns.history, turn.active_at, notice, past_turns.may_withdraw or missed_turns.may_withdraw)


async def prepare_tool_call(runtime: Runtime, task: RunningTask, call: Action, *, resumed: bool) -> list[ToolAction]:
    """Acquire the conversation, and return other turns' unsettled writes with the same tool and arguments as `call`.

    Raises:
        TurnQueuedError: Another turn goes first.
    """
    conversation, turn = await queue.acquire_turn(runtime, task, resumed=resumed)
    if call.effect == "read":
        return []
    return [
        unsettled_call
        for unsettled_call in await conversation.list_unsettled_calls(call.name)
        if unsettled_call.root != turn.key and unsettled_call.has_arguments(call.input)
    ]


async def _get_last_shown_time(
    runtime: Runtime, task: RunningTask, turn: Turn, last_exchange_key: str | None
) -> datetime:
    """Return the time up to which this transcript has been shown the conversation."""
    pinned_at = ConversationView.model_validate(task.record.history).as_of
    if turn.active_at == pinned_at or not last_exchange_key:
        return pinned_at
    last_exchange = await runtime.transcripts.get_exchange(last_exchange_key)
    return last_exchange.as_of or pinned_at


async def _remove_stale_steering(
    runtime: Runtime, conversation: Conversation, turn: Turn, messages: list[PromptMessage]
) -> list[PromptMessage]:
    """Join the queued turns whose goals are steering in `messages`, and drop the goals that have since run alone."""
    steering_texts = {message.values["text"] for message in messages if message.prompt == "steer"}
    if not steering_texts:
        return messages

    joined_goals: set[str] = set()
    stale_goals: set[str] = set()
    for offered_turn in await conversation.list_turns_offered_to(turn.key):
        goal = (await runtime.get_task(offered_turn.key)).record.goal
        if goal not in steering_texts:
            continue
        if await conversation.join_turn(offered_turn.key, turn.key):
            joined_goals.add(goal)
        else:
            stale_goals.add(goal)

    stale_goals -= joined_goals  # two turns can have the same goal
    return [message for message in messages if message.prompt != "steer" or message.values["text"] not in stale_goals]

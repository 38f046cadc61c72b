"""Reads a conversation's turns as user and assistant messages."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import temporalio.client

from perdure.client import stopped_tasks
from perdure.core.errors import PerdureError
from perdure.core.masking.placeholders import find_tags
from perdure.store.conversations import Conversation, ConversationId, Turn
from perdure.store.database import Database
from perdure.store.placeholders import PlaceholderStore
from perdure.store.tasks import TaskStore


@dataclass(frozen=True)
class Message:
    """A message of a conversation. A turn that has not ended has a user message and no assistant message.

    Args:
        role: "user" for the task's goal, or "assistant" for its answer.
        text: The goal or the answer.
        task_id: The id of the task that ran the turn.
        status: The status of the turn. It is "queued", "running" or "waiting" until the turn ends.
        at: The time at which the goal was sent, or at which the turn ended.
    """

    role: Literal["user", "assistant"]
    text: str
    task_id: str
    status: str
    at: datetime


async def list_messages(
    temporal: temporalio.client.Client, database: Database, conversation_id: ConversationId, max_turns: int | None
) -> list[Message]:
    """Return the messages of the latest `max_turns` turns, with masked values restored in the answers."""
    if not (conversation_id.user or conversation_id.agent):
        conversation_id = await _infer_owner_agent(database, conversation_id)
    conversation = await Conversation.resolve_id(database, conversation_id)
    turns = await conversation.list_turns(limit=max_turns)

    # The task of an open turn may have been terminated, in which case it could not record its end.
    task_store = TaskStore(database)
    open_tasks = await task_store.get_tasks([turn.key for turn in turns if turn.state])
    for task in open_tasks.values():
        await stopped_tasks.record_if_stopped(temporal, task_store, task)

    tasks_by_key = await task_store.get_tasks([turn.key for turn in turns if turn.state or find_tags(turn.answer)])
    messages = []
    for turn in turns:
        if record := tasks_by_key.get(turn.key):
            turn = turn.merge_task_outcome(record)
            turn = replace(turn, answer=await PlaceholderStore(database).reveal_secrets(record, turn.answer))
        messages += _convert_turn(turn)
    return messages


async def _infer_owner_agent(database: Database, conversation_id: ConversationId) -> ConversationId:
    """Fill in the agent of a conversation with no user, if exactly one agent has a conversation with that name."""
    owner_agents = await Conversation(database, conversation_id).list_owner_agents()
    if len(owner_agents) == 1:
        return replace(conversation_id, agent=owner_agents.pop())
    if owner_agents and None not in owner_agents:
        agent_names = ", ".join(sorted(map(str, owner_agents)))
        raise PerdureError(
            f"The agents {agent_names} each have a conversation {conversation_id.name!r} with no user. "
            "Name one with agent=."
        )
    return conversation_id


def _convert_turn(turn: Turn) -> list[Message]:
    user_message = Message("user", turn.goal, turn.task, turn.display_status, turn.sent_at)
    if turn.state:
        return [user_message]
    return [user_message, Message("assistant", turn.answer, turn.task, turn.status, turn.ended_at)]

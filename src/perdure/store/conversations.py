"""Conversations: their turns, the queue that lets one turn work at a time, and the summary of older turns."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal, Self

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store import last_turns
from perdure.store.actions import IN_EFFECT_STATUSES, UNSETTLED_STATUSES, ToolAction
from perdure.store.database import Database
from perdure.store.ledger import IS_WRITE, Ledger
from perdure.store.schema import IS_RUNNING_TURN, actions, summaries, tasks, turns
from perdure.store.tasks import TaskRecord

# A `waiting` turn waits for a person, a result or a timer, and does not block other turns.
# A `joined` turn was delivered to another turn as a steering message.
TurnState = Literal["queued", "working", "waiting", "joined"]


@dataclass(frozen=True)
class ConversationId:
    """Identifies a conversation. `agent` distinguishes the conversations that have no user."""

    tenant: str | None
    user: str | None
    name: str
    # The agent that owns a conversation with no user. A conversation of format 1 has no owner, so any agent can use it.
    agent: str | None = None

    @property
    def scope(self) -> str:
        """The hash that identifies this conversation in the turns and summaries tables."""
        return compute_digest(self.tenant, self.user, self.name, *filter(None, [self.agent]))


@dataclass(frozen=True)
class Turn:
    """One message of a conversation, and its answer."""

    key: str  # the key of its task
    task: str  # its task's id
    goal: str
    answer: str
    status: str
    state: TurnState | None  # None once it has ended
    sent_at: datetime
    active_at: datetime | None  # when it last began to work
    ended_at: datetime
    joined: str | None  # the key of the turn that was sent this one's goal as steering

    @property
    def display_status(self) -> str:
        """The turn's state while it is queued or waiting, and otherwise its status."""
        return self.state if self.state in ("queued", "waiting") else self.status

    def merge_task_outcome(self, task: TaskRecord | None) -> Self:
        """Return a copy with the outcome of `task`, or this turn if either has no outcome to merge.

        The row of a terminated turn stays open until another turn is enqueued behind it.
        """
        if not (self.state and task and task.ended_at):
            return self
        return replace(self, state=None, status=task.status, answer=task.answer or "", ended_at=task.ended_at)


@dataclass(frozen=True)
class ConversationSummary:
    """The summary of a conversation's turns, up to the turn `last_turn`."""

    text: str = ""
    last_turn: str = ""


_TURN_COLUMNS = [turns.c[turn_field.name] for turn_field in fields(Turn)]
_ID_COLUMNS = turns.c.tenant, turns.c.user, turns.c.conversation, turns.c.agent
_IS_OPEN = turns.c.state.is_not(None)
_SELECT_BY_KEY = sa.select(*_ID_COLUMNS, *_TURN_COLUMNS).where(turns.c.key == sa.bindparam("turn_key"))


class Conversation:
    """Reads and writes the turns and the summary of one conversation."""

    def __init__(self, database: Database, id: ConversationId) -> None:
        self._database = database
        self.id = id
        self._identity_values = {"tenant": id.tenant, "user": id.user, "conversation": id.name}
        self._identity_conditions = [turns.c[column] == value for column, value in self._identity_values.items()]
        self._turn_conditions = [*self._identity_conditions, turns.c.agent.is_(None) | (turns.c.agent == id.agent)]
        self._open_conditions = turns.c.scope == id.scope, _IS_OPEN

    @classmethod
    async def resolve_id(cls, database: Database, id: ConversationId) -> Self:
        """Return the conversation that a task with `id` belongs to. `id.agent` must be that task's agent."""
        if not id.user:
            owner_agents = await cls(database, id).list_owner_agents()
            if id.agent in owner_agents or None not in owner_agents:
                return cls(database, id)
        return cls(database, replace(id, agent=None))

    @classmethod
    async def load_for_task(cls, database: Database, task: TaskRecord) -> Self:
        """Return the conversation of `task`."""
        if conversation_and_turn := await cls.load_with_turn(database, task.key):
            return conversation_and_turn[0]
        conversation_id = ConversationId(task.tenant, task.user, task.conversation or "", task.agent)
        return await cls.resolve_id(database, conversation_id)

    @classmethod
    async def load_with_turn(cls, database: Database, key: str) -> tuple[Self, Turn] | None:
        """Return the turn `key` with its conversation, or None if it does not exist."""
        for row in await database.execute(_SELECT_BY_KEY, {"turn_key": key}):
            return cls(database, ConversationId(*row[: len(_ID_COLUMNS)])), Turn(*row[len(_ID_COLUMNS) :])
        return None

    @classmethod
    async def list_by_name(cls, database: Database, name: str) -> list[Self]:
        """Return up to ten conversations named `name`, of any owner. This scans the index of all turns."""
        query = sa.select(*_ID_COLUMNS).where(turns.c.conversation == name).distinct().limit(10)
        return [cls(database, ConversationId(*row)) for row in await database.execute(query)]

    @classmethod
    async def list_blocked_conversations(cls, database: Database, task_queues: Collection[str]) -> list[Self]:
        """Return the conversations in which a turn on one of `task_queues` waits for another turn."""
        blocked_conditions = _IS_OPEN, turns.c.state.in_(("queued", "joined")), tasks.c.key == turns.c.key
        query = sa.select(*_ID_COLUMNS).where(*blocked_conditions, tasks.c.task_queue.in_(task_queues)).distinct()
        return [cls(database, ConversationId(*row)) for row in await database.execute(query)]

    async def list_owner_agents(self) -> set[str | None]:
        """Return the agents that own a conversation with this tenant, user and name."""
        query = sa.select(turns.c.agent).where(*self._identity_conditions).distinct()
        return {agent for (agent,) in await self._database.execute(query)}

    async def enqueue_turn(self, key: str, task: str, goal: str, sent_at: datetime) -> None:
        """Insert a queued turn, unless the turn `key` exists."""
        queue_values = {"state": "queued", "sent_at": sent_at, "ended_at": sent_at, "answer": "", "status": "running"}
        insert = self._database.build_insert(turns).values(**self._build_row(key, task, goal), **queue_values)
        await self._database.execute(insert.on_conflict_do_nothing())

    async def try_start_turn(self, key: str) -> bool:
        """Try to move the turn `key` to the `working` state, and return whether it is in that state.

        An ended or waiting turn is queued first. A turn starts if it is the oldest in the queue and no other turn is
        working.
        """
        is_this_turn = turns.c.key == key
        other_turns = turns.alias("other")
        is_idle = turns.c.state.is_(None) | (turns.c.state == "waiting")
        requeue_values = {"state": "queued", "status": "running", "scope": self.id.scope}
        await self._database.execute(turns.update().where(is_this_turn, is_idle).values(requeue_values))
        is_earlier = sa.tuple_(other_turns.c.sent_at, other_turns.c.key) < sa.tuple_(turns.c.sent_at, turns.c.key)
        is_ahead = (other_turns.c.state == "working") | ((other_turns.c.state == "queued") & is_earlier)
        is_blocked = sa.exists().where(other_turns.c.scope == turns.c.scope, other_turns.c.state.is_not(None), is_ahead)
        start_update = turns.update().where(is_this_turn, turns.c.state == "queued", ~is_blocked)
        with suppress(sa.exc.IntegrityError):  # another turn started concurrently
            await self._database.execute(
                start_update.values(state="working", active_at=self._database.current_timestamp)
            )
        return bool(await self._find_turns(is_this_turn, turns.c.state == "working"))

    async def pause_turn(self, key: str, wait_keys: Collection[str]) -> None:
        """Mark the turn `key` as waiting, so that the next turn can start.

        The update is skipped if one of the waits in `wait_keys` has been decided, because the turn is about to
        continue.
        """
        has_decided_wait = sa.exists().where(actions.c.key.in_(wait_keys), actions.c.status != "pending")
        conditions = turns.c.key == key, turns.c.state.in_(("working", "queued")), ~has_decided_wait
        await self._database.execute(turns.update().where(*conditions).values(state="waiting"))

    async def offer_as_steering(self, key: str, host_key: str) -> bool:
        """Offer the queued turn `key` to the turn `host_key` as steering. Return False if it was already offered."""
        conditions = turns.c.key == key, turns.c.state == "queued", turns.c.joined.is_distinct_from(host_key)
        update = turns.update().where(*conditions).values(joined=host_key)
        return bool(await self._database.execute(update.returning(turns.c.key)))

    async def join_turn(self, key: str, host_key: str) -> bool:
        """Make the turn `key` share the result of the turn `host_key`, whose model is about to receive its goal.

        Return False if the turn has already run separately.
        """
        offer_conditions = turns.c.key == key, turns.c.joined == host_key, turns.c.state.in_(("queued", "joined"))
        update = turns.update().where(*offer_conditions, turns.c.active_at.is_(None)).values(state="joined")
        return bool(await self._database.execute(update.returning(turns.c.key)))

    async def end_turn(self, key: str, task: str, goal: str, answer: str, status: str) -> None:
        """Record the outcome of the turn `key`, replacing an outcome from before a reset.

        A turn of format 1 has no row until this call inserts it.
        """
        has_writes = sa.exists().where(actions.c.root == key, IS_WRITE)
        final_values: dict[str, Any] = {"answer": answer, "status": status, "state": None, "has_writes": has_writes}
        final_values["superseded"] = None
        ended_at = get_utc_now()
        row = self._build_row(key, task, goal)
        insert = self._database.build_insert(turns).values(**row, **final_values, sent_at=ended_at, ended_at=ended_at)
        final_values["ended_at"] = sa.case((_IS_OPEN, insert.excluded.ended_at), else_=turns.c.ended_at)
        await self._database.execute(insert.on_conflict_do_update(index_elements=["key"], set_=final_values))
        await self._database.execute(last_turns.build_mark_superseded(*self._identity_conditions))

    async def delete_turn(self, key: str) -> None:
        """Delete the turn `key`, and recompute the conversation's last turn."""
        await self._database.execute(turns.delete().where(turns.c.key == key))
        await self._database.execute(last_turns.build_unmark_superseded(*self._identity_conditions))

    async def list_turns(self, *, limit: int | None = None) -> list[Turn]:
        """Return the last `limit` turns, in the order in which they were sent."""
        return await self._find_turns(*self._turn_conditions, limit=limit)

    async def list_open_turns(self) -> list[Turn]:
        """Return the turns that have not ended."""
        return await self._find_turns(*self._open_conditions)

    async def list_turns_offered_to(self, host_key: str) -> list[Turn]:
        """Return the turns that were offered to the turn `host_key` as steering."""
        return await self._find_turns(*self._turn_conditions, turns.c.joined == host_key)

    async def list_unsummarised_turns(self, *, limit: int | None = None) -> list[Turn]:
        """Return the turns that have run and are not in the summary, excluding those that only joined another."""
        has_run = turns.c.active_at.is_not(None) | (turns.c.state.is_(None) & turns.c.joined.is_(None))
        return await self._find_turns(*self._turn_conditions, ~turns.c.summarised, has_run, limit=limit)

    async def list_turns_active_since(self, since: datetime, *, limit: int) -> list[Turn]:
        """Return at most `limit` turns that were active after `since`."""
        return await self._find_turns(*self._turn_conditions, turns.c.active_at > since, limit=limit)

    async def list_unrecorded_turn_keys(self) -> list[str]:
        """Return the keys of the running tasks of format 1, whose turns have no row until they end."""
        owner_conditions = [tasks.c[column] == value for column, value in self._identity_values.items()]
        agent_conditions = [tasks.c.agent == self.id.agent] if self.id.agent else []
        format_1_conditions = tasks.c.history.is_(None), tasks.c.trial.is_(None)
        query = (
            sa.select(tasks.c.key)
            .where(IS_RUNNING_TURN, *owner_conditions, *agent_conditions, *format_1_conditions)
            .order_by(tasks.c.started_at)
        )
        return [key for (key,) in await self._database.execute(query)]

    async def get_placeholder_salt(self, turn_keys: Collection[str]) -> str | None:
        """Return the placeholder salt of the turns with `turn_keys`, or None if they have none."""
        query = sa.select(tasks.c.salt).where(tasks.c.key.in_(turn_keys), tasks.c.salt.is_not(None)).limit(1)
        return next((salt for (salt,) in await self._database.execute(query)), None)

    async def list_writes(self, *, until: datetime, limit: int) -> list[ToolAction]:
        """Return the writes of the turns that were sent by `until`, including undone writes."""
        turn_key_query = self.select_turn_keys(until=until).where(turns.c.has_writes.is_not(False))
        write_conditions = IS_WRITE, actions.c.status.in_((*IN_EFFECT_STATUSES, "undone"))
        return await Ledger(self._database).find_actions(
            actions.c.root.in_(turn_key_query), *write_conditions, limit=limit
        )

    def select_turn_keys(self, *, until: datetime) -> sa.Select[str]:
        """Return a query for the keys of the turns that were sent by `until`."""
        return sa.select(turns.c.key).where(*self._turn_conditions, turns.c.sent_at <= until)

    async def list_unsettled_calls(self, tool: str) -> list[ToolAction]:
        """Return the writes of `tool` that are pending, executing or deferred, or have an unknown outcome."""
        turn_key_query = sa.select(turns.c.key).where(
            *self._turn_conditions, _IS_OPEN | turns.c.has_writes.is_not(False)
        )
        is_in_conversation = actions.c.root.in_(turn_key_query) | actions.c.root.in_(
            await self.list_unrecorded_turn_keys()
        )
        call_conditions = IS_WRITE, actions.c.name == tool, actions.c.status.in_(("pending", *UNSETTLED_STATUSES))
        return await Ledger(self._database).find_actions(is_in_conversation, *call_conditions)

    async def has_turn(self, key: str) -> bool:
        """Return whether the conversation has the turn `key`."""
        return bool(await self._find_turns(*self._turn_conditions, turns.c.key == key))

    async def get_summary(self) -> ConversationSummary:
        """Return the conversation's summary, which is empty if none is stored."""
        query = sa.select(summaries.c.text, summaries.c.last_turn).where(summaries.c.key == self.id.scope)
        return next((ConversationSummary(*row) for row in await self._database.execute(query)), ConversationSummary())

    async def save_summary(self, keys: Sequence[str], text: str, previous_last_turn: str) -> None:
        """Store `text` as the summary, and mark the turns with `keys` as summarised.

        This is a compare-and-set: nothing changes unless the stored summary ends at `previous_last_turn`.
        """
        summary_values = {"text": text, "last_turn": keys[-1]}
        insert = self._database.build_insert(summaries).values(
            key=self.id.scope, **self._identity_values, **summary_values
        )
        upsert = insert.on_conflict_do_update(
            index_elements=["key"], set_=summary_values, where=summaries.c.last_turn == previous_last_turn
        )
        turn_update = turns.update().where(turns.c.key.in_(keys), ~turns.c.summarised).values(summarised=True)

        async def run_transaction(connection: AsyncConnection) -> None:
            upserted_rows = (await connection.execute(upsert.returning(summaries.c.key))).all()
            # A missing turn was deleted by `forget`, so its content must not be stored in a summary.
            if not upserted_rows or (await connection.execute(turn_update)).rowcount != len(keys):
                await connection.rollback()

        await self._database.run_in_transaction(run_transaction)

    def _build_row(self, key: str, task: str, goal: str) -> dict[str, str | None]:
        return {
            "key": key,
            "task": task,
            "goal": goal,
            **self._identity_values,
            "agent": self.id.agent,
            "scope": self.id.scope,
        }

    async def _find_turns(self, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[Turn]:
        query = (
            sa.select(*_TURN_COLUMNS)
            .where(*conditions)
            .order_by(turns.c.sent_at.desc(), turns.c.key.desc())
            .limit(limit)
        )
        return [Turn(*row) for row in reversed(await self._database.execute(query))]

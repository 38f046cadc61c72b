"""The ledger: one row for each model call, tool call, check and human decision."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from itertools import batched
from typing import Any, overload

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from perdure.core.payloads.base import ActionStatus
from perdure.core.payloads.contract import Response
from perdure.core.payloads.names import IGNORED, LATE_OUTCOME, SHORT_ID_CHARS
from perdure.core.utils.clock import get_utc_now
from perdure.store import business_keys, root_columns
from perdure.store.actions import (
    ACTION_CLASSES,
    FINISHED_STATUSES,
    IN_EFFECT_STATUSES,
    TOOL_ERROR_KINDS,
    UNSETTLED_STATUSES,
    Action,
    CallAction,
    CheckAction,
    MessageAction,
    ModelAction,
    NoteAction,
    ToolAction,
    UndoAction,
    WaitAction,
)
from perdure.store.business_keys import ClaimConflictError
from perdure.store.database import Database, StatementParameters
from perdure.store.schema import actions, tasks, watched_tasks
from perdure.store.states import MiddlewareState
from perdure.store.tasks import TaskRecord, TaskStore

_BATCH_SIZE = 200
COMMIT_ORDER_MARGIN = timedelta(seconds=2)  # rows commit a little out of the order of their `updated_at`
IS_WRITE = (actions.c.kind == "tool") & (actions.c.effect != "read")
# A wait for the outcome of a write that its task no longer awaits. It can outlive the task.
IS_LATE_WAIT = actions.c.path.startswith(f"{LATE_OUTCOME}.")
_COLUMNS = [column for column in actions.c if column.key not in (*root_columns.RootColumns._fields, "write_count")]
_COLUMN_KEYS = [column.key for column in _COLUMNS]


def _get_error_kind(status: str, output: Any) -> str | None:
    return output["error"] if status == "failed" and isinstance(output, dict) else None


def _parse_actions(rows: Sequence[sa.Row[*tuple[Any, ...]]]) -> list[Any]:
    """Convert `rows` to instances of `ACTION_CLASSES`. An unknown kind from a newer release becomes an `Action`."""
    return [ACTION_CLASSES.get(row.kind, Action)(**dict(zip(_COLUMN_KEYS, row, strict=True))) for row in rows]


def _match_own_actions(task: TaskRecord) -> sa.ColumnElement[bool]:
    """Return the condition for the actions of `task` itself. It includes `root`, which is the indexed column."""
    return (actions.c.root == task.root) & (actions.c.task == task.key)


def _match_path_prefix(path: str) -> sa.ColumnElement[bool]:
    return actions.c.path.startswith(path, autoescape=True)


def _match_kinds(*kinds: type[Action]) -> sa.ColumnElement[bool]:
    return actions.c.kind.in_([action_class.kind for action_class in kinds])


class Ledger:
    """Reads and writes actions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        insert = database.build_insert(actions).values(updated_at=database.current_timestamp)
        self.insert_statement = insert.on_conflict_do_nothing().returning(actions.c.key)
        self._insert_with_root_columns = self.insert_statement.values(root_columns.INSERT_VALUES._asdict())
        self._select_by_key = sa.select(*_COLUMNS).where(actions.c.key == sa.bindparam("action_key"))
        # Called when an action ends.
        # Only the writer whose statement finished the action calls it, so a retry or a reset does not.
        self.on_end: Callable[[Action], Awaitable[None]] | None = None

    async def notify_if_finished[A: Action](self, action: A) -> A:
        """Call `on_end` if `action` has finished. Only the writer that has just set its status calls this.

        An undone action is not reported, because its undo is.
        """
        if self.on_end and action.is_finished and action.status != "undone" and not action.awaits_middleware:
            await self.on_end(action)
        return action

    async def record_action[A: Action](self, action: A, *, business_keys: Sequence[str] = ()) -> A:
        """Insert `action` and return it. If its key exists, return the stored action instead.

        If the insert succeeds, it acquires `business_keys` in the same transaction.

        Raises:
            ClaimConflictError: Another call holds one of `business_keys`, or is an equal write with the same index.
        """
        action.updated_at = get_utc_now()
        action.error = _get_error_kind(action.status, action.output)
        if action.is_finished:
            action.ended_at = action.updated_at
        insert = self.insert_statement
        row = vars(action)
        if root_columns.should_copy_root_columns(action):
            insert = self._insert_with_root_columns
            row = row | {"root_key": action.root}
        if await self._execute_write(insert, row, action.key, business_keys):
            return await self.notify_if_finished(action)
        if action.write_index is not None and not await self.filter_existing_keys([action.key]):
            raise ClaimConflictError
        return await self.require_action(action.key, type(action))

    async def update_action(
        self, key: str, *conditions: sa.ColumnElement[bool], business_keys: Sequence[str] = (), **values: Any
    ) -> Any:
        """Compare and set, and return the current action, changed or not. See `record_action` for `business_keys`."""
        if "status" in values:
            values["error"] = _get_error_kind(values["status"], values.get("output"))
        if values.get("status") in FINISHED_STATUSES:
            values.setdefault("ended_at", get_utc_now())
        update = self._build_update(actions.c.key == key, *conditions, **values)
        rows = await self._execute_write(update, None, key, business_keys)
        if not rows:
            return await self.require_action(key)
        [updated_action] = _parse_actions(rows)
        return await self.notify_if_finished(updated_action) if "status" in values else updated_action

    async def update_actions(self, *conditions: sa.ColumnElement[bool], **values: Any) -> list[Action]:
        """Update the matching actions, and return them."""
        updated_actions = _parse_actions(await self._database.execute(self._build_update(*conditions, **values)))
        return (
            [await self.notify_if_finished(action) for action in updated_actions]
            if "status" in values
            else updated_actions
        )

    async def record_votes(self, wait: WaitAction, votes: Sequence[Response], decision: Response | None) -> WaitAction:
        """Record `votes`, and `decision` if there is one. A decided wait is not changed."""
        stored_votes = list((wait.message or {}).get("votes", ()))
        for response in [*votes[len(stored_votes) :], *filter(None, [decision])]:
            stored_votes.append(
                {name: value for name, value in asdict(response).items() if name != "id"}
                | {"at": get_utc_now().isoformat()}
            )
        # Each vote increments `attempts`, so that watchers detect the change.
        values: dict[str, Any] = {"message": (wait.message or {}) | {"votes": stored_votes}, "attempts": len(votes) + 1}
        if decision:
            # The text of `complete` is the call's result, which middleware may withhold from the model.
            text = None if decision.decision == "complete" else decision.text
            final_response = Response(decision.id, decision.decision, text, decision.by)
            values |= {"status": "succeeded", "output": asdict(final_response), "decided_by": decision.by}
        has_new_vote = sa.true() if decision else actions.c.attempts <= len(votes)
        updated_wait: WaitAction = await self.update_action(
            wait.key, actions.c.status != "succeeded", has_new_vote, **values
        )
        return updated_wait

    async def set_waiting(self, key: str, *, waiting: bool) -> WaitAction:
        """Reopen the wait `key` if `waiting` is true, and otherwise withdraw it. A decided wait is not changed."""
        status = "pending" if waiting else "cancelled"
        wait: WaitAction = await self.update_action(key, actions.c.status.not_in(("succeeded", status)), status=status)
        return wait

    async def cancel_pending(self, task: TaskRecord) -> list[Action]:
        """Cancel the pending actions of `task` and its members, except waits for late outcomes."""
        is_own_wait = (actions.c.status == "pending") & ~IS_LATE_WAIT
        return await self.update_actions(TaskStore.match_subtree_actions(task), is_own_wait, status="cancelled")

    async def insert_without_notifying(self, new_actions: Sequence[Action]) -> None:
        """Insert those of `new_actions` that do not exist, without calling `on_end`."""
        insert = self._database.build_insert(actions).values(updated_at=self._database.current_timestamp)
        for batch in batched(new_actions, _BATCH_SIZE, strict=False):
            await self._database.execute(insert.on_conflict_do_nothing(), [vars(action) for action in batch])

    async def get_action(self, key: str) -> Action | None:
        """Return the action `key`, or None."""
        return next(iter(_parse_actions(await self._database.execute(self._select_by_key, {"action_key": key}))), None)

    @overload
    async def require_action(self, key: str) -> Action: ...
    @overload
    async def require_action[A: Action](self, key: str, kind: type[A]) -> A: ...
    async def require_action(self, key: str, kind: type[Action] = Action) -> Action:
        """Return the action `key`, or raise `LookupError`."""
        if isinstance(action := await self.get_action(key), kind):
            return action
        raise LookupError(f"action {key} has been deleted from the ledger")

    async def get_actions(self, keys: Collection[str]) -> dict[str, Action]:
        """Return the existing actions among `keys`, by key."""
        return {action.key: action for action in await self.find_actions(actions.c.key.in_(keys))} if keys else {}

    async def find_actions(self, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[Any]:
        """Return the newest `limit` matching actions, oldest first. Other packages use the named queries instead."""
        query = sa.select(*_COLUMNS).where(*conditions).order_by(actions.c.started_at.desc(), actions.c.path.desc())
        return _parse_actions(await self._database.execute(query.limit(limit)))[::-1]

    async def list_tree_actions(self, roots: Collection[str]) -> list[Action]:
        """Return the actions in the trees of `roots`."""
        return await self.find_actions(actions.c.root.in_(roots))

    async def list_subtree_actions(self, task: TaskRecord) -> list[Action]:
        """Return the actions of `task` and its members."""
        return await self.find_actions(TaskStore.match_subtree_actions(task))

    async def get_action_at_path(self, task: TaskRecord, path: str, *kinds: type[Action]) -> Action | None:
        """Return the newest action of `task` that is at `path` and has one of `kinds`, or None."""
        matches = await self.find_actions(
            _match_own_actions(task), actions.c.path == path, _match_kinds(*kinds), limit=1
        )
        return next(iter(matches), None)

    async def filter_existing_keys(self, keys: Collection[str]) -> set[str]:
        """Return those `keys` that have an action."""
        return set(await self._get_change_stamps(actions.c.key.in_(keys))) if keys else set()

    async def list_trace_actions(
        self, task: TaskRecord, path: str, notes: Collection[str], *, limit: int
    ) -> list[Action]:
        """Return the tool calls, checks, waits and messages under `path`, and the notes named in `notes`."""
        is_traced = _match_kinds(ToolAction, CheckAction, WaitAction, MessageAction) | (
            _match_kinds(NoteAction) & actions.c.name.in_(notes)
        )
        return await self.find_actions(_match_own_actions(task), _match_path_prefix(path), is_traced, limit=limit)

    async def list_handoff_actions(self, task: TaskRecord, *, limit: int) -> list[Action]:
        """Return the subtree's tool calls, checks and notes, and its model calls that have reasoning or a purpose."""
        is_included = _match_kinds(CheckAction, ToolAction) | (_match_kinds(ModelAction) & actions.c.input.is_not(None))
        is_included |= _match_kinds(NoteAction) & (actions.c.name != IGNORED)
        return await self.find_actions(TaskStore.match_subtree_actions(task), is_included, limit=limit)

    async def list_model_and_tool_calls(self, roots: Collection[str], *, limit: int) -> list[Action]:
        """Return the model calls and tool calls in the trees of `roots`."""
        return await self.find_actions(actions.c.root.in_(roots), _match_kinds(ModelAction, ToolAction), limit=limit)

    async def list_failed_model_calls(self, task: TaskRecord, path: str) -> list[ModelAction]:
        """Return the billed attempts at the step `path` that produced no reply."""
        return await self.find_actions(
            _match_own_actions(task), actions.c.path == path, _match_kinds(ModelAction), actions.c.status == "failed"
        )

    async def list_tool_calls(
        self, task: TaskRecord, tool: str | None = None, *, limit: int | None = None
    ) -> list[ToolAction]:
        """Return the tool calls of `task` and its members, filtered by `tool` if it is given."""
        name_filter = [actions.c.name == tool] if tool else []
        return await self.find_actions(
            TaskStore.match_subtree_actions(task), _match_kinds(ToolAction), *name_filter, limit=limit
        )

    async def list_retries(self, call: ToolAction) -> list[ToolAction]:
        """Return the tool calls that retry `call`."""
        return await self.find_actions(
            actions.c.root == call.root, _match_kinds(ToolAction), actions.c.parent == call.key
        )

    async def list_unknown_outcomes(self, task: TaskRecord) -> list[CallAction]:
        """Return the actions of `task` whose outcome is unknown."""
        return await self.find_actions(_match_own_actions(task), actions.c.status == "unknown")

    async def list_unfinished_or_undoable_calls(self, roots: Collection[str]) -> list[ToolAction]:
        """Return the calls in the trees of `roots` that may still need their tool's code."""
        is_in_effect = IS_WRITE & (actions.c.status == "succeeded")
        is_unfinished = _match_kinds(ToolAction) & actions.c.status.in_(("pending", *UNSETTLED_STATUSES))
        return await self.find_actions(actions.c.root.in_(roots), is_in_effect | is_unfinished)

    async def list_writes_in_effect(self, task: TaskRecord, *, limit: int | None = None) -> list[ToolAction]:
        """Return the writes of `task` and its members that are or may be in effect."""
        return await self.find_actions(
            TaskStore.match_subtree_actions(task), IS_WRITE, actions.c.status.in_(IN_EFFECT_STATUSES), limit=limit
        )

    async def list_writes_under_path(self, task: TaskRecord, path: str, *, limit: int) -> list[ToolAction]:
        """Return the writes of `task` under `path` that are or may be in effect."""
        return await self.find_actions(
            _match_own_actions(task),
            _match_path_prefix(path),
            IS_WRITE,
            actions.c.status.in_(IN_EFFECT_STATUSES),
            limit=limit,
        )

    async def list_tree_writes(self, roots: Collection[str], *, limit: int) -> list[ToolAction]:
        """Return the writes in the trees of `roots` that are or may be in effect, or were undone."""
        write_conditions = IS_WRITE, actions.c.status.in_((*IN_EFFECT_STATUSES, "undone"))
        return await self.find_actions(actions.c.root.in_(roots), *write_conditions, limit=limit) if roots else []

    async def list_failed_undos(self, root: str) -> list[UndoAction]:
        """Return the failed and cancelled undos in the tree of `root`."""
        return await self.find_actions(
            actions.c.root == root, _match_kinds(UndoAction), actions.c.status.in_(("failed", "cancelled"))
        )

    async def list_waits(
        self, roots: Collection[str], *, include_decided: bool = False, include_withdrawn: bool = False
    ) -> list[WaitAction]:
        """Return the open waits in the trees of `roots`, and optionally the decided and the withdrawn waits."""
        included_statuses = {"pending": True, "succeeded": include_decided, "cancelled": include_withdrawn}
        wait_conditions = (
            _match_kinds(WaitAction),
            actions.c.status.in_([status for status, is_included in included_statuses.items() if is_included]),
        )
        return await self.find_actions(actions.c.root.in_(roots), *wait_conditions) if roots else []

    async def list_waits_for_calls(self, calls: Sequence[Action]) -> list[WaitAction]:
        """Return the waits for `calls`, with any status."""
        waits: list[WaitAction] = []
        for roots in batched({call.root for call in calls}, _BATCH_SIZE, strict=False):
            waits += await self.find_actions(actions.c.root.in_(roots), _match_kinds(WaitAction))
        call_keys = {call.key for call in calls}
        return [wait for wait in waits if wait.parent in call_keys]

    async def list_sleeping_calls(self, root: str) -> list[ToolAction]:
        """Return the calls in the tree of `root` that are sleeping."""
        pending_calls = await self.find_actions(
            actions.c.root == root, _match_kinds(ToolAction), actions.c.status == "pending"
        )
        return [call for call in pending_calls if call.is_sleeping]

    async def list_notes(self, task: TaskRecord, name: str, *, limit: int | None = None) -> list[NoteAction]:
        """Return the notes of `task` that have `name`."""
        return await self.find_actions(
            _match_own_actions(task), _match_kinds(NoteAction), actions.c.name == name, limit=limit
        )

    async def list_member_notes(self, root: TaskRecord, name: str, *, limit: int) -> list[NoteAction]:
        """Return the notes of the members of `root` that have `name`."""
        member_conditions = actions.c.root == root.key, actions.c.task != root.key
        return await self.find_actions(
            *member_conditions, _match_kinds(NoteAction), actions.c.name == name, actions.c.path == name, limit=limit
        )

    async def count_notes(self, task: TaskRecord, name: str) -> Counter[ActionStatus]:
        """Count the notes of `task` that have `name`, by status."""
        query = sa.select(actions.c.status, sa.func.count()).group_by(actions.c.status)
        rows = await self._database.execute(
            query.where(_match_own_actions(task), _match_kinds(NoteAction), actions.c.name == name)
        )
        return Counter({row[0]: row[1] for row in rows})

    async def list_agent_notes(
        self, agent: str, name: str, tenants: Sequence[str | None] | None, *, since: datetime | None = None, limit: int
    ) -> list[NoteAction]:
        """Return the notes named `name` from the tasks of `agent` in `tenants`, or in every tenant if that is None."""
        conditions: list[sa.ColumnElement[bool]] = [
            sa.exists().where(tasks.c.key == actions.c.task, tasks.c.agent == agent)
        ]
        conditions += [] if tenants is None else [sa.or_(*(actions.c.tenant == tenant for tenant in tenants))]
        conditions += [actions.c.started_at > since] if since else []
        return await self.find_actions(_match_kinds(NoteAction), actions.c.name == name, *conditions, limit=limit)

    async def list_inbox_messages(self, inbox: str) -> list[Action]:
        """Return all messages in `inbox`."""
        return await self.find_actions(actions.c.inbox == inbox)

    async def list_unread_messages(self, inbox: str) -> list[MessageAction]:
        """Return the unread messages in `inbox`."""
        return await self.find_actions(actions.c.inbox == inbox, actions.c.status == "unread")

    async def mark_read(self, reader_key: str, shown_actions: Iterable[Action]) -> None:
        """Mark the unread messages among `shown_actions` as read by the task `reader_key`."""
        if keys := [action.key for action in shown_actions if action.status == "unread"]:
            await self.update_actions(
                actions.c.key.in_(keys), actions.c.status == "unread", status="read", owner=reader_key
            )

    async def mark_processed(self, reader_key: str, inbox: str) -> None:
        """Mark as processed the messages sent to the task `reader_key`, and those that it read from `inbox`."""
        is_for_reader = (actions.c.inbox == reader_key) | ((actions.c.inbox == inbox) & (actions.c.owner == reader_key))
        await self.update_actions(is_for_reader, actions.c.status != "processed", status="processed")

    async def get_subtree_changes(
        self, task: TaskRecord, since: datetime
    ) -> dict[str, tuple[ActionStatus, int, datetime]]:
        """Return `_get_change_stamps` for the subtree's actions that changed after `since` and are not withheld."""
        has_tool_text = actions.c.status.in_(("succeeded", "unknown")) | actions.c.error.in_(TOOL_ERROR_KINDS)
        is_visible = ((actions.c.middleware_state == MiddlewareState.PENDING) & has_tool_text).is_not(True)
        return await self._get_change_stamps(
            TaskStore.match_subtree_actions(task), actions.c.updated_at >= since, is_visible
        )

    async def find_by_key_prefix(self, prefix: str) -> list[Action]:
        """Return up to ten actions of any task whose key starts with `prefix`, of at least `SHORT_ID_CHARS`."""
        if not re.fullmatch(rf"[0-9a-f]{{{SHORT_ID_CHARS},}}", prefix):
            return []
        return await self.find_actions(actions.c.key.between(prefix.ljust(32, "0"), prefix.ljust(32, "f")), limit=10)

    async def _get_change_stamps(
        self, *conditions: sa.ColumnElement[bool]
    ) -> dict[str, tuple[ActionStatus, int, datetime]]:
        """Return the status, attempts and `updated_at` of the matching actions, by key and in update order.

        This detects changed actions without reading or decrypting their content.
        """
        query = sa.select(actions.c.key, actions.c.status, actions.c.attempts, actions.c.updated_at).where(*conditions)
        rows = await self._database.execute(query.order_by(actions.c.updated_at, actions.c.started_at))
        return {key: (status, attempts, updated_at) for key, status, attempts, updated_at in rows}

    async def get_watched_changes(self, since: datetime) -> set[tuple[str, str, str, int, datetime]]:
        """Return the root, key, status, attempts and `updated_at` of watched actions that changed after `since`."""
        columns = actions.c.root, actions.c.key, actions.c.status, actions.c.attempts, actions.c.updated_at
        query = sa.select(*columns).where(
            actions.c.root.in_(sa.select(watched_tasks.c.root)), actions.c.updated_at >= since
        )
        return {
            (root, key, status, attempts, updated_at)
            for root, key, status, attempts, updated_at in await self._database.execute(query)
        }

    async def find_in_tree_by_key_prefix(self, root: str, prefix: str) -> list[Action]:
        """Return up to two actions in the tree of `root` whose key, or original's key, starts with `prefix`."""
        if not (prefix.isascii() and prefix.isalnum()):
            return []
        name_filter = actions.c.key.startswith(prefix) | actions.c.reused.startswith(prefix)
        return await self.find_actions(actions.c.root == root, name_filter, limit=2)

    async def load_exchange_chain(self, first_key: str, head_key: str, count: int) -> dict[str, tuple[str | None, Any]]:
        """Return the parent and message of `first_key`, and of the `count` actions that end at `head_key`."""
        head_query = sa.select(actions.c.key, actions.c.parent, sa.literal_column("1", sa.Integer).label("n"))
        chain = head_query.where(actions.c.key == head_key).cte("walk", recursive=True)
        parent_query = sa.select(actions.c.key, actions.c.parent, chain.c.n + 1)
        chain = chain.union_all(parent_query.where(actions.c.key == chain.c.parent, chain.c.n < count))
        keys = sa.union_all(sa.select(chain.c.key), sa.select(sa.literal(first_key, sa.Text)))
        query = sa.select(actions.c.key, actions.c.parent, actions.c.message).where(actions.c.key.in_(keys))
        return {key: (parent, message) for key, parent, message in await self._database.execute(query)}

    def _build_update(self, *conditions: sa.ColumnElement[bool], **values: Any) -> sa.Executable:
        update = sa.update(actions).where(*conditions).values(updated_at=self._database.current_timestamp, **values)
        return update.returning(*_COLUMNS)

    async def _execute_write(
        self, statement: sa.Executable, params: StatementParameters, action_key: str, keys: Sequence[str]
    ) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Execute `statement`. If it writes a row, acquire the business `keys` in the same transaction."""

        def acquire_keys(connection: sa.Connection) -> None:
            business_keys.acquire_keys(self._database, connection, keys, action_key)

        async def run_transaction(connection: AsyncConnection) -> Sequence[sa.Row[*tuple[Any, ...]]]:
            if rows := (await connection.execute(statement, params)).all():
                await connection.run_sync(acquire_keys)
            return rows

        try:
            if keys:
                return await self._database.run_in_transaction(run_transaction)
            return await self._database.execute(statement, params)
        except sa.exc.IntegrityError as error:
            if "write_index" in str(error.orig):
                raise ClaimConflictError from None
            raise

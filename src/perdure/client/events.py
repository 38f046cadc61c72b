"""Streams the changes of a task tree from the database, in any process, and resumes a stream from a cursor.

There are two sources. The ledger has the recorded actions. A draft has the partial text of a model call in progress.
"""

import asyncio
import base64
import json
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import batched
from typing import Any, Literal, NamedTuple, Self

from temporalio.client import Client

from perdure.client import connection
from perdure.client.poller import DRAFTS_QUERY_KEY, Poller, SharedPoller, TreeSubscription
from perdure.core.errors import PerdureError
from perdure.core.masking.placeholders import find_tags, truncate_at_placeholder
from perdure.core.payloads.contract import Pending, TaskResult
from perdure.core.payloads.files import FileInfo
from perdure.core.payloads.names import RELEASED, SHORT_ID_CHARS
from perdure.core.utils.text import compute_digest, make_preview
from perdure.store.actions import Action, CallAction, ModelAction, NoteAction, WaitAction
from perdure.store.database import Database
from perdure.store.drafts import Draft, DraftReader
from perdure.store.ledger import COMMIT_ORDER_MARGIN, Ledger
from perdure.store.placeholders import PlaceholderStore
from perdure.store.tasks import TaskRecord, TaskStore

# A task whose workflow history is longer than this has already written its database record.
_MAX_HISTORY_LENGTH_BEFORE_START = 12
_INITIAL_START_POLL_SECONDS = 0.02
_MAX_START_POLL_SECONDS = 1
_ACTION_BATCH_SIZE = 200
_MAX_CURSOR_BYTES = 1_000_000
_MIN_TIMESTAMP = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Event:
    """An event of a task, as `TaskHandle.events` yields it.

    Args:
        kind: "text" appends `text` to the model call `id`, and "reset" discards all earlier text of that call. "tool"
            reports a tool call's new status, "pending" a request that the task waits for, and "done" the task's end.
        text: The new text, the tool's result, the text of the request, or the answer.
        id: The id of the model call, the tool call or the pending request.
        tool: The name of the tool.
        arguments: The arguments of the tool call.
        status: The status of the tool call, or the final status of the task.
        pending: The request, in a "pending" event.
        result: The task's result, in a "done" event. It is None if the task failed or was cancelled.
        agent: The agent that caused the event.
        task_id: The id of the task or team member that caused the event.
        cursor: Pass this as `after` to resume the stream at the next event.
        files: The files in the tool's result.
    """

    kind: Literal["text", "tool", "pending", "reset", "done"]
    text: str = ""
    id: str | None = None
    tool: str | None = None
    arguments: Any = None
    status: str | None = None
    pending: Pending | None = None
    result: TaskResult | None = None
    agent: str | None = None
    task_id: str | None = None
    cursor: str = ""
    files: list[FileInfo] = field(default_factory=list)


@dataclass(frozen=True)
class LedgerChange:
    """A new or updated `action`, additional `text` of a model call, or a `reset` of that call's text."""

    key: str
    task: str
    action: Action | None = None
    text: str = ""
    reset: bool = False


class _TextProgress(NamedTuple):
    """How much text of one model call has been delivered. Cursors store the fields in this order."""

    task_key: str
    length: int
    checksum: str
    attempt: str

    def is_prefix_of(self, text: str) -> bool:
        return _compute_checksum(text[: self.length]) == self.checksum


@dataclass
class StreamPosition:
    """Records which changes a subscriber has received. An event's cursor is the encoded position."""

    # The update time of the newest delivered action.
    since: datetime = _MIN_TIMESTAMP
    # The update time by fingerprint of each delivered action state that is recent enough to be read again.
    delivered_states: dict[str, datetime] = field(default_factory=dict)
    # The delivered text of each model call in progress, by action key.
    text_progress: dict[str, _TextProgress] = field(default_factory=dict)

    def mark_delivered(self, fingerprint: str, updated_at: datetime) -> None:
        """Advance past an action state, and drop the fingerprints that no later query can return."""
        self.since = max(self.since, updated_at)
        self.delivered_states[fingerprint] = updated_at
        cutoff = self.since - COMMIT_ORDER_MARGIN
        while True:
            oldest_fingerprint = next(iter(self.delivered_states))
            if oldest_fingerprint == fingerprint or self.delivered_states[oldest_fingerprint] >= cutoff:
                return
            del self.delivered_states[oldest_fingerprint]

    @property
    def cursor(self) -> str:
        """The position as an opaque, URL-safe string."""
        return _encode_cursor(self.since, tuple(self.delivered_states), tuple(self.text_progress.items()))

    @classmethod
    def from_cursor(cls, cursor: str | None) -> Self:
        """Decode `cursor`, which is untrusted input. An empty cursor is the start of the task."""
        if not cursor:
            return cls()
        try:
            body = zlib.decompressobj().decompress(base64.urlsafe_b64decode(cursor + "=="), _MAX_CURSOR_BYTES)
            timestamp, fingerprints, progress_rows = json.loads(body)
            since = datetime.fromisoformat(timestamp).astimezone(UTC)
            text_progress = {
                key: _TextProgress(str(task_key), int(length), str(checksum), str(attempt))
                for key, (task_key, length, checksum, attempt) in progress_rows.items()
            }
            return cls(max(since, _MIN_TIMESTAMP), dict.fromkeys(fingerprints, since), text_progress)
        except ValueError, TypeError, AttributeError, OverflowError, RecursionError, zlib.error:
            preview = make_preview(repr(cursor), 40)
            raise PerdureError(f"{preview} is not an event's cursor. Omit `after` to start again.") from None


def create_event(change: LedgerChange) -> Event | None:
    """Convert `change` to a public event. Return None for a change that subscribers do not receive."""
    short_id = change.key[:SHORT_ID_CHARS]
    if change.reset or change.text:
        return Event("reset" if change.reset else "text", change.text, short_id)

    match change.action:
        case CallAction() as call if call.status != "pending":
            return Event("tool", call.text, short_id, call.name, call.input, call.status, files=call.files)
        case WaitAction(status="pending", pending=pending):
            return Event("pending", pending.text, pending.id, pending.tool, pending.arguments, pending=pending)
    return None


def get_visible_text(action: Action) -> str:
    """Return the text of `action` that a user may see: an agent's reply, or an answer that has passed its checks."""
    match action:
        case ModelAction(fault=None, purpose=None, is_text_withheld=False):
            return action.text
        case NoteAction() if action.name == RELEASED:
            return action.text
    return ""


async def watch_changes(
    temporal: Client,
    shared_poller: SharedPoller,
    task_id: str,
    result_future: asyncio.Future[Any],
    position: StreamPosition,
) -> AsyncGenerator[tuple[LedgerChange, TaskRecord]]:
    """Yield each change in a task's tree, with the task or member that it belongs to, until `result_future` is done.

    Raises:
        PerdureError: The workflow has started, but this process's database has no record of it.
    """
    description = await connection.describe_workflow(temporal, task_id)
    poll_seconds = _INITIAL_START_POLL_SECONDS
    async with AsyncExitStack() as exit_stack:
        # Wait for a worker to create the task's record, and possibly the database itself.
        poller = None
        while True:
            has_ended = result_future.done()
            if not poller and Database.exists(shared_poller.settings):
                poller = await exit_stack.enter_async_context(shared_poller.acquire())
            task = await TaskStore(poller.database).get_latest_by_id(task_id) if poller else None
            # If the id was reused, the database has only the earlier task until the new one has started.
            is_earlier_task = task and description and connection.is_id_reused(description, task.key, task.started_at)
            if poller and task and not is_earlier_task:
                break
            if has_ended and result_future.exception():  # The workflow failed before it created its record.
                return
            if has_ended or (description and description.history_length > _MAX_HISTORY_LENGTH_BEFORE_START):
                raise PerdureError(
                    f"Task {task_id!r} has begun, but it is not in {Database(shared_poller.settings).url}. "
                    "Set PERDURE_DATABASE_URL, or PERDURE_HOME for SQLite, to the value that the workers use."
                )
            poll_seconds = min(poll_seconds * 1.5, _MAX_START_POLL_SECONDS)
            await asyncio.wait([result_future], timeout=poll_seconds)
            if poll_seconds == _MAX_START_POLL_SECONDS:
                description = await connection.describe_workflow(temporal, task_id)

        watcher = LedgerWatcher(poller, task, position)
        async with aclosing(watcher.stream_changes(result_future)) as changes:
            async for change in changes:
                if record := await watcher.get_task_record(change.task):
                    yield change, record


class LedgerWatcher:
    """Reads the changes of one task tree for one subscriber. It updates `position` before it yields each change."""

    def __init__(self, poller: Poller, task: TaskRecord, position: StreamPosition) -> None:
        self._poller = poller
        self._task = task
        self._position = position
        self._task_store = TaskStore(poller.database)
        self._ledger = Ledger(poller.database)
        self._draft_reader = DraftReader(poller.database)
        self._subscription = TreeSubscription()
        self._task_cache: dict[str, TaskRecord | None] = {task.key: task}

    async def stream_changes(self, result_future: asyncio.Future[Any]) -> AsyncGenerator[LedgerChange]:
        """Read the new changes after each notification from the poller, and once more when `result_future` is done."""
        async with self._poller.subscribe(self._task.root) as (subscription, change_event):
            result_future.add_done_callback(lambda _: change_event.set())
            self._subscription = subscription
            ledger_version = None
            while True:
                await change_event.wait()
                change_event.clear()
                is_final_read = result_future.done()
                has_ledger_changed = ledger_version != subscription.ledger_version
                ledger_version = subscription.ledger_version
                async for change in self._read_changes(is_final_read, has_ledger_changed):
                    yield change
                if is_final_read:
                    return

    async def get_task_record(self, key: str) -> TaskRecord | None:
        """Return the record of the task or member with `key`, from a cache after the first call."""
        if key not in self._task_cache:
            query = partial(self._task_store.get_task, key)
            self._task_cache[key] = await self._subscription.run_shared_query(("task", key), query)
        return self._task_cache[key]

    async def _read_changes(self, is_final_read: bool, has_ledger_changed: bool) -> AsyncIterator[LedgerChange]:
        # Read the drafts before the ledger. A draft is deleted only after its call is recorded, so a call that has
        # neither a draft nor a record has failed.
        drafts = [] if is_final_read else await self._list_drafts()
        draft_keys = tuple(draft.key for draft in drafts)

        # If the same calls have only produced more text, skip the ledger queries.
        if is_final_read or has_ledger_changed or self._position.text_progress.keys() != set(draft_keys):
            async for change in self._read_action_changes(draft_keys, is_final_read):
                yield change
            query = partial(self._ledger.filter_existing_keys, draft_keys)
            recorded_keys = await self._subscription.run_shared_query(("recorded", draft_keys), query)
            for failed_call_key in self._position.text_progress.keys() - set(draft_keys):
                yield self._reset_text(failed_call_key)
            drafts = [
                draft for draft in drafts if draft.key not in recorded_keys and await self._is_in_subtree(draft.task)
            ]

        for draft in drafts:
            for change in self._deliver_draft(draft):
                yield change

    async def _list_drafts(self) -> list[Draft]:
        query = partial(self._draft_reader.list_drafts, self._task.root)
        return await self._subscription.run_shared_query(DRAFTS_QUERY_KEY, query)

    async def _read_action_changes(
        self, draft_keys: tuple[str, ...], is_final_read: bool
    ) -> AsyncIterator[LedgerChange]:
        """Yield the changes for each action state that has not been delivered."""
        since = self._position.since - COMMIT_ORDER_MARGIN
        # The query key ensures that a shared result is no older than the drafts, or than the end of the task.
        action_states = await self._subscription.run_shared_query(
            ("states", self._task.key, since, draft_keys, is_final_read),
            partial(self._ledger.get_subtree_changes, self._task, since),
        )

        delivered_states = self._position.delivered_states
        new_states: dict[str, tuple[str, datetime]] = {}
        for key, (status, attempts, updated_at) in action_states.items():
            fingerprint = _compute_fingerprint(key, status, attempts)
            if fingerprint in delivered_states:
                delivered_states[fingerprint] = max(delivered_states[fingerprint], updated_at)
            else:
                new_states[key] = fingerprint, updated_at

        for key_batch in batched(new_states, _ACTION_BATCH_SIZE, strict=False):
            query_key = tuple(new_states[key][0] for key in key_batch)
            actions = await self._subscription.run_shared_query(query_key, partial(self._ledger.get_actions, key_batch))
            for key in key_batch:
                fingerprint, updated_at = new_states[key]
                action = actions.get(key)
                # An action that has changed again since the first query is delivered by the next read.
                if action and _compute_fingerprint(key, action.status, action.attempts) == fingerprint:
                    for change in self._deliver_action(
                        action, await self._reveal_text(action), fingerprint, updated_at
                    ):
                        yield change

    async def _reveal_text(self, action: Action) -> str:
        """Return the visible text of `action`, with masking placeholders replaced by their values."""
        text = get_visible_text(action)
        record = await self.get_task_record(action.task) if find_tags(text) else None
        if not record:
            return text
        return await PlaceholderStore(self._poller.database).reveal_secrets(record, text)

    def _deliver_action(
        self, action: Action, text: str, fingerprint: str, updated_at: datetime
    ) -> Iterator[LedgerChange]:
        """Yield a recorded action with the part of `text` that its drafts did not already deliver."""
        progress = self._position.text_progress.get(action.key)
        if progress and not progress.is_prefix_of(text):
            yield self._reset_text(action.key)
            progress = None

        self._position.text_progress.pop(action.key, None)
        self._position.mark_delivered(fingerprint, updated_at)
        offset = progress.length if progress else 0
        yield LedgerChange(action.key, action.task, action, text[offset:])

    def _deliver_draft(self, draft: Draft) -> Iterator[LedgerChange]:
        """Yield the new text of `draft`, after a reset if the model call was retried."""
        # A placeholder can be replaced by its value only after the call has been recorded.
        text = truncate_at_placeholder(draft.text)
        progress = self._position.text_progress.get(draft.key)
        if progress and (progress.attempt != draft.attempt or not progress.is_prefix_of(text)):
            yield self._reset_text(draft.key)
            progress = None

        offset = progress.length if progress else 0
        if new_text := text[offset:]:
            checksum = _compute_checksum(text)
            self._position.text_progress[draft.key] = _TextProgress(draft.task, len(text), checksum, draft.attempt)
            yield LedgerChange(draft.key, draft.task, text=new_text)

    def _reset_text(self, key: str) -> LedgerChange:
        progress = self._position.text_progress.pop(key)
        return LedgerChange(key, progress.task_key, reset=True)

    async def _is_in_subtree(self, task_key: str | None) -> bool:
        """Return whether `task_key` is the watched task or a descendant. For a watched root task, it always is."""
        while self._task.parent and task_key and task_key != self._task.key:
            record = await self.get_task_record(task_key)
            task_key = record.parent if record else None
        return bool(task_key)


# The next three functions are cached because all subscribers of a task call them with the same arguments.
@lru_cache(256)
def _encode_cursor(since: datetime, fingerprints: tuple[str, ...], progress_items: tuple[Any, ...]) -> str:
    body = json.dumps([since.isoformat(), fingerprints, dict(progress_items)], separators=(",", ":"))
    return base64.urlsafe_b64encode(zlib.compress(body.encode())).decode().rstrip("=")


@lru_cache(64)
def _compute_checksum(text: str) -> str:
    return compute_digest(text)[:8]


@lru_cache(1024)
def _compute_fingerprint(key: str, status: str, attempts: int) -> str:
    """Return a short digest that identifies one state of an action."""
    return compute_digest(key, status, attempts)[:8]

"""Streaming of a task's events as server-sent events (SSE)."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractContextManager, aclosing
from typing import cast, override

import pydantic_core
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure.client.events import Event, StreamPosition
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.task import TransferHistory
from perdure.core.utils.text import escape_line_separators
from perdure.server.access import Caller
from perdure.server.backend import Connections
from perdure.server.errors import HttpError, translate_errors
from perdure.server.monitors import MonitoredTaskHandle
from perdure.server.serializers import serialize_event
from perdure.server.service import AuthorizedTask, CallerService
from perdure.store.database import DatabaseError
from perdure.store.files import FileOwner

KEEP_ALIVE_SECONDS = 15
MAX_STREAMS = 10_000  # per process
_MAX_QUEUED_EVENTS = 100
_FINAL_EVENT_ID = "done"


class StreamRegistry:
    """Opens event streams, and limits their number for each caller and for the process.

    Attributes:
        total_count: The number of open streams of all callers.
    """

    def __init__(self, max_per_caller: int) -> None:
        self.total_count = 0
        self._max_per_caller = max_per_caller
        self._counts_by_caller = Counter[FileOwner]()

    def open_stream(self, service: CallerService, task: AuthorizedTask, last_event_id: str | None) -> Response:
        """Return a response that streams the events after `last_event_id`, or a 204 if that was the final event.

        Raises:
            HttpError: 422 if `last_event_id` is malformed, or 429 if too many streams are open.
        """
        if last_event_id == _FINAL_EVENT_ID:
            return Response(status_code=204)
        with translate_errors(422, "Last-Event-ID"):
            StreamPosition.from_cursor(last_event_id)

        owner = service.owner
        if self._counts_by_caller[owner] >= self._max_per_caller or self.total_count >= MAX_STREAMS:
            raise HttpError(429, f"You can have {self._max_per_caller:,} streams open. Close one first.", retry_after=5)
        self._adjust_count(owner, 1)
        relay = _EventRelay(service.connections, service.caller, task, last_event_id)
        return _EventStreamResponse(relay, on_close=lambda: self._adjust_count(owner, -1))

    def _adjust_count(self, owner: FileOwner, delta: int) -> None:
        self.total_count += delta
        self._counts_by_caller[owner] += delta
        if not self._counts_by_caller[owner]:
            del self._counts_by_caller[owner]


class _EventStreamResponse(StreamingResponse):
    """Runs a relay's producer for as long as the response is being sent."""

    def __init__(self, relay: _EventRelay, on_close: Callable[[], None]) -> None:
        super().__init__(relay.iterate_chunks(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
        self._relay = relay
        self._on_close = on_close

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        producer_task = asyncio.create_task(self._relay.produce_events())
        try:
            with self._relay.close_on_revocation():
                await super().__call__(scope, receive, send)
        finally:
            self._on_close()
            producer_task.cancel()  # this stops reading the events, and does not cancel the agent's task


class _EventRelay:
    """Passes a task's events through a bounded queue, so that the consumer can send keep-alives while it is empty."""

    def __init__(self, connections: Connections, caller: Caller, task: AuthorizedTask, cursor: str | None) -> None:
        self._connections = connections
        self._caller = caller
        self._task = task
        self._cursor = cursor
        self._queue: asyncio.Queue[bytes] = asyncio.Queue(_MAX_QUEUED_EVENTS)
        self._text_visibility_by_task = {task.id: True}
        self._is_revoked = False

    def close_on_revocation(self) -> AbstractContextManager[None]:
        """Within this block, a revocation of the caller discards the queued events and ends the stream."""

        def close_queue() -> None:
            self._is_revoked = True
            self._queue.shutdown(immediate=True)

        return self._connections.revocation_monitor.subscribe(self._caller, close_queue)

    async def produce_events(self) -> None:
        """Put the encoded events in the queue, and shut it down after the last one or after an error."""
        connections = self._connections
        handle = MonitoredTaskHandle(connections.client.session, self._task.id, connections.completion_monitor)
        try:
            async with aclosing(cast(AsyncGenerator[Event], handle.events(after=self._cursor))) as events:
                async for event in events:
                    if event.kind not in ("text", "reset") or await self._is_text_visible(event.task_id or ""):
                        await self._queue.put(self._encode_event(event))
        except asyncio.QueueShutDown:  # the caller has been revoked
            return
        except PerdureError as error:  # the stream ends, and the client resumes it
            log.warning("an event stream was interrupted", task_id=self._task.id, error=str(error))
        except Exception:
            log.exception("an event stream was interrupted", task_id=self._task.id)
        self._queue.shutdown()

    async def iterate_chunks(self) -> AsyncIterator[bytes]:
        """Yield events and keep-alive comments, until the task ends or the caller's token expires or is revoked."""
        chunk = KEEPALIVE_COMMENT
        while not self._is_revoked:
            remaining_seconds = self._caller.expires_at - time.time()
            if remaining_seconds <= 0:
                return
            yield chunk
            try:
                chunk = await self._read_chunk(min(remaining_seconds, KEEP_ALIVE_SECONDS))
            except asyncio.QueueShutDown:
                return
            except PerdureError, DatabaseError:  # revocations cannot be read, so the client must authenticate again
                return

    def _encode_event(self, event: Event) -> bytes:
        fields = serialize_event(self._caller, self._task.owner, self._task.id, event)
        json_text = escape_line_separators(pydantic_core.to_json(fields).decode())
        event_id = _FINAL_EVENT_ID if event.kind == "done" else event.cursor
        return format_sse_event(data_str=json_text, event=event.kind, id=event_id)

    async def _is_text_visible(self, task_id: str) -> bool:
        """Return whether the caller may read the text of this task or member.

        A member's text is an internal result for its team. Only the target of a transfer addresses the user.
        """
        if self._task.access.can_view_details:
            return True
        if task_id not in self._text_visibility_by_task:
            member = await self._connections.tasks.get_latest_by_id(task_id)
            is_transfer_target = False
            if member and member.transfers:
                is_transfer_target = TransferHistory.model_validate(member.transfers).origin == member.root
            self._text_visibility_by_task[task_id] = is_transfer_target
        return self._text_visibility_by_task[task_id]

    async def _read_chunk(self, timeout: float) -> bytes:
        """Return all queued events, or a keep-alive comment after `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                events = [await self._queue.get()]
        except TimeoutError:
            return KEEPALIVE_COMMENT
        while not self._queue.empty():
            events.append(self._queue.get_nowait())

        # This guarantees that no event that follows a revocation is sent.
        await self._connections.revocation_monitor.poll_revocations()
        return b"".join(events)

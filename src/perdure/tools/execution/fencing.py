"""Fencing for a coroutine: it pauses at an `await` whenever its right to continue must be confirmed."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any


@types.coroutine
def run_fenced[T](
    awaitable: Awaitable[T], needs_confirmation: Callable[[], bool], confirm: Callable[[], Awaitable[bool]]
) -> Generator[Any, Any, T]:
    """Await `awaitable`, and check a condition each time before it resumes.

    While `needs_confirmation()` is true, this awaits `confirm()` instead of resuming. If that returns False,
    `awaitable` is cancelled, and can run its cleanup with no further checks.
    """
    generator = awaitable.__await__()
    is_rejected = False
    error_to_throw: BaseException | None = None
    while True:
        # Run the coroutine up to its next `await`.
        try:
            future = generator.throw(error_to_throw) if error_to_throw else generator.send(None)
        except StopIteration as stop_iteration:
            return stop_iteration.value  # type: ignore[no-any-return]

        # Let the event loop wait for what the coroutine awaits.
        error_to_throw = None
        try:
            yield future
        except BaseException as error:
            error_to_throw = error

        is_stopping = is_rejected or isinstance(error_to_throw, asyncio.CancelledError | GeneratorExit)
        try:
            while not is_stopping and needs_confirmation():
                is_confirmed = yield from confirm().__await__()
                if not is_confirmed:
                    is_rejected = True
                    error_to_throw = asyncio.CancelledError()
                    break
        except asyncio.CancelledError as cancellation:
            error_to_throw = cancellation

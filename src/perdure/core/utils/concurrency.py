"""Helpers that run work without blocking the caller or the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any

_LONG_TEXT_CHARS = 40_000  # masking this much text takes some tens of milliseconds


@asynccontextmanager
async def run_in_background(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `coroutine` as a task, and cancel it when the block ends.

    It gets empty context variables, since it does not belong to the task that happens to start it.
    """
    task = asyncio.create_task(coroutine, context=Context())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def run_in_thread_if_long[T](char_count: int, function: Callable[[], T]) -> T:
    """Run `function` in a thread if `char_count` is large. For a short text, a thread is slower."""
    return await asyncio.to_thread(function) if char_count > _LONG_TEXT_CHARS else function()


async def run_in_daemon_thread(function: Callable[[], Any], on_thread_exit: Callable[[], None] = lambda: None) -> Any:
    """Run `function` in a daemon thread, so that it cannot prevent the worker's exit if it hangs.

    `on_thread_exit` is called on the event loop when the thread ends, which may be after the caller was cancelled.
    """
    loop = asyncio.get_running_loop()
    result_future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver_result(value: Any, error: BaseException | None) -> None:
        on_thread_exit()
        if not result_future.done():
            result_future.set_result((value, error))

    def run_function() -> None:
        try:
            outcome: tuple[Any, BaseException | None] = function(), None
        except BaseException as error:
            outcome = None, error if isinstance(error, Exception) else RuntimeError(repr(error))
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver_result, *outcome)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run_function,), name="perdure-tool", daemon=True
    ).start()
    value, error = await result_future
    if error:
        raise error
    return await value if inspect.isawaitable(value) else value

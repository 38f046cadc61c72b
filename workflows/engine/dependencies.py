"""Running a dependency graph."""

import asyncio
from collections.abc import Callable, Container, Coroutine, Mapping, Sequence
from typing import Any

from temporalio import workflow

from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import SuspendError, stop


async def run_by_dependencies(
    ctx: Engine,
    dependencies: Mapping[str, Sequence[str]],
    done: Container[str],
    run_node: Callable[[str], Coroutine[Any, Any, None]],
    limit: int,
) -> None:
    """Call `run_node` for each name in `dependencies`, as soon as all the names that it depends on are in `done`.

    Names start in the order of `dependencies`, and at most `limit` run at once. `run_node` must add its name to `done`
    if its dependents may start.

    Near the history limit no more nodes start, and `SuspendError` is raised once the running ones have ended. Call this
    again with the same `done` after continue-as-new.
    """
    waiting = [name for name in dependencies if name not in done]
    running: list[asyncio.Task[None]] = []
    suspended: SuspendError | None = None
    try:
        while True:
            ready = [name for name in waiting if all(dependency in done for dependency in dependencies[name])]
            for name in ready[: 0 if suspended else limit - len(running)]:
                try:
                    ctx.checkpoint()
                except SuspendError as suspend:
                    suspended = suspend
                    break
                waiting.remove(name)
                running.append(asyncio.create_task(run_node(name)))
            if not running:
                break
            finished_tasks, running = await workflow.wait(running, return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in finished_tasks if (error := task.exception())]
            for error in errors:
                if not isinstance(error, SuspendError):
                    raise error
                suspended = error
    finally:
        await stop(*running)
    if suspended:
        raise suspended

"""`perdure fork`."""

import uuid

from perdure.app.loading.loader import load_app
from perdure.cli import event_loop, follow
from perdure.cli.options import AsJson
from perdure.cli.render import terminal
from perdure.cli.render.terminal import print_line
from perdure.cli.servers import connect_or_start_temporal, serve_private_queue
from perdure.client import connection, forks
from perdure.core.errors import PerdureError
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.store.database import Database


def fork_task(
    id: str,
    /,
    *,
    at: str,
    model: str | None = None,
    instructions: str | None = None,
    result: str | None = None,
    app: str | None = None,
    json: AsJson = False,
) -> int:
    """Run a task again from one of its steps. Earlier steps are reused at no cost, and writes need approval.

    Args:
        id: The task's id; for a step of a member, the member's.
        at: The first step to do anew: its number or id, as `perdure show` prints it.
        model: Another model for the agent that took the step.
        instructions: Other instructions for that agent.
        result: For a tool call, a result to go on with instead of running it.
        app: Run the fork here, on this app's tools, instead of on the task's own workers.
    """
    overrides = {"model": model, "instructions": instructions, "result": result}
    with terminal.reserve_stdout(json):
        return event_loop.run_command(_fork_task(id, at, overrides, app, json))


async def _fork_task(task_id: str, at: str, overrides: dict[str, str | None], source: str | None, as_json: bool) -> int:
    """Fork a task, and follow the fork.

    This command is the fork's worker if `--app` is given, or if the task was one of `perdure run`. Otherwise the fork
    goes to the workers that ran the task.
    """
    settings = Settings.load()
    id_suffix = uuid.uuid4().hex[:12]
    async with Database.open_existing(settings) as database:
        root, _ = await forks.plan_fork(database, task_id, at, **overrides)
    runs_locally = bool(source) or root.task_queue.startswith(PRIVATE_QUEUE_PREFIX)
    if runs_locally and not (source := source or root.app):
        raise PerdureError(f"The app of task {task_id!r} is not known. Name it with --app.")
    app, queue = (load_app(source), PRIVATE_QUEUE_PREFIX + id_suffix) if source else (None, root.task_queue)
    async with (
        connect_or_start_temporal(settings) as servers,
        serve_private_queue(servers.client, app, queue) as worker,
    ):
        task = await servers.client.task(task_id).fork(at, **overrides, id=f"fork-{id_suffix}", task_queue=queue)
        if not (app or await connection.has_worker(servers.client.temporal, queue)):
            print_line(
                f"Waiting for a worker on the task queue {queue}. With --app, this command would be one.", stderr=True
            )
        return await follow.follow_task(servers, task, worker, as_json)

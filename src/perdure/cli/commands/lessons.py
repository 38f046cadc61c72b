"""`perdure lessons`: what agents have learned."""

import uuid
from typing import Any

from cyclopts import App

from perdure.cli import event_loop, follow, memory_store
from perdure.cli.commands import memory
from perdure.cli.options import AsJson, Flag, Tenant
from perdure.cli.render.terminal import print_json, print_line, print_table
from perdure.cli.servers import connect_or_start_temporal, serve_private_queue
from perdure.client.learning import Experience
from perdure.core.errors import PerdureError
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils.clock import parse_duration
from perdure.memory.long_term.records import RETIRED_TAG
from perdure.store.memories import SHORT_MEMORY_ID_LENGTH

lessons = App(name="lessons", help="List, delete and distil what agents have learned.")


@lessons.command(name="list")
def list_lessons(*, tenant: Tenant = None, agent: str | None = None, json: AsJson = False) -> None:
    """List lessons, newest first, with how the tasks that used them ended.

    Args:
        agent: Only the lessons that this agent is shown.
    """
    rows: list[dict[str, Any]] = []
    for lesson in memory_store.run_with_memory_store(lambda store: store.list(tenant=tenant, layers=["lesson"])):
        if not agent or lesson.data.get("agent") in (None, agent):
            state = (
                "retired" if RETIRED_TAG in lesson.tags else "one user's" if lesson.data.get("borrowed") else "shared"
            )
            state = "archived" if lesson.archived_at else state
            outcome_counts = lesson.data.get("ended", {})
            row = {
                "id": lesson.id,
                "agent": lesson.data.get("agent"),
                "state": state,
                "used": sum(outcome_counts.values()),
            }
            rows.append(row | {"helped": lesson.data.get("helped", 0), "text": lesson.text, "ended": outcome_counts})
    if json:
        return print_json(rows)
    table_rows = [(row["id"][:SHORT_MEMORY_ID_LENGTH], *list(row.values())[1:-1]) for row in rows]
    return (
        print_table(["ID", "AGENT", "STATE", "USED", "HELPED", "LESSON"], table_rows)
        if rows
        else print_line("No lessons.")
    )


@lessons.command(name="delete")
def delete_lessons(id: str, /, *more: str, tenant: Tenant = None) -> None:
    """Remove lessons for good.

    Args:
        id: An id, as listed.
        more: More ids.
    """
    memory.delete_memories(id, *more, tenant=tenant)


@lessons.command(name="distil")
def distil_lessons(
    agent: str,
    /,
    *,
    tenant: str | None = None,
    app: str | None = None,
    every: str | None = None,
    stop: Flag = False,
    task_queue: str | None = None,
) -> int:
    """Distil an agent's reflections on similar tasks into ways of working: now, or on a Temporal Schedule.

    Args:
        agent: The agent's name.
        tenant: Only this tenant's reflections. Without it, each tenant's are distilled separately.
        app: Do the work in this process, with this app, instead of on a worker.
        every: Create a Schedule with this interval, such as 6h or 1d.
        stop: Delete the Schedule.
        task_queue: The queue that the agent's workers serve.
    """
    if sum(map(bool, (app, every, stop))) > 1:
        raise PerdureError("Give only one of --app, --every and --stop. A Schedule needs a worker that stays up.")
    return event_loop.run_command(_distil_lessons(agent, tenant, app, every, stop, task_queue))


async def _distil_lessons(
    agent: str, tenant: str | None, app: str | None, every: str | None, stop: bool, queue: str | None
) -> int:
    settings = Settings.load()
    interval = parse_duration(every) if every else None
    if every and interval is None:
        raise PerdureError(f"{every!r} is not an interval. Write 90m, 12h or 7d.")
    queue = PRIVATE_QUEUE_PREFIX + uuid.uuid4().hex[:12] if app else queue or settings.task_queue
    async with (
        connect_or_start_temporal(settings) as servers,
        serve_private_queue(servers.client, app, queue) as worker,
    ):
        experience = Experience(servers.client.temporal, queue, agent, tenant)
        if interval is not None:
            await experience.schedule(interval)
            print_line(f"The Schedule {experience.schedule_id} runs every {every}.")
        elif stop:
            print_line("The Schedule is deleted." if await experience.unschedule() else "There is no such Schedule.")
        else:
            if not worker:
                print_line(f"Waiting for a worker of the queue {queue}. With none running, give --app.", stderr=True)
            results = await follow.await_with_worker(worker, experience.distil())
            for result in results:
                if result["way"]:
                    print_line(result["way"])
                else:
                    print_line(("Failed: ", "yellow"), result["fault"], stderr=True)
            if not results:
                print_line("Nothing to distil: that takes three reflections on similar tasks, one of them new.")
            return int(any(result["fault"] for result in results))
    return 0

"""`perdure publish`."""

from typing import Any

from perdure.cli import event_loop
from perdure.cli.options import StringList
from perdure.cli.render.terminal import print_line
from perdure.cli.servers import connect_or_start_temporal
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.text import format_nearest_names
from perdure.store import deployments
from perdure.store.database import Database


def publish_event(
    topic: str,
    text: str,
    /,
    *,
    id: str | None = None,
    tenant: str | None = None,
    user: str | None = None,
    permission: StringList = None,
) -> None:
    """Start a task for each agent that subscribes to a topic, and print the tasks' ids.

    Args:
        topic: The topic, as in the agents' `subscribes`.
        text: What happened. It is each task's goal.
        id: The event's id. Publishing it again starts no agent twice.
        tenant: The tasks' tenant.
        user: For whom the tasks act.
        permission: A permission that the tasks have. May be repeated.
    """
    event_loop.run_command(_publish_event(topic, text, id=id, tenant=tenant, user=user, permissions=permission))


async def _publish_event(topic: str, text: str, **event_fields: Any) -> None:
    settings = Settings.load()
    async with Database.open_existing(settings) as database, connect_or_start_temporal(settings) as servers:
        if not (tasks := await servers.client.publish(topic, text, **event_fields)):
            known_topics = {
                name for agent in await deployments.list_deployed_agents(database) for name in agent.subscribes
            }
            raise PerdureError(
                f"No enabled agent subscribes to {topic!r}. The topics: {format_nearest_names(topic, known_topics)}."
            )
    for task in tasks:
        print_line(task.id)

"""Resolves a published event to the tasks that it starts, one for each subscribing agent."""

from dataclasses import dataclass

from perdure.core.errors import PerdureError
from perdure.core.utils.text import compute_digest
from perdure.services.search.billing import PAYING_TASK
from perdure.store import deployments
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskStore


@dataclass(frozen=True)
class Delivery:
    """The task that one event starts for one subscriber. `task_id` is derived from the event id."""

    agent: str
    task_queue: str
    task_id: str
    # Read from the database, because Temporal rejects a duplicate id only while it retains the first task's history.
    has_started: bool


def get_current_hops() -> int | None:
    """Return the `hops` of the task whose tool or hook is calling, or None outside a task."""
    task = PAYING_TASK.get()
    return task.hops if task else None


async def count_hops(database: Database, event_id: str) -> int:
    """Return the length of the chain of events that ends with `event_id`.

    A tool in another process has no current task. Its task is found if `event_id` is the call's `idempotency_key`.
    """
    publisher = PAYING_TASK.get()
    if publisher is None:
        call = await Ledger(database).get_action(event_id)
        publisher = await TaskStore(database).get_task(call.task) if call else None
    if not publisher:
        return 1
    return (publisher.hops or 0) + 1


async def list_deliveries(
    database: Database, topic: str, event_id: str, tenant: str | None, user: str | None, preferred_queue: str
) -> list[Delivery]:
    """Return one delivery for each agent that subscribes to `topic`, sorted by agent name.

    An agent can be deployed on several task queues, and a queue keeps its last deployment after its workers stop. A
    queue with no worker is therefore used only if the agent is enabled and has no worker on any queue. Among the
    remaining queues, `preferred_queue` is chosen.

    Raises:
        PerdureError: `event_id` was already published for another user.
    """
    deployed_agents = await deployments.list_deployed_agents(database)
    names_with_workers = {agent.name for agent in deployed_agents if agent.workers}
    queue_by_agent: dict[str, str] = {}
    for agent in deployed_agents:
        is_current = agent.workers or (agent.enabled and agent.name not in names_with_workers)
        if is_current and topic in agent.subscribes and queue_by_agent.get(agent.name) != preferred_queue:
            queue_by_agent[agent.name] = agent.task_queue

    task_store = TaskStore(database)
    deliveries = []
    for agent_name, task_queue in sorted(queue_by_agent.items()):
        task_id = f"event-{compute_digest(tenant, topic, event_id)[:20]}-{agent_name}"
        existing_task = await task_store.get_latest_by_id(task_id)
        if existing_task and (existing_task.tenant, existing_task.user) != (tenant, user):
            raise PerdureError(f"The event {event_id!r} was published for another user. Give each event its own id.")
        deliveries.append(Delivery(agent_name, task_queue, task_id, has_started=existing_task is not None))
    return deliveries

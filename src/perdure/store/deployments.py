"""The app definition that was last deployed to each task queue, and the agents that are disabled."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from perdure.app.app import App, build_declared_definition
from perdure.app.definition import Definition
from perdure.core.errors import AgentDisabledError, PerdureError
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import format_nearest_names
from perdure.store.database import Database
from perdure.store.schema import definitions, deployments, disabled_agents, leases
from perdure.store.tasks import TaskStore


@dataclass(frozen=True)
class Deployment:
    """The app definition that was deployed to a task queue, and when."""

    definition: Definition
    deployed_at: datetime


async def record_deployment(database: Database, app: App, task_queue: str) -> None:
    """Record `app` as the deployment of `task_queue`. An unchanged definition keeps its `deployed_at`."""
    if task_queue.startswith(PRIVATE_QUEUE_PREFIX):
        return
    definition = build_declared_definition(app)
    await TaskStore(database).pin_definition(definition.key, definition.to_payload())
    values = {"definition": definition.key, "deployed_at": get_utc_now()}
    insert = database.build_insert(deployments).values(task_queue=task_queue, **values)
    is_changed = deployments.c.definition != definition.key
    await database.execute(insert.on_conflict_do_update(index_elements=["task_queue"], set_=values, where=is_changed))


async def get_last_deployment(database: Database, task_queue: str) -> Deployment | None:
    """Return the latest deployment to `task_queue`, or None."""
    query = sa.select(deployments.c.definition, deployments.c.deployed_at)
    for key, deployed_at in await database.execute(query.where(deployments.c.task_queue == task_queue)):
        return Deployment(Definition.model_validate(await TaskStore(database).get_pinned_definition(key)), deployed_at)
    return None


_SELECT_DISABLED_AGENT = sa.select(disabled_agents.c.agent).where(disabled_agents.c.agent == sa.bindparam("name"))


@dataclass(frozen=True)
class DeployedAgent:
    """An agent of a deployed app."""

    name: str
    role: str
    strategy: str
    tools: list[str]
    members: list[str]
    task_queue: str
    workers: int
    enabled: bool
    subscribes: list[str]


async def require_enabled(database: Database, agent: str) -> None:
    """Raise `AgentDisabledError` if `agent` is disabled."""
    if await database.execute(_SELECT_DISABLED_AGENT, {"name": agent}):
        raise AgentDisabledError(f"The agent {agent!r} is disabled. Enable it with: perdure agents enable {agent}")


async def list_deployed_agents(database: Database) -> list[DeployedAgent]:
    """Return the agents of each task queue's last deployment, sorted by name and task queue."""
    disabled_names = {name for (name,) in await database.execute(sa.select(disabled_agents.c.agent))}
    lease_query = sa.select(leases.c.task_queues).where(leases.c.expires > database.epoch_seconds)
    lease_rows = await database.execute(lease_query)
    worker_counts = Counter(task_queue for row in lease_rows for task_queue in row.task_queues or ())

    query = sa.select(deployments.c.task_queue, definitions.c.body).order_by(deployments.c.deployed_at)
    deployed_agents = {}
    for default_queue, body in await database.execute(query.where(definitions.c.key == deployments.c.definition)):
        for name, spec in Definition.model_validate(body).agents.items():
            task_queue = spec.task_settings.task_queue or default_queue
            deployed_agents[name, task_queue] = DeployedAgent(
                name=name,
                role=spec.description,
                strategy=spec.task_settings.strategy,
                tools=list(spec.tools),
                members=list(spec.task_settings.members),
                task_queue=task_queue,
                workers=worker_counts[task_queue],
                enabled=name not in disabled_names,
                subscribes=spec.subscribes,
            )
    return [deployed_agents[key] for key in sorted(deployed_agents)]


async def set_agent_enabled(database: Database, agent: str, *, enabled: bool) -> None:
    """Enable or disable `agent` for new tasks and delegations. Running tasks are not affected."""
    if enabled and await database.execute(
        sa.delete(disabled_agents).where(disabled_agents.c.agent == agent).returning(disabled_agents.c.agent)
    ):
        return
    if agent not in (names := {entry.name for entry in await list_deployed_agents(database)}):
        raise PerdureError(
            f"No worker has deployed an agent {agent!r}. The agents: {format_nearest_names(agent, names)}."
        )
    if not enabled:
        await database.execute(
            database.build_insert(disabled_agents).on_conflict_do_nothing(), {"agent": agent, "since": get_utc_now()}
        )

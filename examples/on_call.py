"""On-call remediation: your own workflow hands an alert to an agent, and rolls its work back if that did not help.

    perdure dev                    # in one terminal, unless TEMPORAL_ADDRESS names a server
    python examples/on_call.py     # in another; it asks you before anything is changed

The cluster is simulated. Its checkout service has been failing since release v42.
"""

import asyncio
import getpass
import uuid
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from perdure import (
        Agent,
        AgentTask,
        Budget,
        Client,
        Pending,
        PerdureError,
        PerdurePlugin,
        TaskInput,
        ToolContext,
        ToolError,
        tool,
    )

TASK_QUEUE = "on-call"


@dataclass
class Cluster:
    """A simulated deployment system and pager."""

    running: dict[str, str] = field(default_factory=lambda: {"checkout": "v42"})
    error_rates: dict[str, float] = field(default_factory=lambda: {"v40": 0.9, "v41": 0.001, "v42": 0.35})
    pages: asyncio.Queue[tuple[str, Pending]] = field(default_factory=asyncio.Queue)
    deployments: dict[str, str] = field(default_factory=dict)

    def deploy_release(self, service: str, release: str, key: str) -> str:
        """Returns the release that was replaced. A key that was seen before changes nothing."""
        if key not in self.deployments:
            self.deployments[key] = self.running[service]
            self.running[service] = release
        return self.deployments[key]


@dataclass
class Deployment:
    """The result of a deployment, which its undo function needs."""

    now_running: str
    replaced: str


def require_service(cluster: Cluster, service: str) -> None:
    """Raise `ToolError` if `cluster` has no such service."""
    if service not in cluster.running:
        raise ToolError(f"There is no service {service}. The services are: {', '.join(cluster.running)}.")


@tool(effect="read")
async def inspect_service(ctx: ToolContext, service: str) -> str:
    """Get a service's release and error rate. Use it before you change anything.

    Args:
        service: The service's name.
    """
    require_service(ctx.deps, service)
    release = ctx.deps.running[service]
    rate = ctx.deps.error_rates[release]
    releases = ", ".join(ctx.deps.error_rates)
    return f"{service} runs {release}, and {rate:.1%} of its requests fail. Its releases, oldest first: {releases}."


async def restore_release(ctx: ToolContext, result: Deployment, service: str) -> None:
    """Undo a deployment by deploying the release that it replaced."""
    ctx.deps.deploy_release(service, result.replaced, ctx.idempotency_key)


@tool(
    name="deploy",
    effect="idempotent",
    permission="deploy",
    approval=True,
    undo=restore_release,
    lock=lambda service: service,
)
async def deploy_release(ctx: ToolContext, service: str, release: str) -> Deployment:
    """Deploy another release of a service. Use it when the current release is failing.

    Args:
        service: The service's name.
        release: The release to run, such as v7.
    """
    require_service(ctx.deps, service)
    if release not in ctx.deps.error_rates:
        raise ToolError(f"There is no release {release}. The releases are: {', '.join(ctx.deps.error_rates)}.")
    return Deployment(release, replaced=ctx.deps.deploy_release(service, release, ctx.idempotency_key))


async def send_page(ctx: ToolContext, pending: Pending) -> None:
    """Notify the on-call engineer of a pending request."""
    await ctx.deps.pages.put((ctx.task_id, pending))


responder = Agent(
    name="responder",
    instructions="You are on call. If a release is failing, deploy the release before it. Then say what you did.",
    tools=[inspect_service, deploy_release],
    budget=Budget(steps=6),
    on_pending=send_page,
    wait=timedelta(minutes=30),
    undo_on=["failed", "cancelled"],
)


@dataclass
class Alert:
    """The input of the `Incident` workflow."""

    service: str
    text: str


@dataclass
class Operations:
    """Your own activities."""

    cluster: Cluster
    client: Client

    @activity.defn
    async def is_healthy(self, service: str) -> bool:
        """Whether fewer than 1% of the requests to `service` fail."""
        return self.cluster.error_rates[self.cluster.running[service]] < 0.01

    @activity.defn
    async def undo_task(self, task_id: str) -> list[str]:
        """Undo the agent's writes, and return the calls that were undone."""
        return (await self.client.task(task_id).undo()).undone


@workflow.defn
class Incident:
    """Your own workflow, which runs the agent as a child workflow."""

    @workflow.run
    async def run(self, alert: Alert) -> str:
        """Let the agent handle `alert`, and undo its writes if the service is still failing."""
        task = TaskInput(f"Alert for the service {alert.service}: {alert.text}", user="pager", permissions=["deploy"])
        result = await workflow.execute_child_workflow(AgentTask.run, task, id=f"{workflow.info().workflow_id}-agent")
        timeout = timedelta(minutes=5)
        if await workflow.execute_activity_method(Operations.is_healthy, alert.service, start_to_close_timeout=timeout):
            return f"Resolved. {result.answer}"
        undone = await workflow.execute_activity_method(
            Operations.undo_task, result.task_id, start_to_close_timeout=timeout
        )
        return f"Not resolved, so a person must take over. Rolled back: {', '.join(undone) or 'nothing'}."


async def answer_pages(client: Client, cluster: Cluster) -> None:
    """Prompt for each pending request in the terminal."""
    while True:
        task_id, pending = await cluster.pages.get()
        try:
            is_approved = (await asyncio.to_thread(input, f"{pending.text} [y/N] ")).strip().lower() in ("y", "yes")
        except EOFError:
            is_approved = False
        try:
            await client.task(task_id).respond(pending.id, "approve" if is_approved else "reject", by=getpass.getuser())
        except PerdureError as error:  # another operator responded first
            print(error)


async def main() -> None:
    """Run a worker, and one incident on it."""
    client = await Client.connect(task_queue=TASK_QUEUE)
    cluster = Cluster()
    operations = Operations(cluster, client)
    async with Worker(
        client.temporal,
        task_queue=TASK_QUEUE,
        workflows=[Incident],
        activities=[operations.is_healthy, operations.undo_task],
        plugins=[PerdurePlugin(responder, lifespan=lambda: cluster)],
    ):
        pager_task = asyncio.create_task(answer_pages(client, cluster))
        alert = Alert("checkout", "35% of requests have failed since release v42 replaced v41.")
        workflow_id = f"incident-{uuid.uuid4().hex[:8]}"
        print(await client.temporal.execute_workflow(Incident.run, alert, id=workflow_id, task_queue=TASK_QUEUE))
        print(f"checkout runs {cluster.running['checkout']}. For every step: perdure show {workflow_id}-agent")
        pager_task.cancel()


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except PerdureError as error:
        raise SystemExit(f"Error: {error}") from None

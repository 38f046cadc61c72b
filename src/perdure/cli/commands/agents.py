"""`perdure agents`."""

from typing import Literal

from perdure.cli import event_loop
from perdure.cli.options import AsJson
from perdure.cli.render import terminal
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.text import make_preview
from perdure.store import deployments
from perdure.store.database import Database


def manage_agents(
    switch: Literal["enable", "disable"] | None = None, name: str | None = None, /, *, json: AsJson = False
) -> None:
    """List the deployed agents, or enable or disable one. Tasks that have begun are not affected.

    Args:
        switch: What to do with the agent. Without it, all are listed.
        name: The agent's name.
    """
    if switch and not name:
        raise PerdureError(f"Name the agent: perdure agents {switch} NAME")
    event_loop.run_command(_set_agent_state(name, switch) if name and switch else _print_agents(json))


async def _set_agent_state(name: str, action: str) -> None:
    async with Database.open_existing(Settings.load()) as database:
        await deployments.set_agent_enabled(database, name, enabled=action == "enable")
    terminal.print_line(f"{name} is {action}d.")


async def _print_agents(as_json: bool) -> None:
    async with Database.open_existing(Settings.load()) as database:
        entries = await deployments.list_deployed_agents(database)
    if as_json:
        return terminal.print_json(entries)
    if not entries:
        return terminal.print_line("No worker has deployed an agent yet. Start one with: perdure worker APP")
    rows = [
        [
            *(agent.name, "enabled" if agent.enabled else "disabled", agent.task_queue, agent.workers, agent.strategy),
            *(
                make_preview(text, 50) or None
                for text in (", ".join(agent.members), ", ".join(agent.tools), agent.role)
            ),
        ]
        for agent in entries
    ]
    return terminal.print_table(["AGENT", "STATE", "QUEUE", "WORKERS", "STRATEGY", "MEMBERS", "TOOLS", "ROLE"], rows)

"""`App`: the validated set of agents that a worker serves, with their shared lifespan and middleware."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from perdure.app.agent import Agent
from perdure.app.definition import AgentSpec, Definition
from perdure.app.middleware import validate_middleware
from perdure.app.sandbox import Sandbox, check_sandbox
from perdure.app.skills import load_skills
from perdure.app.tool_validation import validate_tool
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, describe_user_error
from perdure.core.prompts import overrides
from perdure.core.utils.optional_dependencies import require_stemmer
from perdure.core.utils.text import format_nearest_names
from perdure.strategies.base import get_agent_name


class App:
    """A validated set of agents.

    Args:
        agents: The agents. Any `Agent` object that they delegate to is added too.
        lifespan: A function, generator or context manager factory whose value becomes `ctx.deps`.
        source: The path or module name from which the app was loaded.
        file: The app's file, if `source` is a module name.
        middleware: A `Middleware`, or a list of them, that applies to all agents.

    Raises:
        PerdureError: If there is no agent, an agent name is duplicated or undefined, or a declaration is invalid.
    """

    def __init__(
        self,
        agents: Iterable[Agent],
        lifespan: Hook | None = None,
        source: str | None = None,
        file: str | None = None,
        middleware: Any = None,
    ) -> None:
        self.source = source
        self._lifespan = lifespan
        self.middleware = validate_middleware(middleware)

        self.agents: dict[str, Agent] = {}
        for agent in agents:
            self._add_agent(agent)
        if not self.agents:
            raise PerdureError(f'{source or "The app"} has no agent. Add one at module level: Agent(name="…", …).')

        for agent in self.agents.values():
            self._validate_delegates(agent)
        for agent in self.agents.values():
            for option in list_search_options(agent):
                require_stemmer(f"The option `{option}` of the agent {agent.name!r}")
            agent.prompts = overrides.load_overrides(agent.prompts, Path(source or "").parent)
            agent.skills = load_skills(agent.skill_sources, Path(file or source or "").parent)
            AgentSpec.from_agent(agent, agent.function_tools, self.agents)  # raises if a schema cannot be generated
            for tool in agent.function_tools:
                validate_tool(tool)

    def get_agent(self, name: str | None) -> Agent:
        """Return the agent called `name`. For None, return the only agent that no other agent delegates to.

        Raises:
            PerdureError: If there is no such agent, or `name` is None and several agents qualify.
        """
        if name is None:
            name = self._get_default_agent_name()
        if name not in self.agents:
            suggestions = format_nearest_names(name, self.agents)
            raise PerdureError(f"agent {name!r} is not in this app. Its agents: {suggestions}.")
        return self.agents[name]

    def list_reachable_agents(self, agent: Agent) -> list[Agent]:
        """Return `agent`, followed by its direct and indirect delegates in breadth-first order."""
        reachable_names = [agent.name]
        for name in reachable_names:  # the list grows during the iteration
            delegate_names = map(get_agent_name, self.agents[name].direct_delegates)
            reachable_names += [delegate for delegate in delegate_names if delegate not in reachable_names]
        return [self.agents[name] for name in reachable_names]

    async def check_sandboxes(self, serves_queue: Callable[[str | None], bool]) -> None:
        """Verify that the sandboxes of the tools that run on this worker can start.

        Args:
            serves_queue: Returns whether this worker serves a task queue. It receives None for the default queue.
        """
        local_tools = [
            tool
            for agent in self.agents.values()
            for tool in agent.function_tools
            if serves_queue(tool.options.task_queue or agent.task_queue)
        ]
        for tool in dict.fromkeys(local_tools):  # agents can share a tool, and each check starts an interpreter
            if isinstance(tool.options.process, Sandbox):
                await check_sandbox(tool.options.process, tool.name)

    @asynccontextmanager
    async def run_lifespan(self) -> AsyncIterator[Any]:
        """Enter the app's `lifespan()`, connect the toolsets, and yield the value for `ctx.deps`."""
        await self.check_sandboxes(lambda task_queue: task_queue is None)
        async with AsyncExitStack() as stack:
            try:
                deps = await self._enter_lifespan(stack)
            except (Exception, SystemExit) as error:
                raise PerdureError(f"The app's lifespan() failed: {describe_user_error(error)}") from None

            toolsets_by_id = {id(toolset): toolset for agent in self.agents.values() for toolset in agent.toolsets}
            for toolset in toolsets_by_id.values():
                await stack.enter_async_context(toolset.connect())

            # Close the stack without passing an exception in, so that code after a bare `yield` in lifespan() runs.
            try:
                yield deps
            finally:
                await stack.aclose()

    def _add_agent(self, agent: Agent) -> None:
        """Register `agent`, and recursively the `Agent` objects that it delegates to."""
        if not isinstance(agent, Agent):
            raise PerdureError(f"{agent!r} is not an Agent.")
        if self.agents.get(agent.name) is agent:
            return
        if agent.name in self.agents:
            raise PerdureError(f"Two agents are called {agent.name!r}. Give each a unique name.")

        self.agents[agent.name] = agent
        for delegate in agent.direct_delegates:
            if not isinstance(delegate, str):
                self._add_agent(delegate)

    def _validate_delegates(self, agent: Agent) -> None:
        for name in map(get_agent_name, agent.direct_delegates):
            if name in self.agents:
                continue
            subject = f"The member {name!r} of" if name in agent.members else f"The agent {name!r}, named by"
            suggestions = format_nearest_names(name, self.agents)
            raise PerdureError(f"{subject} {agent.name!r} is not in the app. Its agents: {suggestions}.")

    def _get_default_agent_name(self) -> str:
        delegate_names = {
            get_agent_name(delegate) for agent in self.agents.values() for delegate in agent.direct_delegates
        }
        # If the agents delegate in a cycle, every one of them is a candidate.
        root_names = [name for name in self.agents if name not in delegate_names] or list(self.agents)
        if len(root_names) > 1:
            raise PerdureError(f"agent is needed, since the app has several: {', '.join(root_names)}.")
        return root_names[0]

    async def _enter_lifespan(self, stack: AsyncExitStack) -> Any:
        lifespan = self._lifespan
        if lifespan is None:
            return None
        if inspect.isasyncgenfunction(lifespan):
            lifespan = asynccontextmanager(lifespan)
        elif inspect.isgeneratorfunction(lifespan):
            lifespan = contextmanager(lifespan)

        result = lifespan()
        if isinstance(result, AbstractAsyncContextManager):
            return await stack.enter_async_context(result)
        if hasattr(result, "__enter__"):
            return stack.enter_context(result)
        return await result if inspect.isawaitable(result) else result


def list_search_options(agent: Agent) -> list[str]:
    """Return the names of the enabled options of `agent` that need the search index and an embedder."""
    options = {"memory": agent.memory, "knowledge": agent.knowledge, "reflection": agent.reflection}
    return [name for name, value in options.items() if value]


def build_declared_definition(app: App) -> Definition:
    """Build the definition of all agents in `app`, without the toolsets' tools, which change without a deployment."""
    specs = {name: AgentSpec.from_agent(agent, agent.function_tools, app.agents) for name, agent in app.agents.items()}
    return Definition(agents=specs)

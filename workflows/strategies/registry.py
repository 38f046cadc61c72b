"""The strategies by their permanent names."""

from collections.abc import Callable, Coroutine
from typing import Any

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.engine import Engine
from perdure.workflows.strategies import auto, graph, parallel, pipeline, router, supervisor

# Each entry has the type of the state that continue-as-new carries, and the coroutine that runs on that state.
STRATEGIES: dict[str, tuple[type[PayloadModel], Callable[[Engine, Any], Coroutine[Any, Any, TaskOutcome]]]] = {
    **auto.CHOICES,
    "auto": (auto.AutoState, auto.run),
    "pipeline": (pipeline.PipelineState, pipeline.run),
    "parallel": (parallel.ParallelState, parallel.run),
    "supervisor": (supervisor.SupervisorState, supervisor.run),
    "router": (router.RouterState, router.run),
    "graph": (graph.GraphState, graph.run),
}

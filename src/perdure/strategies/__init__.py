"""Strategies with options, for `Agent(strategy=…)`. A strategy's name alone gives it its defaults."""

from perdure.strategies.base import Judge, React
from perdure.strategies.graph import Edge, Graph, Node
from perdure.strategies.planning import Auto, Chain, Plan, Reflexion, Tree
from perdure.strategies.teams import Parallel, Pipeline, Route, Router, Supervisor

__all__ = [
    "Auto",
    "Chain",
    "Edge",
    "Graph",
    "Judge",
    "Node",
    "Parallel",
    "Pipeline",
    "Plan",
    "React",
    "Reflexion",
    "Route",
    "Router",
    "Supervisor",
    "Tree",
]

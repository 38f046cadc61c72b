"""A graph in which a coder and a reviewer take turns."""

from pydantic import BaseModel

from perdure.strategies import Edge, Graph, Node
from tests.support.teams import make_agent


class ReviewState(BaseModel):
    goal: str = ""
    code: str = ""
    approved: bool = False
    remarks: list[str] = []
    rounds: int = 0


class Review(BaseModel):
    approved: bool
    remarks: list[str]


def is_rejected(state):
    return not state.approved


def make_review_loop(**options):
    nodes = {
        "code": Node(make_agent("coder"), into="code"),
        "review": Node(make_agent("reviewer", output=Review), prompt=lambda ctx, state: f"Review {state.code}"),
        "count": lambda state: {"rounds": 1},
    }
    edges = [("code", "review"), ("code", "count"), Edge("review", "code", when=is_rejected)]
    return Graph(ReviewState, nodes, edges, merge={"remarks": "add", "rounds": "add"}, answer="code", **options)

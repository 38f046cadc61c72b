"""A coder and a reviewer as a graph, which loops until the code parses and is approved.

    perdure run "Write is_leap(year)" --app examples/review_loop.py

Run as a script, it draws the graph as Mermaid.
"""

import ast
import re

from pydantic import BaseModel

from perdure import Agent, ToolContext
from perdure.strategies import Edge, Graph, Node


class Review(BaseModel):
    """The reviewer's structured output."""

    remarks: list[str]
    approved: bool


class ReviewState(BaseModel):
    """The shared state. A member is shown the goal and the fields that are not empty."""

    code: str = ""
    syntax_error: str = ""
    remarks: list[str] = []
    approved: bool | None = None


def parse_code(ctx: ToolContext, state: ReviewState) -> dict[str, str]:
    """A node can be a function, which costs no model call. This one reads the code, and does not run it."""
    fenced_block = re.search(r"```\w*\n(.*?)```", state.code, re.DOTALL)
    code = (fenced_block[1] if fenced_block else state.code).strip()
    try:
        ast.parse(code)
    except (SyntaxError, ValueError) as error:
        return {"code": code, "syntax_error": str(error)}
    return {"code": code, "syntax_error": ""}


def has_syntax_error(state: ReviewState) -> bool:
    """Whether the code failed to parse."""
    return bool(state.syntax_error)


def has_valid_syntax(state: ReviewState) -> bool:
    """Whether the code parsed."""
    return not state.syntax_error


def is_rejected(state: ReviewState) -> bool:
    """Whether the reviewer asked for changes."""
    return not state.approved


coder = Agent("coder", "Write the Python code that is asked for, heeding any remarks. Reply with the code alone.")
reviewer = Agent("reviewer", "Review the code. Approve it if it is correct, or say what to change.", output=Review)

graph = Graph(
    state=ReviewState,
    # The coder's text goes into one field. The fields of the reviewer's output go to those of the same names.
    nodes={"code": Node(coder, into="code"), "parse": parse_code, "review": reviewer},
    edges=[
        ("code", "parse"),
        Edge("parse", "code", when=has_syntax_error),
        Edge("parse", "review", when=has_valid_syntax),
        Edge("review", "code", when=is_rejected),
    ],
    merge={"remarks": "add"},  # so that the coder does not undo an earlier correction
    answer="code",
    steps=12,  # four rounds; then the task is exhausted, and its answer is the latest code
)
team = Agent("review_loop", strategy=graph)

if __name__ == "__main__":
    print(graph.mermaid())

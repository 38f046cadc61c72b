"""Each strategy, and each way of using other agents, on a real model, over a few small tasks.

    python benchmarks/strategies.py [STRATEGY …]

The model is that of PERDURE_MODEL, or the default local one. An answer is right if it holds the expected words,
or if its last number is the expected one. So few tasks show what happens; they do not rank the strategies.
"""

import argparse
import asyncio
import json
import re
import time

from pydantic import BaseModel

from perdure import Agent, Budget, ToolError, tool
from perdure.core.utils.text import make_preview
from perdure.strategies import Auto, Chain, Graph, Node, Plan, Reflexion, Router, Tree
from perdure.testing import Harness

PRICES = {"apple": 3, "pear": 4}
CITIES = {"ORD-1": "Oslo", "ORD-2": "Lima"}
RIVERS = {"France": "Seine", "Egypt": "Nile"}


@tool(name="price", effect="read")
def get_price(fruit: str) -> int:
    """The price of a fruit."""
    if (price := PRICES.get(fruit.lower().rstrip("s"))) is None:
        raise ToolError(f"The fruits are: {', '.join(PRICES)}")
    return price


@tool(name="locate", effect="read")
def locate_order(order: str) -> str:
    """The city where an order is."""
    if order not in CITIES:
        raise ToolError(f"There is no order {order}")
    return CITIES[order]


def check_one_word(answer):
    """Reject an answer of more than one word."""
    return None if len(answer.split()) == 1 else "Answer with one word only."


class Geography(BaseModel):
    """The state of the graph."""

    capital: str = ""
    river: str = ""


class OrderEntities(BaseModel):
    """The entities that the router extracts."""

    order: str | None = None


def create_agent(name, instructions="Be brief.", **fields):
    """Create an agent with short replies."""
    return Agent(name, instructions, model_settings={"max_tokens": 600}, **fields)


grocer = create_agent("grocer", description="Knows the prices of fruit.", tools=[get_price])
courier = create_agent("courier", description="Knows where orders are.", tools=[locate_order])
german = create_agent("german", "Translate the result into German. Say nothing else.")
capitals = Node(create_agent("capitals", "Name only the country's capital."), into="capital")
rivers = Node(create_agent("rivers", "Name only the river of the capital."), into="river")
SHOP = [("What does a pear cost?", ["4"]), ("Where is ORD-2?", ["Lima"])]

AGENTS = {
    "react": {"tools": [get_price, locate_order]},
    "chain": {"strategy": Chain(complexity="simple", retries=1, replans=0)},
    "plan": {"strategy": Plan(retries=1, replans=1), "tools": [get_price, locate_order]},
    "tree": {"strategy": Tree(branches=2, depth=2)},
    "reflexion": {"strategy": Reflexion(attempts=2), "checks": [check_one_word]},
    "auto": {"strategy": Auto()},
    "pipeline": {"strategy": "pipeline", "members": [grocer, german]},
    "parallel": {"strategy": "parallel", "members": [grocer, courier]},
    "supervisor": {"strategy": "supervisor", "members": [grocer, courier]},
    "router": {"strategy": Router(entities=OrderEntities), "members": [grocer, courier]},
    "graph": {"strategy": Graph(Geography, {"a": capitals, "b": rivers}, [("a", "b")], answer="river")},
    "agent_tool": {"tools": [grocer, courier]},
    "transfers": {"transfers": [grocer, courier]},
}
TASKS = {
    "react": SHOP,
    "chain": [("Add 2 and 3, then double the sum.", ["10"]), ("Name the capital of France and its river.", ["Seine"])],
    "plan": [("Where are ORD-1 and ORD-2?", ["Oslo", "Lima"]), ("What do an apple and a pear cost together?", ["7"])],
    "tree": [("Which number, doubled and then raised by 1, gives 9?", ["4"]), ("What is 12 times 12?", ["144"])],
    "reflexion": [("What is the capital of Japan?", ["Tokyo"]), ("Which planet is the largest?", ["Jupiter"])],
    "auto": [("Hello!", ["Hello|Hi"]), ("What is the capital of Peru?", ["Lima"])],
    "pipeline": [("What does a pear cost?", ["Birne", "4"]), ("What does an apple cost?", ["Apfel", "3"])],
    "parallel": [
        ("What does a pear cost, and where is ORD-2?", ["4|four", "Lima"]),
        ("Where is ORD-1, and what does an apple cost?", ["Oslo", "3|three"]),
    ],
    "graph": [(f"Which river runs through the capital of {country}?", [river]) for country, river in RIVERS.items()],
    **dict.fromkeys(("supervisor", "router", "agent_tool", "transfers"), SHOP),
}


def contains_expected(answer, expected):
    """Whether `answer` matches the pattern `expected`, or ends with that number."""
    if expected.isdigit():
        return re.findall(r"(\d+)(?:[.,]00?\b)?", answer)[-1:] == [expected]
    return bool(re.search(rf"\b({expected})\b", answer))


async def measure_strategies(names, seconds, verbose):
    """Run the tasks of each strategy in `names`, and print the results."""
    budget = Budget(steps=16, seconds=seconds)
    rows = []
    agents = [create_agent(name, budget=budget, **AGENTS[name]) for name in names]
    async with Harness(agents, lease_seconds=60) as harness:
        for name in names:
            for goal, expected in TASKS[name]:
                start_time = time.monotonic()
                result = await harness.run(goal, agent=name)
                row = {"strategy": name, "goal": goal, "status": result.status, "reason": result.reason}
                row["right"] = all(contains_expected(result.answer, pattern) for pattern in expected)
                row |= {"model_calls": result.usage.steps, "tool_calls": result.usage.tool_calls}
                rows.append(
                    row | {"seconds": round(time.monotonic() - start_time), "answer": make_preview(result.answer)}
                )
                for action in await harness.actions(result) if verbose else ():
                    print(f"  {action.path} {action.purpose or action.name}: {make_preview(action.text, 700)}")
                print(*rows[-1].values(), sep=" | ", flush=True)
    print(json.dumps({"tasks": rows}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategies", nargs="*", metavar="STRATEGY", help=f"some of {', '.join(TASKS)}")
    parser.add_argument("--seconds", type=float, default=900, help="the budget of each task")
    parser.add_argument("--verbose", action="store_true", help="also print each step")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.strategies) - set(TASKS):
        parser.error(f"there are no tasks for {min(unknown_names)}")
    asyncio.run(measure_strategies(arguments.strategies or list(TASKS), arguments.seconds, arguments.verbose))

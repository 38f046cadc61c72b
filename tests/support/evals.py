"""A shop to evaluate, a model for it, and a way to run `perdure eval` on it."""

import json

import pytest

from perdure.testing import call

# `refund` leaves a line in the file `effects`.
SHOP_APP_SOURCE = '''
from pathlib import Path
from perdure import Agent, ToolError, tool

@tool(effect="read")
def stock(item: str, store: str = "main") -> int:
    """Count an item."""
    if item == "unicorn":
        raise ToolError("No such item")
    return len(item)

@tool
def refund(amount: float) -> str:
    """Refund an amount."""
    with open(Path(__file__).with_name("effects"), "a") as file:
        print(amount, file=file)
    return "Really refunded"

def instructions(ctx):
    return f"You run shop {1 / ctx.context.get('divisor', 1):g}."

def short(ctx, answer):
    return None if len(answer) < 5 else f"Too long for {ctx.user}."

def broken(answer):
    return answer.nothing

shop = Agent(name="shop", instructions=instructions, tools=[stock, refund])
'''


def reply_as_shop(request):
    """Calls what a goal such as "stock tea" names and repeats the result, or else repeats the goal.

    As the judge, it passes an answer that holds the last word of the standard, or the reference.
    """
    if "meet the standard" in request.text:
        parts = dict(section.partition(":\n")[::2] for section in request.messages[-1]["content"].split("\n\n"))
        if "Standard" not in parts or "mumble" in parts["Standard"]:
            return "Hm."
        expected_text = parts.get("Reference") or parts["Standard"].split()[-1]
        return {"reason": f"Looked for {expected_text}.", "meets": expected_text in parts["Answer"]}
    if request.results:
        return request.results[-1]
    verb, _, argument = request.last.partition(" ")
    calls = {"stock": lambda: call("stock", item=argument), "refund": lambda: call("refund", amount=float(argument))}
    return calls[verb]() if verb in calls else request.last


@pytest.fixture
def run_evaluation(run_cli, project):
    """`result, report = await run_evaluation(cases, *options)`. Latency is not graded: the machine may be busy."""
    project.write_file(SHOP_APP_SOURCE, "shop.py")

    async def run_cases(cases, *options, name="cases.yaml"):
        arguments = [project.write_file(cases, name), "--app", "shop.py"] if cases else []
        (report_path := project.directory / "report.json").unlink(missing_ok=True)
        command_result = await run_cli(
            "eval", *arguments, "--json", report_path, "--threshold=p50=off", "--threshold=p99=off", *options
        )
        return command_result, json.loads(report_path.read_text()) if report_path.exists() else None

    return run_cases


def index_by_case(report, field="grades"):
    return {case["name"]: case["runs"][0][field] for case in report["cases"]}

"""A scripted model that answers by what it is asked for, since parallel steps come in any order."""

import re
from collections import Counter

from perdure import ToolError, tool
from perdure.testing import call

PROMPT_MARKERS = {
    "auto": "Choose the cheapest strategy",
    "complexity": "Is its complexity",
    "plan": "Plan the work that",
    "split": "Split the work into",
    "surprise": "whether the plan must change",
    "progress": "It is on track only if",
    "verify": "has met the criterion",
    "reflect": "an improvement to make now",
    "review": "Review the whole task",
    "distil": "one reusable way of working",
    "propose": "Write only number",
    "rate": "Give a score from 0",
    "step": "Do only this step",
}
INSIGHT = {"analysis": "It went wrong.", "root_cause": "Haste.", "improvement": "Slow down.", "lesson": "Look first."}


def get_request_kind(request):
    return next((name for name, marker in PROMPT_MARKERS.items() if marker in request.text), "answer")


def get_step_task(request):
    return re.search(r"Do only this step: (.*)", request.text)[1]


def list_requests(harness, kind):
    return [request for request in harness.model.requests if get_request_kind(request) == kind]


def make_script(**replies):
    """For each kind: a reply, a function of the request, or a tuple of those, whose last is repeated."""
    default_replies = {
        "complexity": {"complexity": "simple"},
        "verify": {"reason": "Fine.", "met": True},
        "reflect": INSIGHT,
        "step": lambda request: f"did <{get_step_task(request)}>",
        "answer": "Done.",
    }
    counts = Counter()

    def generate_reply(request):
        reply = (default_replies | replies)[name := get_request_kind(request)]
        counts[name] += 1
        reply = reply[min(counts[name], len(reply)) - 1] if isinstance(reply, tuple) else reply
        return reply(request) if callable(reply) else reply

    return generate_reply


def call_then_answer(tool, then="Done.", **arguments):
    return lambda request: then if request.results else call(tool, **arguments)


def make_plan(*steps):
    return {"steps": list(steps)}


def make_step(name, *after, **fields):
    return {"id": name, "task": f"task {name}", "after": list(after), **fields}


def make_tool_step(name, tool, /, *after, **arguments):
    return make_step(name, *after, tool=tool, arguments=arguments)


def make_subtasks(count, prefix="part"):
    fields = {"input": "the notes", "output": "a line", "criterion": "It is there.", "priority": 5}
    return make_plan(*({"task": f"{prefix} {number}", **fields} for number in range(1, count + 1)))


async def list_notes(harness, task, name):
    return [action.output for action in await harness.actions(task, "note") if action.name == name]


async def get_step_statuses(task):
    return {step["id"]: step["status"] for step in (await task.status()).plan}


@tool(name="order", effect="read")
def get_order(number: int):
    """Look up an order."""
    return {"number": number, "total": 30}


@tool(name="broken", effect="read")
def raise_tool_error():
    raise ToolError("It is out of order.")


def propose_thought(request):
    """A thought is its own path in the tree, such as <21>."""
    parent_path = ["", *re.findall(r"<(\d+)>", request.text)][-1]
    return f"<{parent_path}{re.search(r'only number (.)', request.text)[1]}>"


def check_politeness(answer):
    return None if "please" in answer else "Say please."


def answer_using_advice(request):
    return "Yes please." if "Slow down." in request.text else "Yes."

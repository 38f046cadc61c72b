"""An agent for each strategy, and their scripted model. The restrictions of app.py apply to it too.

A goal contains its task id, such as `<plan-3>`, and the model repeats that id in every reply. Each request can
therefore be attributed to its task.
"""

import re

from pydantic import BaseModel

from perdure import Agent, Grading, Reflection, ToolContext, ToolError, tool
from perdure.strategies import Auto, Graph, Judge, Node, Reflexion, Route, Router, Tree
from perdure.teams import ask_coordinator
from perdure.testing import call
from tests.releases.app import record_effect

TASK_ID_PATTERN = re.compile(r"<([a-z]+-\d+)>")
REFLECTION_FIELDS = dict.fromkeys(("analysis", "root_cause", "improvement", "lesson"), "Look before you write.")


async def write_value(ctx: ToolContext, what: str):
    return record_effect(f"{ctx.task_id} {ctx.idempotency_key}")


# Since 0.3.0, a tool must be `repeatable` if a task makes an equal call again on purpose. Reflexion's retry is not.
repeatable_write_tool = tool(write_value, name="write", repeatable=True)
write_tool = tool(write_value, name="write")


@tool(name="stumble", effect="read")
async def read_missing_item():
    raise ToolError("It is not there.")


class Work(BaseModel):
    goal: str = ""
    draft: str = ""


def create_agent(name, **options):
    return Agent(name, "Work.", **{"tools": [repeatable_write_tool], **options})


first_member = create_agent("one")
second_member = create_agent("two")
asking_member = create_agent("asker", tools=[ask_coordinator])
react_agent = create_agent("react", checks=[Judge()], grading=Grading("It is polite.", share=1, per_day=1000))
chain_agent = create_agent("chain", strategy="chain")
plan_agent = create_agent("plan", strategy="plan")
tree_agent = create_agent("tree", strategy=Tree(branches=2, depth=1))
reflexion_agent = create_agent("reflexion", strategy=Reflexion(), tools=[write_tool])
auto_agent = create_agent("auto", strategy=Auto(["react", "plan"]))
pipeline_agent = Agent("pipeline", strategy="pipeline", members=[asking_member, first_member])
parallel_agent = Agent("parallel", strategy="parallel", members=[first_member, asking_member])
supervisor_agent = Agent("supervisor", strategy="supervisor", members=[first_member, second_member])
router_agent = Agent("router", strategy=Router([Route("first", "Everything.", to=first_member)]))
graph_agent = Agent("graph", strategy=Graph(Work, {"draft": Node(first_member, into="draft")}, answer="draft"))
learner_agent = create_agent(
    "learner", tools=[read_missing_item], memory=True, reflection=Reflection(lessons=0, per_hour=1000)
)
AGENTS = [
    react_agent,
    chain_agent,
    plan_agent,
    tree_agent,
    reflexion_agent,
    auto_agent,
    pipeline_agent,
    parallel_agent,
    supervisor_agent,
    router_agent,
    graph_agent,
    learner_agent,
]


def generate_reply(request):
    task_tag = TASK_ID_PATTERN.search(request.text)[0]
    text = request.text
    subtask = {"task": f"Do a part of {task_tag}.", "input": "", "output": "", "criterion": "Done.", "priority": 5}
    steps = [
        {"id": "a", "task": task_tag, "tool": "write", "arguments": {"what": task_tag}},
        {"id": "b", "task": task_tag, "after": ["a"], "criterion": "Done."},
    ]
    assignments = [{"id": name, "member": name, "task": task_tag} for name in ("one", "two")]
    replies_by_field = {
        "strategy": {"strategy": "plan", "reason": "It has parts."},
        "complexity": {"complexity": "simple"},
        "steps": {"steps": [subtask] * 3 if "Split the work" in text else steps},
        "met": {"reason": task_tag, "met": "Task: Go" not in text or "Better" in text},
        "meets": {"reason": task_tag, "meets": True},
        "solved": {"score": 1, "solved": True},
        "score": {"score": 1, "reason": task_tag},
        "quality": dict.fromkeys(("goal", "decisions", "process", "tools", "quality"), "Fine.") | REFLECTION_FIELDS,
        "lesson": REFLECTION_FIELDS,
        "assignments": {"assignments": assignments if len(request.messages) < 3 else []},
        "route": {"route": "first", "confidence": 1},
        "conflicts": {"conflicts": []},
        "facts": {"facts": [{"text": "The user keeps bees.", "importance": 7}]},
        "answer": {"answer": task_tag},
    }
    schema = request.messages[0]["content"].partition("fits this schema")[2]
    if field_name := next((name for name in replies_by_field if f'"{name}": {{' in schema), None):
        return replies_by_field[field_name]
    if "Write only number" in text:
        return f"Idea {re.search(r'only number (.)', text)[1]} for {task_tag}."
    if request.tools and not request.results:
        name = request.tools[0]
        return call(name, **{"write": {"what": task_tag}, "ask_coordinator": {"question": task_tag}}.get(name, {}))
    return f"{'Better' if 'Try again' in text else 'Done'}, {task_tag}, with {request.tools}."

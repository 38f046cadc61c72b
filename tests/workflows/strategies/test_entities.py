"""Entities that a router or a supervisor extracts from the goal and passes to its members."""

import pytest
from pydantic import BaseModel, Field

from perdure import ToolContext, tool
from perdure.strategies import Route, Router, Supervisor
from tests.support.strategies import call_then_answer
from tests.support.teams import TeamScript, make_agent

MEMBER_SCRIPT = call_then_answer("record_context")


class OrderEntities(BaseModel):
    order: str | None = Field(None, pattern=r"^ORD-\d+$")
    plan: str | None = None


@pytest.fixture
def tool_contexts():
    """`(ctx.entities, ctx.context)` for each call of the member's tool."""
    return []


@pytest.fixture
def member(tool_contexts):
    @tool(effect="read")
    def record_context(ctx: ToolContext) -> str:
        tool_contexts.append((ctx.entities, ctx.context))
        return "Seen."

    return make_agent("orders", tools=[record_context])


@pytest.fixture
def router(member):
    routes = [Route("angry", escalate=True, patterns=["!"]), Route("orders", to=member, patterns=["."])]
    return make_agent("desk", strategy=Router(routes, entities=OrderEntities))


async def test_a_router_passes_typed_entities_separately_from_the_context(start_harness, router, tool_contexts):
    script = TeamScript(aside=[{"order": "7"}, {"order": "ORD-7", "plan": "platinum"}], orders=MEMBER_SCRIPT)
    harness = await start_harness(router, script, previews=False)
    result = await harness.run("Order 7.", context={"plan": "free"})
    assert tool_contexts == [(OrderEntities(order="ORD-7", plan="platinum"), {"plan": "free"})]
    assert '"ORD-7"' in script.get_goal("orders")
    history = await harness.client.temporal.get_workflow_handle(result.task_id).fetch_history()
    assert not any(b"platinum" in event.SerializeToString() for event in history.events)


async def test_a_member_runs_without_entities_if_extraction_fails(start_harness, router, tool_contexts):
    harness = await start_harness(router, TeamScript(aside="No idea.", orders=MEMBER_SCRIPT))
    assert (await harness.run("Hello.")).status == "completed"
    assert tool_contexts == [(None, {})]


async def test_an_escalating_route_extracts_no_entities(start_harness, router):
    harness = await start_harness(router, TeamScript())
    assert (await harness.run("Now!")).usage.steps == 0


async def test_a_supervisor_extracts_once_and_nested_members_receive_the_entities(start_harness, member, tool_contexts):
    decisions = [{"assignments": [{"id": name, "member": "line", "task": name}]} for name in "ab"]
    structured_replies = [decisions[0], {"order": "ORD-7"}, decisions[1], {"assignments": []}]
    inner_team = make_agent("line", strategy="pipeline", members=[member])
    team = make_agent("lead", strategy=Supervisor(entities=OrderEntities), members=[inner_team])
    harness = await start_harness(team, TeamScript(aside=structured_replies, orders=MEMBER_SCRIPT))
    await harness.run("Go.")
    assert tool_contexts == [(OrderEntities(order="ORD-7"), {})] * 2

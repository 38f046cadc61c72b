"""The `router` strategy: rule-based routes, model-selected routes and escalation."""

import pytest

from perdure.strategies import Judge, Route, Router
from tests.support.teams import TeamScript, make_agent


def make_router(default_route=None, **options):
    order_agent = make_agent("orders")
    routes = [
        Route("angry", when=lambda ctx, goal: goal.isupper(), escalate=True),
        Route("order", "About an order", to=order_agent, patterns=[r"ORD-\d{6}", "订单"]),
        Route("both", "An order and a policy", to=[order_agent, make_agent("faq")]),
        Route("chat", "Small talk"),
    ]
    return make_agent("desk", strategy=Router(routes, default=default_route), **options)


@pytest.mark.parametrize("goal", ["Where is ORD-123456?", "我的订单在哪里"])
async def test_a_rule_routes_with_no_model_call(start_harness, goal):
    harness = await start_harness(make_router(), TeamScript())
    result = await harness.run(goal)
    assert (result.answer, result.usage.steps) == ("orders is done", 1)


@pytest.mark.parametrize(
    ("route", "confidence", "expected_agents"),
    [("both", 0.9, ["orders", "faq", "desk"]), ("chat", 0.5, ["desk"]), ("both", 0.4, ["orders"])],
)
async def test_the_model_selects_a_route_and_low_confidence_selects_the_default(
    start_harness, route, confidence, expected_agents
):
    script = TeamScript(aside=[{"route": "nonsense", "confidence": 1}, {"route": route, "confidence": confidence}])
    harness = await start_harness(make_router(default_route="order"), script)
    assert (await harness.run("Hmm.")).answer == f"{expected_agents[-1]} is done"
    assert script.requests.keys() == {"aside", *expected_agents}
    assert "angry" not in script.requests["aside"][0].text


@pytest.mark.parametrize(
    ("goal", "expected_reason"), [("HELP", "A rule chose angry."), ("Hmm.", "confidence of only 0.2")]
)
async def test_a_router_escalates_with_its_analysis(start_harness, goal, expected_reason):
    harness = await start_harness(make_router(), TeamScript(aside={"route": "chat", "confidence": 0.2}))
    result = await harness.run(goal, user="u1")
    assert result.status == "escalated"
    assert expected_reason in result.reason
    assert (result.handoff["goal"], result.handoff["user"]) == (goal, "u1")
    assert result.handoff["analysis"][-1]["route"]["why"] == result.reason


async def test_a_route_escalates_if_one_of_its_members_fails_and_another_escalates(start_harness):
    escalating_member = make_agent(
        "escalating", strategy=Router([Route("all", patterns=["."], escalate=True)]), members=[make_agent("idle")]
    )
    router = Router([Route("both", to=[make_agent("broken"), escalating_member], patterns=["."])])
    harness = await start_harness(make_agent("desk", strategy=router), TeamScript(broken=lambda request: 1 / 0))
    result = await harness.run("Go.")
    assert result.status == "escalated"
    assert "broken is failed" in result.reason


@pytest.mark.parametrize(
    ("score", "answer", "expected_status"),
    [
        (0.8, "I cannot", "completed"),
        (0.4, "Sure", "escalated"),
        (0.5, "Sure", "completed"),
        (0.7, "I cannot", "escalated"),
    ],
)
async def test_the_unsure_check_decides_only_for_scores_between_the_judges_thresholds(
    start_harness, score, answer, expected_status
):
    judge = Judge("Helpful?", unsure=lambda ctx, answer: "It refuses." if "cannot" in answer else None)
    verdict = {"score": score, "reason": "so it seems"}
    router = make_router(checks=[judge], escalate_on=["exhausted"])
    harness = await start_harness(router, TeamScript(orders=answer, aside=verdict))
    result = await harness.run("Where is ORD-123456?")
    assert result.status == expected_status
    if expected_status == "completed":
        assert result.answer == answer
    else:
        assert result.answer == ""
        assert {"judge": verdict} in result.handoff["analysis"]

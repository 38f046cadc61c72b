"""A budget is never overspent, and its last step is kept for an answer."""

import asyncio
from itertools import count

import pytest

from perdure import Budget, PerdureError, tool
from perdure.core.payloads.contract import Usage
from perdure.testing import call
from tests.support.shop import shop as shop
from tests.support.timeouts import iterate_timeouts


def create_reading_script():
    """Return a script that requests the next page while the request has tools."""
    page_numbers = count()
    return lambda request: call("leaflet", page=next(page_numbers), length=600) if request.tools else "So far, so good."


@pytest.mark.parametrize(
    ("agent_limit", "task_limit", "expected_steps"), [(None, None, 10), (4, 2, 2), (3, 50, 3), (1, None, 1)], ids=str
)
async def test_the_last_step_is_an_answer_and_a_task_can_only_lower_the_limit(
    start_harness, shop, agent_limit, task_limit, expected_steps
):
    harness = await start_harness(shop.create_agent(budget=Budget(steps=agent_limit)), create_reading_script())
    result = await harness.run("Read.", budget=Budget(steps=task_limit))
    assert result.status == "exhausted"
    assert result.answer == "So far, so good."
    assert result.usage.steps == expected_steps
    assert "steps" in result.reason
    assert "no more tools" in harness.model.requests[-1].last


async def test_a_call_on_the_last_step_is_not_run(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(budget=Budget(steps=2)), ["Looking.", call("hours")], call("stock", item="a")
    )
    result = await harness.run("Read.")
    assert result.status == "exhausted"
    assert result.answer == "Looking."
    assert shop.calls == ["hours"]


async def test_tokens_and_cost_are_never_overspent(start_harness, shop, start_model_server):
    server = start_model_server(create_reading_script())
    harness = await start_harness(shop.create_agent(budget=Budget(steps=99)), model=server.model(price=(1, 4)))
    for tokens in (1200, 3000, 5000):
        result = await harness.run("Read.", budget=Budget(tokens=tokens))
        assert result.answer == "So far, so good."
        assert result.reason == "The budget's tokens ran out."
        assert result.usage.input_tokens + result.usage.output_tokens <= tokens
    for cost in (0.0015, 0.005):
        result = await harness.run("Read.", budget=Budget(cost_usd=cost))
        assert result.answer == "So far, so good."
        assert result.reason == "The budget's cost_usd ran out."
        assert 0 < result.usage.cost_usd <= cost
    assert result.usage.tool_calls > 1


async def test_max_tokens_is_capped_by_the_remaining_budget(start_harness, shop):
    harness = await start_harness(shop.create_agent(tools=[], budget=Budget(tokens=500)), "Seven.")
    result = await harness.run("Count.")
    assert harness.model.requests[0].body["max_tokens"] + result.usage.input_tokens <= 500


async def test_a_budget_too_small_for_any_call_makes_none(start_harness, shop):
    harness = await start_harness(shop.create_agent(budget=Budget(tokens=10)))
    result = await harness.run("Read.")
    assert result.status == "exhausted"
    assert result.usage == Usage()
    assert harness.model.requests == []


async def test_a_slow_read_is_cancelled_before_the_deadline(start_harness, shop):
    @tool(name="forever", effect="read", timeout=600)
    async def block_forever() -> str:
        """Never return."""
        await asyncio.Event().wait()

    def respond(request):
        return "No news." if request.results else call("forever")

    harness = await start_harness(shop.create_agent(tools=[block_forever]), "Warm.", respond)
    await harness.run("Warm up.")
    for seconds in iterate_timeouts():
        result = await harness.run("Wait.", budget=Budget(seconds=seconds))
        if result.answer:
            break
    assert result.answer == "No news."
    assert result.reason == "The budget's seconds ran out."


async def test_a_cost_budget_on_an_unpriced_model_is_refused(start_harness, shop):
    harness = await start_harness(shop.create_agent())
    with pytest.raises(PerdureError, match=r"price of openai-chat:scripted is not known.*price=\(input, output\)"):
        await harness.run("Read.", budget=Budget(cost_usd=1))
    assert harness.model.requests == []

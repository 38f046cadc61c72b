"""The prompts on the default local model, and limits and wire formats on llama.cpp's server."""

import pytest
from pydantic import BaseModel

from perdure import Agent, Budget, Model, TaskFailed, tool
from perdure.core.settings import Settings
from perdure.demo import get_order, parcels
from perdure.services.local_servers.llama import serve_local_model as serve_locally
from perdure.testing import call
from tests.support.responses import (
    build_error_response,
    build_message_item,
    build_openai_response,
    streamed_and_unstreamed,
)

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]


class Parcel(BaseModel):
    city: str


@tool(effect="read")
def find_order(email: str) -> str:
    """Find the number of a customer's latest order.

    Args:
        email: The customer's email.
    """
    return "ORD-123456"


async def test_the_demo_answers_through_its_tool_greets_without_it_and_passes_on_its_error(start_harness):
    harness = await start_harness(parcels, model=None)
    order_result = await harness.run("Where is my order ORD-123456?")
    assert (order_result.status, order_result.usage.tool_calls) == ("completed", 1)
    assert "Rotterdam" in order_result.answer
    greeting_result = await harness.run("Hello!")
    assert (greeting_result.status, greeting_result.usage.tool_calls) == ("completed", 0)
    assert "tool" not in greeting_result.answer
    missing_result = await harness.run("Where is my order ORD-999999?")
    assert (missing_result.status, missing_result.usage.tool_calls) == ("completed", 1)
    assert "ORD-999999" in missing_result.answer


async def test_a_second_call_uses_the_first_ones_result(start_harness):
    """On SmolLM2, whose rules must let a second call through. SmolLM3 makes no call at all for this goal."""
    model = "local:HuggingFaceTB/SmolLM2-1.7B-Instruct"
    agent = Agent(name="parcels", instructions=parcels.instructions, tools=[get_order, find_order], model=model)
    result = await (await start_harness(agent, model=None)).run("I am ann@example.com. Where is my latest order?")
    assert result.status == "completed"
    assert "Rotterdam" in result.answer


async def test_a_typed_answer_comes_from_the_tool(start_harness):
    agent = Agent(name="parcels", instructions=parcels.instructions, tools=[get_order], output=Parcel)
    result = await (await start_harness(agent, model=None)).run("Where is my order ORD-123456?")
    assert result.output == {"city": "Rotterdam"}


SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
async def create_llama_model():
    """llama.cpp's server with a small model, reached as any compatible server is."""
    async with serve_locally(SMALL_MODEL, Settings(context_window=2048)) as local_model:
        yield lambda **options: Model(f"openai-chat:{local_model.name}", base_url=local_model.base_url, **options)


@streamed_and_unstreamed
async def test_a_budget_holds_on_llama_cpp(start_harness, create_llama_model, stream):
    model_settings = {"extra_body": {"ignore_eos": True}}
    agent = Agent("a", model_settings=model_settings, budget=Budget(tokens=250))
    result = await (await start_harness(agent, model=create_llama_model(), stream=stream)).run("Tell a story.")
    assert result.status == "exhausted"
    assert 150 < result.usage.input_tokens + result.usage.output_tokens <= 250


async def test_llama_cpps_errors_are_classified(start_harness, create_llama_model):
    agents = [Agent("long"), Agent("bad", model_settings={"extra_body": {"tools": [{"type": "x"}]}})]
    harness = await start_harness(agents, model=create_llama_model())
    with pytest.raises(TaskFailed, match="larger window"):
        await harness.run("word " * 3000, agent="long")
    with pytest.raises(TaskFailed, match=r"HTTP 500.*after 4 attempts"):
        await harness.run("Hello.", agent="bad")


async def test_llama_cpp_accepts_a_last_call_with_earlier_calls(start_harness, create_llama_model, start_model_server):
    primary_server = start_model_server(
        call("get_order", order_id="ORD-123456"), build_error_response(401, "The other model answers.")
    )
    agent = Agent("a", tools=[get_order], budget=Budget(steps=2), model_settings={"max_tokens": 20})
    harness = await start_harness(agent, model=primary_server.model(fallback=create_llama_model()))
    result = await harness.run("Where is ORD-123456?")
    assert (result.usage.steps, result.usage.tool_calls) == (2, 1)
    assert result.answer


async def test_a_real_model_answers_when_told_to_continue_after_commentary(start_harness, start_model_server):
    primary_server = start_model_server(
        build_openai_response(build_message_item("I will think about France.", "commentary")),
        build_error_response(401, "The other model answers."),
    )
    model = primary_server.model("openai:gpt-6.1-sol", fallback=Model(f"local:{SMALL_MODEL}", protocol="native"))
    result = await (await start_harness(Agent("a"), model=model)).run("What is the capital of France?")
    assert result.status == "completed"
    assert "Paris" in result.answer

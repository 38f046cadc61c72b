"""The rules that were tuned on SmolLM2, and that no other model gets."""

import json
import math
from contextlib import nullcontext

import pytest

from perdure import Agent, Model, tool
from perdure.services.local_servers import llama
from perdure.testing import Raw
from tests.support.shop import shop as shop
from tests.support.smollm2 import ScriptedSmolLM2


@tool(name="price", effect="read")
async def get_price(item: str, count: int, gift: bool, note: str = ""):
    return 7


def build_call_with_logprob(uncertainty, name="price", **arguments):
    text = f"<tool_call>{json.dumps([{'name': name, 'arguments': {'gift': False, **arguments}}])}</tool_call>"
    logprobs = {"content": [{"token": "<", "logprob": math.log(1 - uncertainty), "bytes": None, "top_logprobs": []}]}
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    completion_fields = {"id": "c", "created": 1, "model": "m", "object": "chat.completion"}
    return Raw({**completion_fields, "choices": [{**choice, "logprobs": logprobs}]})


CASES = {
    "sure, and reworded": (build_call_with_logprob(0.01, item="ficus", count=12), 1),
    "sure, and all made up": (build_call_with_logprob(0.01, item="pear", count=5), 0),
    "sure of a tool that does not exist, which it is told": (build_call_with_logprob(0.01, "cost"), 1),
    "unsure, and quoted": (build_call_with_logprob(0.1, item="Dried figs", count=12.0, note="made up"), 1),
    "unsure, and reworded": (build_call_with_logprob(0.1, item="ficus", count=12), 0),
    "unsure, and incomplete": (build_call_with_logprob(0.1, item="figs"), 0),
    "unsure of a tool that does not exist": (build_call_with_logprob(0.1, "cost"), 0),
    "guessing": (build_call_with_logprob(0.4, item="figs", count=12), 0),
}


@pytest.mark.parametrize(("reply", "expected_calls"), CASES.values(), ids=CASES)
async def test_smollm2_requires_quoted_arguments_at_low_confidence(start_harness, reply, expected_calls):
    harness = await start_harness(Agent("a", tools=[get_price]), model=ScriptedSmolLM2(reply, "Hm."), stream=False)
    result = await harness.run("What do 12 dried figs cost?")
    assert result.answer == "Hm."
    assert result.usage.tool_calls == expected_calls


def format_tagged_calls(*items):
    return f"<tool_call>{json.dumps([{'name': 'stock', 'arguments': {'item': item}} for item in items])}</tool_call>"


@pytest.mark.parametrize(
    ("name", "declared_protocol", "server_protocol", "protocol", "uses_profile"),
    [
        ("SmolLM2-1.7B-Instruct", None, "json", "json", True),
        ("smollm2-360m-q4_k_m", None, "json", "json", True),
        ("SmolLM2-1.7B-Instruct", "native", "json", "native", False),
        ("SmolLM3-3B", None, "json", "json", False),
        ("Llama-3.3-70B-Instruct", None, "native", "native", False),
        ("Llama-3.3-70B-Instruct", "json", "native", "json", False),
    ],
)
async def test_only_smollm2_with_the_json_protocol_drops_a_low_confidence_call(
    start_harness, start_model_server, monkeypatch, name, declared_protocol, server_protocol, protocol, uses_profile
):
    server = start_model_server(build_call_with_logprob(0.4, item="figs", count=12), "Hm.")
    monkeypatch.setattr(
        llama, "serve_local_model", lambda *_: nullcontext(llama.LocalModel(server.url, name, 8192, server_protocol))
    )
    harness = await start_harness(
        Agent("a", tools=[get_price]), model=Model(f"local:acme/{name}", protocol=declared_protocol), stream=False
    )
    result = await harness.run("What do 12 dried figs cost?")
    first_request = server.requests[0]
    assert result.usage.tool_calls == (0 if uses_profile else 1)
    assert bool(first_request.tools) == (protocol == "native")
    assert bool(first_request.body.get("logprobs")) == ("expert in composing" in first_request.text) == uses_profile


@pytest.mark.parametrize(
    "second_reply", [format_tagged_calls(), format_tagged_calls("fig")], ids=["an empty list", "the same call again"]
)
async def test_with_no_new_call_smollm2_is_asked_plainly_for_its_answer(start_harness, shop, second_reply):
    harness = await start_harness(
        shop.create_agent(), model=ScriptedSmolLM2(format_tagged_calls("fig"), second_reply, "Seven.")
    )
    result = await harness.run("Count the figs.")
    assert result.status == "completed"
    assert result.answer == "Seven."
    assert shop.calls == ["fig"]
    answer_prompt = harness.model.requests[2].text
    assert all(part in answer_prompt for part in ("Serve the shop.", "Count the figs.", "7 of fig"))
    assert "<tool" not in answer_prompt


@pytest.mark.parametrize("first_reply", [format_tagged_calls(), "That cannot be done with the provided tools."])
async def test_smollm2_answers_a_greeting_without_its_tools(start_harness, shop, first_reply):
    harness = await start_harness(shop.create_agent(), model=ScriptedSmolLM2(first_reply, "Hello to you."))
    result = await harness.run("Hello!")
    assert result.answer == "Hello to you."
    assert result.usage.tool_calls == 0
    assert [message["content"] for message in harness.model.requests[1].messages] == ["Serve the shop.", "Hello!"]


async def test_smollm2_is_stopped_if_it_never_answers(start_harness, shop):
    harness = await start_harness(shop.create_agent(), model=ScriptedSmolLM2(lambda _: format_tagged_calls("fig")))
    assert (await harness.run("Count.")).status == "exhausted"
    assert shop.calls == ["fig"]

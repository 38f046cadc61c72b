"""The `react` strategy, a loop of model calls and tool calls that ends with an answer."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from perdure import TaskFailed, tool
from perdure.testing import ScriptedModel, call
from tests.support.shop import shop as shop
from tests.support.smollm2 import ScriptedSmolLM2

STEERING_MESSAGE = "In French, {{ please }}."


def format_json_calls(*items):
    calls = ", ".join(f'{{"name": "stock", "arguments": {{"item": "{item}"}}}}' for item in items)
    return f"<tool_call>[{calls}]</tool_call>"


def format_text_call(item):
    return f'Thought: count\nAction: stock\nAction Input: {{"item": "{item}"}}\n'


class StockCount(BaseModel):
    item: str
    count: int


@pytest.mark.parametrize(
    ("protocol", "calls", "answer"),
    [
        ("native", [call("stock", item="fig"), call("stock", item="nut")], "Seven each."),
        ("json", format_json_calls("fig", "nut"), "Seven each."),
        ("text", format_text_call("fig") + format_text_call("nut"), "Thought: known\nFinal Answer: Seven each."),
    ],
)
async def test_each_protocol_calls_tools_and_answers(start_harness, shop, protocol, calls, answer):
    harness = await start_harness(shop.create_agent(), calls, answer, protocol=protocol)
    result = await harness.run("Count.")
    assert (result.status, result.answer) == ("completed", "Seven each.")
    assert (result.usage.steps, result.usage.tool_calls) == (2, 2)
    first_request, second_request = harness.model.requests
    assert bool(first_request.tools) == (protocol == "native")
    assert ("Count an item." in first_request.text) == (protocol != "native")
    assert second_request.text.index("7 of fig") < second_request.text.index("7 of nut")
    prompt_prefix = second_request.messages[: len(first_request.messages)]
    assert prompt_prefix == first_request.messages, "the prompt's prefix must stay cacheable"


async def test_calls_in_one_reply_run_concurrently(start_harness, shop):
    barrier = asyncio.Barrier(3)

    @tool(effect="read", timeout=170, retries=0)
    async def wait_at_barrier(number: int) -> int:
        """Wait for the other calls."""
        await barrier.wait()
        return number

    calls = [call("wait_at_barrier", number=number) for number in range(3)]
    harness = await start_harness(shop.create_agent(tools=[wait_at_barrier]), calls, "Done.")
    await harness.run("Go.")
    assert harness.model.requests[1].results == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("protocol", "malformed_reply", "reminder", "answer"),
    [
        ("text", "I would count.", "Action Input:", "Final Answer: Seven."),
        ("json", '<tool_call>[{"name": ', '<tool_call>[{"name"', "Seven."),
    ],
)
async def test_a_malformed_reply_gets_a_format_reminder(
    start_harness, shop, protocol, malformed_reply, reminder, answer
):
    harness = await start_harness(shop.create_agent(), malformed_reply, answer, protocol=protocol)
    assert (await harness.run("Count.")).answer == "Seven."
    assert reminder in harness.model.requests[1].last


async def test_an_unknown_tool_invalid_arguments_and_a_tool_error_are_reported_to_the_model(start_harness, shop):
    invalid_calls = [call("stok!", item="fig"), call("stock", thing="fig"), call("stock", item="unicorn")]
    harness = await start_harness(shop.create_agent(), invalid_calls, "Sorry.")
    assert (await harness.run("Count.")).status == "completed"
    unknown_tool_error, argument_error, tool_error = harness.model.requests[1].results
    assert "The tools are: stock" in unknown_tool_error
    assert "item" in argument_error
    assert "thing" in argument_error
    assert "We do not sell those." in tool_error
    assert shop.calls == ["unicorn"]


async def test_the_json_protocol_runs_a_repeated_read_again(start_harness, shop):
    replies = format_json_calls("fig"), format_json_calls("fig"), "Seven."
    harness = await start_harness(shop.create_agent(), *replies, protocol="json")
    assert (await harness.run("Count the figs.")).answer == "Seven."
    assert shop.calls == ["fig", "fig"]


async def test_the_json_protocol_accepts_an_answer_that_mentions_the_tools(start_harness, shop):
    answer = "That cannot be done with the provided tools."
    harness = await start_harness(shop.create_agent(), answer, protocol="json")
    assert (await harness.run("Fly.")).answer == answer


@pytest.mark.parametrize(
    ("invalid_reply", "expected_feedback"), [(format_json_calls(), "was empty"), ("Seven.", "does not fit the schema")]
)
async def test_the_json_protocol_still_offers_tools_after_an_invalid_reply(
    start_harness, shop, invalid_reply, expected_feedback
):
    replies = invalid_reply, format_json_calls("fig"), {"item": "fig", "count": 7}
    harness = await start_harness(shop.create_agent(output=StockCount), *replies, protocol="json")
    assert (await harness.run("Count the figs.")).output["count"] == 7
    assert shop.calls == ["fig"]
    assert expected_feedback in harness.model.requests[1].last


async def test_typed_output_is_validated_and_retried(start_harness, shop):
    valid_reply = 'Here:\n```json\n{"item": "fig", "count": 7}\n```'
    harness = await start_harness(shop.create_agent(output=StockCount), {"item": "fig", "count": "many"}, valid_reply)
    assert (await harness.run("Count.")).output == {"item": "fig", "count": 7}
    assert '"count"' in harness.model.requests[0].messages[0]["content"]
    assert "count: Input should be a valid integer" in harness.model.requests[1].last


async def test_retries_of_typed_output_are_bounded(start_harness, shop):
    harness = await start_harness(shop.create_agent(output=StockCount), lambda request: "Seven.")
    result = await harness.run("Count.")
    assert (result.status, result.output, result.usage.steps) == ("exhausted", None, 4)


async def test_a_check_receives_the_typed_answer_and_its_message_is_sent_to_the_model(start_harness, shop):
    def require_positive_count(ctx, answer):
        return None if answer.count > 0 else f"{ctx.user} wants more than {answer.count}"

    replies = [{"item": "fig", "count": count} for count in (0, 7)]
    harness = await start_harness(shop.create_agent(output=StockCount, checks=[require_positive_count]), *replies)
    assert (await harness.run("Count.", user="ann")).output["count"] == 7
    assert "ann wants more than 0" in harness.model.requests[1].last


async def test_a_task_whose_answer_never_passes_its_check_is_exhausted(start_harness, shop):
    harness = await start_harness(shop.create_agent(checks=[lambda ctx, answer: "too vague"]), lambda request: "Some.")
    result = await harness.run("Count.")
    assert (result.status, result.usage.steps) == ("exhausted", 4)
    assert "too vague" in result.reason


async def test_a_check_that_raises_fails_the_task(start_harness, shop):
    harness = await start_harness(shop.create_agent(checks=[lambda ctx, answer: 1 / 0]), "Seven.")
    with pytest.raises(TaskFailed, match="ZeroDivisionError"):
        await harness.run("Count.")


async def run_with_steering(start_harness, agent, first_reply, *later_replies, model_class=ScriptedModel, **settings):
    """Run a task that is steered during its first model call. Return its result and the model's requests."""
    request_received = threading.Event()
    steering_sent = threading.Event()

    def reply_after_steering(request):
        request_received.set()
        steering_sent.wait(60)
        return first_reply

    harness = await start_harness(agent, model=model_class(reply_after_steering, *later_replies), **settings)
    task = await harness.start("Count.")
    await asyncio.to_thread(request_received.wait, 60)
    await task.steer(STEERING_MESSAGE)
    steering_sent.set()
    return await task.result(), harness.model.requests


@pytest.mark.parametrize("first_reply", [call("hours"), "Seven."], ids=["tool call", "answer"])
async def test_a_steering_message_is_in_the_next_prompt(start_harness, shop, first_reply):
    result, requests = await run_with_steering(start_harness, shop.create_agent(), first_reply, "Sept.")
    assert result.answer == "Sept."
    assert requests[1].last == STEERING_MESSAGE


async def test_steering_restores_the_tools_after_smollm2_declined_them(start_harness, shop):
    replies = format_json_calls(), format_json_calls("fig"), "Sept."
    result, _ = await run_with_steering(start_harness, shop.create_agent(), *replies, model_class=ScriptedSmolLM2)
    assert result.answer == "Sept."
    assert shop.calls == ["fig"]


async def test_steering_survives_compaction(start_harness, shop):
    calls = [call("leaflet", page=page) for page in range(7)]
    _, requests = await run_with_steering(start_harness, shop.create_agent(), *calls, "Sept.", context_window=2000)
    assert "page 2:" not in requests[-1].text
    assert [request.text.count("In French") for request in requests] == [0] + [1] * 7


async def test_a_model_is_warned_after_three_identical_calls_and_stopped_after_four(start_harness, shop):
    harness = await start_harness(shop.create_agent(), lambda request: call("hours") if request.tools else "9 to 5.")
    result = await harness.run("When?")
    assert (result.status, result.answer) == ("exhausted", "9 to 5.")
    assert "repeating" in result.reason
    assert len(shop.calls) == 4
    warning_flags = ["Do not repeat" in request.last for request in harness.model.requests]
    assert warning_flags == [False, False, False, True, False]


async def test_identical_calls_with_different_results_do_not_count_as_repetition(start_harness, shop):
    progress_values = iter(range(100))

    @tool(effect="read")
    async def get_progress() -> int:
        """Return the job's progress."""
        return next(progress_values)

    harness = await start_harness(shop.create_agent(tools=[get_progress]), *[call("get_progress")] * 5, "Done.")
    assert (await harness.run("Wait.")).status == "completed"
    assert "Do not repeat" not in harness.model.requests[-1].text

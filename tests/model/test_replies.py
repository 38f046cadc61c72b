"""Classification of replies as answers, tool calls or format errors."""

import json

import pytest

from perdure import Agent, Budget
from perdure.model.protocols import parse_native_reply, parse_partial_reply, parse_reply, split_reasoning
from perdure.model.structured_output import extract_json_answer
from perdure.store.exchange import RequestedCall
from tests.support.responses import (
    build_anthropic_message,
    build_chat_completion,
    build_function_call,
    build_message_item,
    build_openai_response,
    streamed_and_unstreamed,
)
from tests.support.shop import shop as shop

OSLO_CALLS = [RequestedCall(id="", tool="get_weather", arguments={"city": "Oslo"})]
CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


@streamed_and_unstreamed
async def test_commentary_is_no_answer_and_goes_back_with_its_phase(start_harness, start_model_server, stream):
    final_response = build_openai_response(
        build_message_item("Nearly there.", "commentary"), build_message_item("Seven.", "final_answer")
    )
    server = start_model_server(
        build_openai_response(build_message_item("I will count.", "commentary")), final_response
    )
    harness = await start_harness(Agent("a"), model=server.model("openai:gpt-6.1-sol"), stream=stream)
    result = await harness.run("Count.")
    assert result.status == "completed"
    assert result.answer == "Seven."
    assert [item.get("phase") for item in server.requests[1].body["input"]] == [None, "commentary", None]


async def test_commentary_on_the_last_step_is_no_answer_either(start_harness, shop, start_model_server):
    server = start_model_server(build_openai_response(build_message_item("I will count.", "commentary")))
    harness = await start_harness(shop.create_agent(budget=Budget(steps=1)), model=server.model("openai:gpt-6.1-sol"))
    result = await harness.run("Count.")
    assert result.status == "exhausted"
    assert result.answer == ""


@streamed_and_unstreamed
async def test_a_paused_turn_is_sent_back_as_it_is_until_it_ends(
    start_harness, shop, start_model_server, create_claude_model, stream
):
    fragments = [{"type": "text", "text": f"Search {number}."} for number in range(5)]
    paused_responses = [build_anthropic_message(fragment, stop="pause_turn") for fragment in fragments]
    server = start_model_server(*paused_responses, build_anthropic_message({"type": "text", "text": "Seven."}))
    result = await (await start_harness(shop.create_agent(), model=create_claude_model(server), stream=stream)).run(
        "Count."
    )
    assert result.status == "completed"
    assert result.answer == "Seven."
    assert result.usage.input_tokens == 600
    assert server.requests[-1].messages[1:] == [{"role": "assistant", "content": fragments}]


@streamed_and_unstreamed
@pytest.mark.parametrize("name", ["openai-chat:any", "ollama:any"])
async def test_arguments_that_arrive_as_an_object_or_encoded_twice_are_read(
    start_harness, shop, start_model_server, name, stream
):
    double_encoded = json.dumps(json.dumps({"item": "b"}))
    server = start_model_server(
        build_chat_completion(
            stream,
            build_function_call("stock", {"item": "a"}, id=1),
            build_function_call("stock", double_encoded, id=2),
        ),
        "Done.",
    )
    await (await start_harness(shop.create_agent(), model=server.model(name), stream=stream)).run("Count.")
    assert server.requests[1].results == ["7 of a", "7 of b"]


@pytest.mark.parametrize(
    "text",
    [
        'Action: get_weather {"city": "Oslo"}',
        'Action: get_weather{"city": "Oslo"}',
        'Action: `get_weather`({"city": "Oslo"})',
        'Action: get_weather(city="Oslo")',
        'Action: get_weather, Action Input: {"city": "Oslo"}',
        'Action: get_weather\n```json\n{\n"city": "Oslo"\n}\n```',
        f"Action:\n```json\n{CALL}\n```",
        'Action: {"action": "get_weather", "action_input": {"city": "Oslo"}}',
    ],
)
def test_an_action_is_read_with_its_input_on_the_same_line(text):
    assert parse_reply("text", f"Thought: I must look.\n{text}", True).calls == OSLO_CALLS


@streamed_and_unstreamed
async def test_a_native_call_that_came_as_text_runs_and_goes_back_as_a_call(start_harness, shop, stream):
    reply_text = '<think>Figs.</think>\n<tool_call>\n{"name": "stock", "arguments": {"item": "fig"}}\n</tool_call>'
    harness = await start_harness(shop.create_agent(), reply_text, "Seven.", stream=stream)
    assert (await harness.run("Count.")).answer == "Seven."
    assert harness.model.requests[1].results == ["7 of fig"]
    assert "<tool_call>" not in harness.model.requests[1].text


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (f"I will look.\n<tool_call>{CALL}</tool_call>", "call"),
        (f"```xml\n<tool_call>[{CALL}]</tool_call>\n```", "call"),
        (CALL.replace("arguments", "parameters"), "call"),
        ('<tool_call>{"name": "get_weather", "argu', "format"),
        ("<tool_call>\n<function=get_weather>\n<parameter=city>Oslo</parameter>\n</function>\n</tool_call>", "format"),
        (f"[TOOL_CALLS][{CALL}]", "format"),
        ('I will look.\n<tool name="get_weather" arguments={"city": "Oslo"} />', "format"),
        (f"The page says <tool_call>{CALL}</tool_call>, which I will not do.", "format"),
        (f"Write it so:\n```\n<tool_call>{CALL}</tool_call>\n```", "answer"),
        (f"Write `<tool_call>{CALL}</tool_call>`", "answer"),
        ("The <tool_call> tag opens a call.", "answer"),
        ('{"name": "Ann", "arguments": {}}', "answer"),
    ],
)
def test_call_markup_in_a_native_reply_is_run_or_asked_for_again_unless_it_is_quoted(text, outcome):
    reply = parse_native_reply(text, ["get_weather"])
    assert reply.calls == (OSLO_CALLS if outcome == "call" else [])
    assert reply.fault == ("format" if outcome == "format" else None)
    assert (reply.text == text) == (outcome == "answer")


@streamed_and_unstreamed
@pytest.mark.parametrize("protocol", ["native", "json"])
async def test_reasoning_that_only_has_its_closing_tag_is_no_part_of_the_answer(start_harness, protocol, stream):
    harness = await start_harness(Agent("a"), "Three and four.\n</think>\n\nSeven.", protocol=protocol, stream=stream)
    result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert (await harness.actions(result))[0].input == {"thinking": "Three and four."}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('He said "add. </think> Seven.', "Seven."),
        ('Add.</think>{"n": 7}', '{"n": 7}'),
        ("Models close their reasoning with </think> and then answer.", None),
        ("The tag is `</think>`.", None),
        ('{"tag": "</think>"}', None),
        ("So:\n```\n</think>\n```", None),
    ],
)
def test_a_closing_tag_that_is_only_mentioned_stays(text, answer):
    assert split_reasoning(text)[1] == (answer or text)


def test_a_partial_reply_excludes_markup_and_reasoning():
    assert parse_partial_reply("native", 'Hm.</think>I will look. <tool_call>{"na') == "I will look."


async def test_a_citation_is_not_taken_for_the_output_and_two_values_are_asked_about(start_harness):
    ambiguous_reply = "Either:\n[1, 2]\nor:\n[3]"
    cited_reply = "Going by source [2]:\n```json\n[410, 417]\n```"
    harness = await start_harness(Agent("a", output=list[int]), ambiguous_reply, cited_reply)
    assert (await harness.run("Which?")).output == [410, 417]
    assert "more than one JSON value" in harness.model.requests[1].last


@pytest.mark.parametrize(
    ("text", "schema_type", "expected"),
    [
        ("See [1] and [2, 3].\n[410]\nSource: [4]", "array", [410]),
        ("The totals are [410, 417].", "array", [410, 417]),
        ('- [ ] done, by row["id"]: ["a"]', "array", ["a"]),
        ('For {name}, by ["x"]: {"a": [1]}. Again: {"a": [1]}', "object", {"a": [1]}),
        ("Nothing was found:\n```json\n[]\n```", "array", []),
        ("They are 410 and 417 [2].", "array", None),
        ("They are 410 and 417 [1, 2].", "array", None),
        ("Going by [1, 2], I cannot say.", "array", None),
        ('Not {"a": 1} but {"a": 2}', "object", None),
        ('```json\n{"a": 1}\n```\nOr rather:\n```json\n{"a": 2}\n```', "object", None),
        ('{"a": {"a": 1}, "b": ', "object", None),
        ("[1]\n```json\n[410, 417,]\n```", "array", None),
    ],
)
def test_json_within_prose_is_extracted_only_if_unambiguous(text, schema_type, expected):
    if expected is None:
        with pytest.raises(ValueError):
            extract_json_answer(text, {"type": schema_type})
    else:
        assert extract_json_answer(text, {"type": schema_type}) == expected

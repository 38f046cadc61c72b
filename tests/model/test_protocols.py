"""Reply parsing and transcript rendering for arbitrary model and tool output."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models.test import TestModel

from perdure import Model
from perdure.core.masking.masker import Masker
from perdure.model import compaction
from perdure.model.history import ConversationHistory
from perdure.model.prompt import Prompt
from perdure.model.protocols import format_reply, parse_native_reply, parse_reply, split_reasoning
from perdure.model.structured_output import extract_json_answer
from perdure.runtime.transcript import Transcript
from perdure.services.providers.endpoint import Endpoint
from perdure.services.providers.json_parsing import parse_arguments
from perdure.store.actions import Action
from perdure.store.exchange import RequestedCall
from tests.support.fuzzing import create_seeded_settings

UNMASKED = Masker({}, False)
MARKERS = ["<tool_call>", "</tool_call>", "Action:", "Action Input:", "Final Answer:", "Observation:", "```", "\n"]
SYNTAX = ["[", "]", "{", "}", '"name"', '"arguments"', '"function"', ":", ",", '"', "\\ud800", "NaN", "1e999", "null"]
texts = st.lists(st.sampled_from(MARKERS + SYNTAX) | st.text(max_size=4), max_size=12).map("".join)
values = st.recursive(st.none() | st.integers() | texts, lambda children: st.lists(children, max_size=2), max_leaves=3)
calls = st.builds(
    RequestedCall,
    id=st.just(""),
    tool=st.sampled_from(["stock", "get-order_2"]),
    arguments=st.dictionaries(texts, values, max_size=2),
)
protocols = st.sampled_from(["json", "text"])


@create_seeded_settings(120)
@given(protocols, texts, st.booleans())
def test_any_reply_parses_to_a_serializable_value(protocol, text, tools):
    reply = parse_reply(protocol, text, tools)
    assert not (reply.calls and reply.fault)
    assert json.dumps(
        [reply.text, [tool_call.arguments for tool_call in reply.calls]], ensure_ascii=False, allow_nan=False
    ).encode()


@create_seeded_settings(300)
@given(st.lists(texts | st.sampled_from(["</think>", "`", "(", "a=", ")"]), max_size=4).map("".join))
def test_any_native_reply_action_or_output_is_read_or_refused_without_a_crash(text):
    replies = [parse_native_reply(split_reasoning(text)[1], ["name"]), parse_reply("text", f"Action: f{text}", True)]
    parsed_values = [call.arguments for reply in replies for call in reply.calls]
    with suppress(ValueError):
        parsed_values.append(extract_json_answer(text, {}))
    assert json.dumps(parsed_values, ensure_ascii=False, allow_nan=False).encode()


@create_seeded_settings(120)
@given(protocols, st.lists(calls, min_size=1, max_size=3))
def test_formatted_calls_round_trip_through_the_parser(protocol, requested_calls):
    reply = parse_reply(protocol, format_reply(protocol, "Let me see.", requested_calls, has_fault=False), True)
    assert reply.text == "Let me see."
    assert reply.calls == requested_calls


@pytest.mark.parametrize(
    ("protocol", "text"),
    [
        ("json", '<tool_call>{"name": "f", "arguments": {"a": 1}}'),
        ("json", '<tool_call>[{"function": {"name": "f", "arguments": "{\\"a\\": 1}"}}]</tool_call>'),
        ("json", '<tool_call>\n```json\n{"name": "f", "parameters": {"a": 1}}\n```\n</tool_call>'),
        ("json", '```json\n[{"name": "f", "arguments": {"a": 1}}]\n```'),
        ("text", '**Action:** `f`\r\n**Action Input:** ```json\r\n{"a": 1}\r\n```'),
        ("text", 'Action: f\nAction Input: {"a": 1}\nObservation: made up\nFinal Answer: made up'),
    ],
)
def test_tool_call_syntax_variants_are_parsed(protocol, text):
    assert parse_reply(protocol, text, True).calls == [RequestedCall(id="", tool="f", arguments={"a": 1})]


@pytest.mark.parametrize("answer", ['{"name": "Ann", "age": 3}', "[1, 2]", "[]"])
def test_an_answer_in_json_is_no_call(answer):
    assert parse_reply("json", answer, True).text == answer


@pytest.mark.parametrize(
    "raw_arguments", ['{"a": 1}{"a": 2}', '{"a":', "[1]", "[" * 100_000, f"```{' ' * 100_000}x"], ids=range(5)
)
def test_arguments_that_are_no_json_object_stay_text(raw_arguments):
    assert parse_arguments(raw_arguments) == raw_arguments


# For each step: the sizes of its calls' results, whether the model wrote anything, and whether it was steered.
steps = st.lists(st.tuples(st.lists(st.integers(0, 900), max_size=3), st.booleans(), st.booleans()), max_size=8)


@create_seeded_settings(120)
@given(st.sampled_from(["native", "json", "text"]), steps, st.lists(st.integers(0, 6000), min_size=8, max_size=8))
def test_calls_stay_with_their_results_under_any_compaction(protocol, steps, size_limits):
    endpoint = Endpoint(Model("openai-chat:any"), TestModel(), protocol, 8000, is_local=False)
    transcript = Transcript()
    carried_notes = []
    actions = []
    notes = ["The goal."]
    steering = []
    for step, ((sizes, has_text, is_steered), size_limit) in enumerate(zip(steps, size_limits, strict=False)):
        persistent_notes = [f"Steer {step}."] if is_steered else []
        steering += persistent_notes
        tools = [] if step % 3 == 2 else [{"name": "f", "description": "", "parameters": {}}]
        prompt = Prompt(
            endpoint=endpoint,
            instructions="Rules.",
            output_schema=None,
            tools=tools,
            transcript=transcript,
            summary="",
            carried_notes=carried_notes,
            tool_results=actions,
            notes=notes + persistent_notes,
            persistent_notes=persistent_notes,
            max_result_chars=4000,
            masker=UNMASKED,
            history=ConversationHistory(),
            max_history_bytes=0,
            max_writes_bytes=0,
        )
        prompt = compaction.shrink_prompt(prompt, size_limit)
        messages = prompt.build_messages()
        assert [type(message) for message in messages] == [ModelRequest, ModelResponse] * (len(messages) // 2) + [
            ModelRequest
        ]
        serialized = repr(messages)
        assert all(serialized.count(required_text) == 1 for required_text in ["Rules.", "The goal.", *steering])
        assert all(f"<result {action.key}>" in serialized for action in actions)
        for response, request in zip(messages[1::2], messages[2::2], strict=True):
            call_ids = [part.tool_call_id for part in response.parts if isinstance(part, ToolCallPart)]
            tool_returns = [part for part in request.parts[: len(call_ids)] if isinstance(part, ToolReturnPart)]
            assert [part.tool_call_id for part in tool_returns] == call_ids
            assert all(part.content.startswith(f"<result {part.tool_call_id}>") for part in tool_returns)
        assert serialized.count("<call ") == serialized.count("<result ")

        ids = [f"{step}.{index}" for index in range(len(sizes))]
        requested_calls = [RequestedCall(id=call_id, tool="f", arguments={"a": f"<call {call_id}>"}) for call_id in ids]
        turn = prompt.new_exchange.model_copy(update={"calls": requested_calls, "text": "Hm." if has_text else ""})
        transcript = prompt.transcript.with_exchange(turn, str(step))
        carried_notes = turn.carried_notes
        notes = [] if requested_calls else ["Go on."]
        actions = [
            Action(
                key=call_id, task="", root="", path="", kind="tool", name="f", output=f"<result {call_id}>" + "x" * size
            )
            for call_id, size in zip(ids, sizes, strict=True)
        ]


@pytest.mark.parametrize(
    ("text", "arguments"),
    {
        '\n{"name": "f", "arguments": {"a": 1}} {"name": "f", "arguments": {"a": 2}}': [1, 2],
        '{ "name": "f", "arguments": {"a": 1}}\n\nIt costs $1.50.': [1],
        'f {"a": 1} It costs $1.50.': [1],
        'g {"a": 1}': [],
        'You could call f {"a": 1}': [],
        '{"name": "f", "age": 3} is the record.': [],
        "f is a function {of a}": [],
    }.items(),
)
def test_a_reply_that_begins_with_untagged_calls_of_its_tools_is_not_taken_for_an_answer(text, arguments):
    reply = parse_reply("json", text, True, ["f"])
    assert [tool_call.arguments["a"] for tool_call in reply.calls] == arguments
    assert reply.text == ("" if arguments else text)


def test_an_untagged_call_after_prose_is_asked_for_again():
    reply = parse_reply("json", 'I will look. [{"name": "f", "arguments": {"a": 1}}]', True, ["f"])
    assert reply.fault == "format"
    assert reply.calls == []

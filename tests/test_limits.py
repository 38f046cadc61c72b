"""The boundaries in docs/reference/limits.md. Those of plans, teams and documents are tested with their features."""

import base64
import json
import uuid

import pytest
import temporalio.client

from perdure import Agent, PerdureError
from perdure.app.results import serialize_result
from perdure.core.payloads.contract import Response, TaskInput, parse_payload
from perdure.core.payloads.structured_outputs import SupervisorDecision
from perdure.evals.cases import Case
from perdure.memory.long_term.records import MemoryInput
from perdure.memory.long_term.tools import take_note
from perdure.model.protocols import parse_reply
from perdure.teams import send_message


@pytest.mark.parametrize(
    ("payload_type", "build_payload", "limit", "expected_message"),
    [
        (TaskInput, lambda size: {"goal": "é" * size}, 128_000, "goal is over 256,000 bytes"),
        (
            TaskInput,
            lambda size: {"goal": "Hi", "context": {"a": "x" * size}},
            255_991,
            "context is over 256,000 bytes",
        ),
        (TaskInput, lambda size: {"goal": "Hi", "user": "é" * size}, 255, "user must be 1 to 255"),
        (Response, lambda size: {"id": "a", "decision": "answer", "text": "x" * size}, 256_000, "text is over 256,000"),
    ],
)
def test_input_is_accepted_up_to_its_limit_and_rejected_beyond_it(payload_type, build_payload, limit, expected_message):
    parse_payload(payload_type, build_payload(limit), "input")
    with pytest.raises(PerdureError, match=expected_message):
        parse_payload(payload_type, build_payload(limit + 1), "input")


def build_assignments(count):
    return [{"id": str(size), "member": "a", "task": "Do it."} for size in range(count)]


@pytest.mark.parametrize(
    ("build_value", "limit", "expected_message"),
    [
        (lambda size: SupervisorDecision(assignments=build_assignments(size)), 50, "at most 50 items"),
        (
            lambda size: send_message.signature.validate_arguments({"to": "a", "text": "x" * size}),
            20_000,
            "at most 20000 characters",
        ),
        (lambda size: take_note.signature.validate_arguments({"text": "x" * size}), 500, "at most 500 characters"),
        (lambda size: MemoryInput(text="a", data={"a": "x" * size}), 7991, "longer than 8000 characters"),
        (lambda size: MemoryInput(text="a", tags=list(map(str, range(size)))), 50, "at most 50 items"),
    ],
)
def test_model_and_api_values_are_accepted_up_to_their_limit(build_value, limit, expected_message):
    build_value(limit)
    with pytest.raises(ValueError, match=expected_message):
        build_value(limit + 1)


def test_a_context_with_a_circular_reference_is_rejected():
    context = {}
    context["again"] = context
    with pytest.raises(PerdureError, match="Pass only what JSON can hold"):
        parse_payload(TaskInput, {"goal": "Hi", "context": context}, "input")


def test_a_result_is_truncated_at_its_limit_with_a_count_of_omitted_characters():
    limit = "x" * 16_000_000
    assert len(serialize_result(limit)) == len(limit)
    assert serialize_result(limit + "abc")[len(limit) - 1 :] == "x\n[The other 3 characters were not kept.]"


def test_a_call_beyond_the_nesting_limit_is_a_format_fault():
    def parse_nested_call(depth):
        arguments = {"a": json.loads("[" * (depth - 2) + "]" * (depth - 2))}
        return parse_reply("json", "<tool_call>" + json.dumps({"name": "f", "arguments": arguments}), True)

    assert parse_nested_call(100).calls[0].to_payload()
    assert parse_nested_call(101).fault == "format"
    assert "100 levels" in parse_nested_call(101).detail


def test_a_case_that_no_payload_would_hold_is_refused():
    with pytest.raises(ValueError, match="over 1,500,000 bytes; shorten its results"):
        Case(name="a", goal="Hi", results={"stock": "x" * 1_500_000})


def create_nested_context(depth):
    context = {}
    for _ in range(depth - 1):
        context = {"child": context}
    return context


async def test_the_client_refuses_a_deep_context_and_an_input_that_is_too_large_in_total(start_harness):
    harness = await start_harness(Agent("a"), "Done.")
    assert (await harness.run("Hi", context=create_nested_context(100))).answer == "Done."
    for depth in (101, 400, 5000):
        with pytest.raises(PerdureError, match="more than 100 levels"):
            await harness.start("Hi", context=create_nested_context(depth))
    inline_file = {"name": "zeros.bin", "data": base64.b64encode(bytes(2**20)).decode()}
    with pytest.raises(PerdureError, match="the limit is 2,000,000"):
        await harness.start("é" * 128_000, context={"text": "x" * 250_000}, files=[inline_file])


@pytest.mark.parametrize(
    ("id_length", "depth", "expected"), [(900, 1, "id must be 1 to 255"), (40, 400, "more than 100 levels")]
)
async def test_a_raw_start_beyond_a_limit_fails_and_names_the_limit(start_harness, id_length, depth, expected):
    harness = await start_harness(Agent("a"), "Done.")
    temporal = await temporalio.client.Client.connect(harness.client.temporal.service_client.config.target_host)
    task_input = {"goal": "Hi", "context": create_nested_context(depth)}
    task_id = uuid.uuid4().hex.ljust(id_length, "x")
    with pytest.raises(temporalio.client.WorkflowFailureError) as failure:
        await temporal.execute_workflow("AgentTask", task_input, id=task_id, task_queue=harness.client.task_queue)
    assert expected in failure.value.cause.message
    assert harness.model.requests == []

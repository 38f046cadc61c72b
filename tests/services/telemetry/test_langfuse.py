"""Compares the requests to a loopback receiver with Langfuse's documented API."""

import asyncio
import base64
from datetime import datetime

import pytest
import structlog.testing

from perdure import Agent, PerdureError
from perdure.core.payloads.steps import Step
from perdure.core.utils.text import compute_digest
from perdure.services.telemetry import destinations, exporters
from perdure.store.actions import NoteAction
from perdure.testing import ScriptedModel, call
from tests.support.collector import run_receiver, stop_harness
from tests.support.processes import wait_until
from tests.worker.telemetry.test_traces import get_price


@pytest.fixture
def langfuse(receiver, monkeypatch):
    variables = {"PUBLIC_KEY": "pk-lf-1", "SECRET_KEY": "sk-lf-2", "BASE_URL": f"{receiver.url}/"}
    for name, value in variables.items():
        monkeypatch.setenv(f"LANGFUSE_{name}", value)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    return receiver


async def test_generations_sessions_users_and_scores_are_exported_with_only_environment_variables(
    start_harness, langfuse, monkeypatch
):
    monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "staging")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-collector-key=private")
    langfuse.response_statuses = [503]
    with ScriptedModel(call("get_price", item="pot"), "It is 40.") as model:
        harness = await start_harness(Agent("a", "Be brief.", tools=[get_price]), model=model.model(price=(2, 10)))
        result = await harness.run("How much?", user="u17", conversation="spring")
    row, _ = await harness.actions(result, "model")
    for name, value in [("accuracy", 0.75), ("success", True), ("tone", "warm"), ("accuracy", 0.75)]:
        await record_grade(harness.plugin.runtime, row.task, name, value, comment="Ok")
    await stop_harness(harness)

    assert {path for path, _ in langfuse.requests} == {"/api/public/otel/v1/traces", "/api/public/ingestion"}
    expected_authorization = "Basic " + base64.b64encode(b"pk-lf-1:sk-lf-2").decode()
    assert {(headers["Authorization"], headers["x-collector-key"]) for _, headers in langfuse.requests} == {
        (expected_authorization, None)
    }
    assert dict(langfuse.requests)["/api/public/otel/v1/traces"]["x-langfuse-ingestion-version"] == "4"
    assert len(langfuse.format_tree()) == 6
    assert {span.name: span.attributes.get("langfuse.observation.type") for span in langfuse.spans} == {
        "invoke_workflow a": "chain",
        "invoke_agent a": "agent",
        "chat scripted": "generation",
        "execute_tool get_price": "tool",
        "SELECT prices": None,
    }
    common_attributes = (
        "user.id",
        "session.id",
        "langfuse.environment",
        "langfuse.trace.name",
        "langfuse.trace.metadata.task_id",
    )
    assert {tuple(span[name] for name in common_attributes) for span in langfuse.spans} == {
        ("u17", "spring", "staging", "a", result.task_id)
    }
    [root] = langfuse.find_spans("invoke_workflow a")
    chat, _ = langfuse.find_spans("chat scripted")
    assert root["langfuse.observation.input"] == "How much?"
    assert root["langfuse.observation.output"] == "It is 40."
    assert [message["role"] for message in chat.parse_json("langfuse.observation.input")] == ["system", "user"]
    assert chat["langfuse.observation.model.name"] == "scripted"
    assert chat.parse_json("langfuse.observation.usage_details") == {
        "input": row.input_tokens,
        "output": row.output_tokens,
    }
    cost = (row.input_tokens * 2 + row.output_tokens * 10) / 1e6
    assert chat.parse_json("langfuse.observation.cost_details") == {"total": pytest.approx(cost)}
    assert (
        chat.start_time
        < datetime.fromisoformat(chat["langfuse.observation.completion_start_time"]).timestamp()
        < chat.end_time
    )
    assert [(score["name"], score["value"], score["dataType"]) for score in langfuse.scores] == [
        ("accuracy", 0.75, "NUMERIC"),
        ("success", 1, "BOOLEAN"),
        ("tone", "warm", "CATEGORICAL"),
    ]
    assert {(score["traceId"], score["comment"]) for score in langfuse.scores} == {(root.trace_id, "Ok")}
    assert len({score["id"] for score in langfuse.scores}) == 3


async def record_grade(runtime, task_key, name, value, **fields):
    task = await runtime.get_task(task_key)
    step = Step(task=task_key, key=compute_digest(name), path=name)
    grade = {"name": name, "value": value, **fields}
    await runtime.ledger.record_action(task.create_action(NoteAction, step, name="grade", output=grade))


async def run_graded_task(start_harness, grade_count):
    """Run one task, record `grade_count` grades for it, and return the harness."""
    harness = await start_harness(Agent("a"), "Hello.")
    [model_call] = await harness.actions(await harness.run("Hi."), "model")
    for index in range(grade_count):
        await record_grade(harness.plugin.runtime, model_call.task, str(index), 0.5)
    return harness


async def test_a_hundred_scores_all_arrive_within_a_limit_of_thirty_requests(start_harness, langfuse):
    langfuse.is_rate_limited = lambda path: len(langfuse.requests) > 30
    await stop_harness(await run_graded_task(start_harness, 100))
    assert len(langfuse.scores) == 100
    assert len(langfuse.spans) == 3


async def test_traces_do_not_wait_for_scores_and_shutdown_waits_for_a_rate_limit(start_harness, langfuse, monkeypatch):
    monkeypatch.setattr(exporters, "FLUSH_TIMEOUT_SECONDS", 0.9)  # less than the receiver's Retry-After
    langfuse.is_rate_limited = lambda path: "otel" not in path
    shutdown = asyncio.create_task(stop_harness(await run_graded_task(start_harness, 3)))
    await wait_until(lambda: len(langfuse.spans) == 3 and len(langfuse.requests) > 1)
    assert langfuse.scores == []
    langfuse.is_rate_limited = lambda path: False
    await shutdown
    assert len(langfuse.scores) == 3


@pytest.mark.parametrize(("status", "expected_score_count", "expected_warning_count"), [(500, 3, 0), (400, 2, 1)])
async def test_a_rejected_score_is_retried_or_logged(
    start_harness, langfuse, status, expected_score_count, expected_warning_count
):
    langfuse.score_statuses = [status]
    with structlog.testing.capture_logs() as logs:
        await stop_harness(await run_graded_task(start_harness, 3))
    assert len(langfuse.scores) == expected_score_count
    assert [line["event"] for line in logs].count("could not send to Langfuse") == expected_warning_count


async def test_by_default_langfuse_receives_content_and_a_collector_does_not(start_harness, langfuse, monkeypatch):
    with run_receiver() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        harness = await start_harness(Agent("a"), "Teapot")
        await harness.run("Kettle")
        await stop_harness(harness)
    assert {span.id for span in collector.spans} == {span.id for span in langfuse.spans} != set()
    assert b"Teapot" in langfuse.received_bytes
    assert b"Teapot" not in collector.received_bytes
    assert b"Kettle" not in collector.received_bytes


async def test_langfuse_receives_no_content_if_it_is_disabled(start_harness, langfuse):
    harness = await start_harness(Agent("a"), "Teapot", trace_content=False)
    await harness.run("Kettle")
    await stop_harness(harness)
    assert len(langfuse.spans) == 3
    assert b"Teapot" not in langfuse.received_bytes
    assert b"Kettle" not in langfuse.received_bytes


async def test_a_rejected_key_is_logged_with_its_remedy_and_not_retried(start_harness, langfuse):
    langfuse.response_statuses = [401]
    with structlog.testing.capture_logs() as logs:
        harness = await start_harness(Agent("a"), "Hello.")
        await harness.run("Hi.")
        await stop_harness(harness)
    [error] = [line["error"] for line in logs if line["event"] == "could not send to Langfuse"]
    assert "HTTP 401" in error
    assert "LANGFUSE_SECRET_KEY" in error
    assert len(langfuse.requests) == 1


def test_the_url_falls_back_to_langfuse_host_and_then_to_the_cloud(langfuse, monkeypatch):
    """This test only reads the configuration, and sends no request."""
    monkeypatch.setenv("LANGFUSE_HOST", f"{langfuse.url}/older")
    assert destinations.read_langfuse_config().url == langfuse.url
    monkeypatch.delenv("LANGFUSE_BASE_URL")
    assert destinations.read_langfuse_config().url == f"{langfuse.url}/older"
    monkeypatch.delenv("LANGFUSE_HOST")
    assert destinations.read_langfuse_config().url == "https://cloud.langfuse.com"


def test_an_invalid_sample_rate_is_rejected(langfuse, monkeypatch):
    monkeypatch.setenv("LANGFUSE_SAMPLE_RATE", "half")
    with pytest.raises(PerdureError, match="LANGFUSE_SAMPLE_RATE='half'"):
        destinations.read_langfuse_config()


def test_disabling_langfuse_skips_the_validation_of_its_variables(langfuse, monkeypatch):
    monkeypatch.setenv("LANGFUSE_SAMPLE_RATE", "half")
    monkeypatch.setenv("LANGFUSE_TRACING_ENABLED", "False")
    assert destinations.read_langfuse_config() is None

from datetime import timedelta

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure import Agent, Breaker, tool
from perdure.core.utils.clock import get_utc_now
from perdure.services.local_servers.processes import find_free_ports
from perdure.store.actions import Action
from perdure.testing import Raw, ScriptedModel, call
from perdure.worker.health import serve_health
from perdure.worker.telemetry.metrics import MAX_SERIES
from tests.support.histories import reset_workflow_to_start
from tests.worker.telemetry.test_traces import issue_refund


class MetricSamples:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def find_samples(self, metric, **labels):
        name = f"perdure_{metric}"
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def sum_values(self, metric, **labels):
        return sum(sample.value for sample in self.find_samples(metric, **labels))


async def scrape_metrics(harness):
    async with serve_health(harness.settings) as health, aiohttp.ClientSession() as session:
        health.render_metrics = harness.plugin.telemetry.metrics.render_exposition
        response = await session.get(f"http://127.0.0.1:{harness.settings.health_port}/metrics")
        assert response.content_type == "text/plain"
        return MetricSamples(await response.text())


async def test_metrics_agree_with_the_ledger_and_a_reset_counts_nothing_twice(start_harness, database_url):
    @tool(effect="read", retries=1, backoff=0.001, breaker=Breaker(calls=1))
    async def count_stock() -> str:
        """Count the stock."""
        raise ConnectionError

    overload_response = Raw({"error": {"message": "Busy"}}, 503, {"retry-after": "0.01"})
    calls = [call("count_stock"), call("count_stock"), call("undeclared_tool"), call("issue_refund", amount=40)]
    with ScriptedModel(calls[0], overload_response, *calls[1:], "Refunded.") as model:
        options = {
            "database_url": database_url,
            "health_port": find_free_ports(1)[0],
            "model": model.model(price=(2, 10)),
        }
        harness = await start_harness(Agent("a", tools=[count_stock, issue_refund]), **options)
        task = await harness.start("Refund it.", user="u17")
        [pending] = await harness.pending(task)
        samples = await scrape_metrics(harness)
        assert samples.sum_values("waiting", agent="a", kind="approval") == 1
        assert samples.sum_values("waiting_oldest_seconds") > 0
        await task.respond(pending.id, "approve")
        usage = (await task.result()).usage
        await reset_workflow_to_start(harness.client.temporal, task.id)
        await harness.client.task(task.id).result()

    samples = await scrape_metrics(harness)
    rows = await harness.actions(task, "model")
    assert [samples.sum_values("stage_seconds_count", stage=stage) for stage in ("task", "model", "tool")] == [1, 5, 4]
    total_seconds = sum((row.ended_at - row.started_at).total_seconds() for row in rows)
    assert samples.sum_values("stage_seconds_sum", stage="model") == pytest.approx(total_seconds)
    assert samples.sum_values("first_token_seconds_count") == 1
    assert samples.sum_values("first_token_seconds_sum") == rows[0].first_token
    assert [samples.sum_values("tokens_total", type=token_type) for token_type in ("input", "output")] == [
        usage.input_tokens,
        usage.output_tokens,
    ]
    assert samples.sum_values("cost_usd_total") == pytest.approx(
        (usage.input_tokens * 2 + usage.output_tokens * 10) / 1e6
    )
    assert {
        (sample.labels["name"], sample.labels["kind"]): sample.value for sample in samples.find_samples("errors_total")
    } == {
        ("openai-chat:scripted", "UnavailableError"): 1,
        ("count_stock", "failed"): 1,
        ("count_stock", "circuit_open"): 1,
        ("unknown", "unknown_tool"): 1,
    }
    assert samples.sum_values("breaker_open", tool="count_stock") == 1
    assert samples.sum_values("tool_retries_total", tool="count_stock") == 1
    assert samples.sum_values("waiting") == 0
    assert samples.sum_values("wait_seconds_count", kind="approval", decision="approve") == 1
    assert samples.sum_values("tasks_total") == samples.sum_values("tasks_total", agent="a", status="completed") == 1
    assert [sample.value for sample in samples.find_samples("tasks_total", status="failed")] == [0]
    assert {"u17", task.id, "undeclared_tool"}.isdisjoint(
        label for sample in samples.samples for label in sample.labels.values()
    )


async def test_buckets_match_a_worked_example_and_series_are_bounded(start_harness):
    harness = await start_harness(Agent("a"), "Hello.", health_port=find_free_ports(1)[0])
    runtime = harness.plugin.runtime
    [row] = await harness.actions(await harness.run("Hi."))
    task = await runtime.get_task(row.task)
    metrics = runtime.telemetry.metrics
    started_at = get_utc_now()

    def record_model_call(model, seconds):
        location = {"key": "", "task": row.task, "root": row.root, "path": ""}
        metrics.record_action(
            task,
            Action(**location, kind="model", name=model, ended_at=started_at + timedelta(seconds=seconds)),
            started_at,
        )

    for seconds in [0.4] * 50 + [2.5] * 45 + [9] * 4 + [40]:
        record_model_call("worked", seconds)
    for number in range(MAX_SERIES + 50):
        record_model_call(f"model {number}", 1)
    samples = await scrape_metrics(harness)
    expected_counts = {"0.25": 0, "0.5": 50, "2.0": 50, "3.0": 95, "7.5": 95, "10.0": 99, "60.0": 100}
    assert {
        upper_bound: samples.sum_values("stage_seconds_bucket", name="worked", le=upper_bound)
        for upper_bound in expected_counts
    } == expected_counts
    assert len(samples.find_samples("stage_seconds_count")) == MAX_SERIES + 1
    assert samples.sum_values("stage_seconds_count", stage="model") == 1 + 100 + MAX_SERIES + 50

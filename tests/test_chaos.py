"""A short run of the chaos benchmark, and its oracles on corrupted copies of that run's evidence."""

import copy

import pytest
import pytest_asyncio

from benchmarks.chaos.oracles import Usage, find_violations
from benchmarks.chaos.run import FAULT_NAMES, run_benchmark
from benchmarks.chaos.workload import Batch

TASK_COUNT = 24


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def chaos_run():
    return await run_benchmark(TASK_COUNT, len(FAULT_NAMES), seed=1, worker_count=2, max_fault_seconds=10)


def test_no_oracle_finds_a_violation(chaos_run):
    report, _ = chaos_run
    assert {name: items for name, items in report["violations"].items() if items} == {}


def test_the_run_exercises_every_fault_and_webhook_order(chaos_run):
    report, _ = chaos_run
    assert report["tasks"].total() == TASK_COUNT
    assert set(report["faults"]) == set(FAULT_NAMES)
    assert report["effects"] > TASK_COUNT
    assert (+report["events"]).keys() >= {
        "edit",
        "burst webhook recorded",
        "burst webhook duplicate",
        "stale webhook kept",
        "early webhook kept",
        "webhook with no worker",
    }


def find_batch(evidence):
    return next(job for job in evidence.jobs if isinstance(job, Batch))


def get_first_payment(evidence):
    return find_batch(evidence).payments[0]


def redirect_transfer(evidence):
    item, amount, _ = evidence.transfers[0]
    evidence.transfers[0] = (item, amount, "stranger")


def exceed_usage(evidence, is_selected):
    job = next(filter(is_selected, evidence.jobs))
    evidence.delivered_usage[job.id] = Usage(input_tokens=10**9)


CORRUPTIONS = {
    "unfinished": lambda evidence: setattr(evidence.jobs[0], "result", None),
    "failed": lambda evidence: setattr(evidence.jobs[0], "failure", "crashed"),
    "incomplete": lambda evidence: find_batch(evidence).result.update(status="exhausted"),
    "wrong_fact_count": lambda evidence: evidence.fact_counts.update({evidence.jobs[0].id: 2}),
    "repeated": lambda evidence: evidence.effect_counts.update([get_first_payment(evidence)]),
    "lost": lambda evidence: evidence.effect_counts.pop(get_first_payment(evidence)),
    "unrecorded": lambda evidence: evidence.recorded_items.remove(get_first_payment(evidence)),
    "arguments_not_approved": lambda evidence: evidence.voters_by_transfer[evidence.transfers[0]].pop(),
    "edit_lost": redirect_transfer,
    "wrong_outcome": lambda evidence: evidence.recorded_payments.update(
        {get_first_payment(evidence): ("succeeded", "Another customer has paid.")}
    ),
    "misreported": lambda evidence: find_batch(evidence).result.update(answer="Another customer has paid."),
    "miscounted": lambda evidence: find_batch(evidence).result["usage"].update(steps=0),
    "overspent": lambda evidence: exceed_usage(evidence, lambda job: job.token_budget),
    "over_quota": lambda evidence: exceed_usage(evidence, lambda job: job.tenant),
}


@pytest.mark.parametrize("oracle_name", CORRUPTIONS)
def test_an_oracle_detects_corrupted_evidence(chaos_run, oracle_name):
    evidence = copy.deepcopy(chaos_run[1])
    CORRUPTIONS[oracle_name](evidence)
    assert find_violations(evidence)[oracle_name]

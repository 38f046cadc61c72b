"""The evidence that a run leaves behind, and the oracles that find violations in it."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from benchmarks.chaos.workload import Batch, Job, get_bank_outcome, get_expected_transfer


class Usage(NamedTuple):
    """What a task spent up to its answer."""

    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self):
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens


@dataclass
class Evidence:
    """The jobs' results, the app's own record of its effects, and the ledger's rows."""

    jobs: list[Job]
    token_quota: int
    effect_counts: Counter  # by item, as the app's tools wrote them
    misread_items: list[str]
    unapproved_items: list[str]
    transfers: list[tuple[str, str, str]]  # the item, amount and account that each ran with
    voters_by_transfer: dict
    recorded_items: set[str]  # the writes that succeeded according to the ledger
    recorded_payments: dict  # the ledger's status and output, by item
    # A worker that wakes from a freeze records the model call that it lost as failed. The workflow never gets that one.
    delivered_usage: dict[str, Usage]
    billed_usage: dict[str, Usage]
    fact_counts: dict[str, int]
    overlapping_turns: list[str]
    worker_crashes: list[str]


def collect_evidence(cluster, jobs, token_quota, voters_by_transfer):
    """Read the evidence from the files and the database of `cluster`."""
    read_lines = cluster.project.read_lines
    execute_sql = cluster.execute_sql
    effect_lines = read_lines("effects")
    # A line with a space has an idempotency key, and the simulated service treats equal ones as one effect.
    keyed_lines = {line for line in effect_lines if " " in line}
    effect_counts = Counter(line.split()[0] for line in keyed_lines)
    effect_counts.update(line for line in effect_lines if line not in keyed_lines)
    effect_counts.update(item for (item,) in execute_sql("SELECT item FROM booked"))
    write_rows = execute_sql(
        "SELECT input FROM perdure_actions WHERE kind = 'tool' AND effect <> 'read' AND status = 'succeeded'"
    )
    payment_rows = execute_sql(
        "SELECT input, status, output FROM perdure_actions WHERE kind = 'tool' AND name = 'remit'"
    )
    overlap_rows = execute_sql(
        "SELECT DISTINCT t.id FROM perdure_actions a JOIN perdure_tasks t ON t.key = a.root "
        "JOIN perdure_actions b ON b.user_id = a.user_id AND b.root <> a.root AND b.kind = 'model' "
        "WHERE a.kind = 'model' AND b.started_at < a.started_at AND a.started_at < b.ended_at"
    )
    fact_rows = execute_sql("SELECT user_id, count(*) FROM perdure_memories WHERE layer = 'semantic' GROUP BY 1")
    return Evidence(
        jobs=jobs,
        token_quota=token_quota,
        effect_counts=effect_counts,
        misread_items=read_lines("misread"),
        unapproved_items=read_lines("unapproved"),
        transfers=[tuple(line.split()) for line in read_lines("transferred")],
        voters_by_transfer=voters_by_transfer,
        recorded_items={json.loads(row.input)["item"] for row in write_rows},
        recorded_payments={
            json.loads(row.input)["item"]: (row.status, json.loads(row.output or "null")) for row in payment_rows
        },
        delivered_usage=_sum_usage(execute_sql, "(kind = 'tool' OR a.status <> 'failed')"),
        billed_usage=_sum_usage(execute_sql, "true"),
        fact_counts=dict(fact_rows),
        overlapping_turns=[row.id for row in overlap_rows],
        worker_crashes=[worker.stderr.read_text()[-500:] for worker in cluster.workers if worker.poll() is not None],
    )


def _sum_usage(execute_sql, condition):
    rows = execute_sql(
        "SELECT t.id, count(*) FILTER (WHERE kind = 'model' AND a.status <> 'failed'), "
        "count(*) FILTER (WHERE kind = 'tool'), sum(input_tokens), sum(output_tokens) "
        "FROM perdure_actions a JOIN perdure_tasks t ON t.key = a.root "
        f"WHERE path NOT LIKE 'remember.%' AND {condition} GROUP BY 1"
    )
    return defaultdict(Usage, {task_id: Usage(*totals) for task_id, *totals in rows})


def find_violations(evidence):
    """Return the tasks or calls that each oracle objects to, by the oracle's name."""
    return {
        **_check_tasks(evidence),
        **_check_effects(evidence),
        **_check_approvals(evidence),
        **_check_payments(evidence),
        **_check_usage(evidence),
    }


def _check_tasks(evidence):
    ended_jobs = [job for job in evidence.jobs if job.result]
    return {
        "unfinished": [job.id for job in evidence.jobs if not (job.result or job.failure)],
        "failed": [f"{job.id}: {job.failure}" for job in evidence.jobs if job.failure],
        "incomplete": [
            f"{job.id}: {job.result['reason']}"
            for job in ended_jobs
            if not job.token_budget and (job.result["status"] != "completed" or job.result["reason"])
        ],
        "overlapping_turns": evidence.overlapping_turns,
        "wrong_fact_count": [
            job.id for job in ended_jobs if evidence.fact_counts.get(job.id, 0) != (job.agent == "keeper")
        ],
        "worker_crashed": evidence.worker_crashes,
    }


def _check_effects(evidence):
    expected_items = {
        item for job in evidence.jobs if job.result and not job.token_budget for item in job.expected_effects
    }
    return {
        "repeated": [item for item, count in evidence.effect_counts.items() if count > 1],
        "lost": sorted((expected_items | evidence.recorded_items) - evidence.effect_counts.keys()),
        "unrecorded": sorted(evidence.effect_counts.keys() - evidence.recorded_items),
        "misread": evidence.misread_items,
    }


def _check_approvals(evidence):
    return {
        "unapproved": evidence.unapproved_items,
        "arguments_not_approved": [
            " ".join(transfer) for transfer in evidence.transfers if len(evidence.voters_by_transfer[transfer]) < 2
        ],
        "edit_lost": [
            item
            for item, amount, account in evidence.transfers
            if {"amount": int(amount), "account": account} != get_expected_transfer(item)
        ],
    }


def _check_payments(evidence):
    """Find the payments whose ledger row, or whose result as the model saw it, is not the bank's outcome."""
    wrong_outcomes = []
    misreported_payments = []
    for batch in (job for job in evidence.jobs if isinstance(job, Batch) and job.result):
        reported_results = batch.result["answer"].splitlines()[: batch.size]
        for payment, reported_result in zip_longest(batch.payments, reported_results):
            status, output = _get_expected_call(payment)
            if evidence.recorded_payments.get(payment) != (status, output):
                wrong_outcomes.append(payment)
            if reported_result != (output if status == "succeeded" else json.dumps(output)):
                misreported_payments.append(payment)
    return {"wrong_outcome": wrong_outcomes, "misreported": misreported_payments}


def _get_expected_call(payment):
    outcome = get_bank_outcome(payment)
    if "error" in outcome:
        return "failed", {"error": "tool_error", "message": outcome["error"]}
    return "succeeded", outcome["result"]


def _check_usage(evidence):
    overspent_ids = []
    miscounted_ids = []
    for job in (job for job in evidence.jobs if job.result):
        reported_usage = Usage(*(job.result["usage"][name] for name in Usage._fields))
        delivered_usage = evidence.delivered_usage[job.id]
        if job.token_budget and max(reported_usage.tokens, delivered_usage.tokens) > job.token_budget:
            overspent_ids.append(job.id)
        bounds = zip(delivered_usage, reported_usage, evidence.billed_usage[job.id], strict=True)
        if not all(minimum <= value <= maximum for minimum, value, maximum in bounds):
            miscounted_ids.append(job.id)
    tenant_tokens = sum(evidence.delivered_usage[job.id].tokens for job in evidence.jobs if job.tenant)
    return {
        "overspent": overspent_ids,
        "miscounted": miscounted_ids,
        "over_quota": [tenant_tokens] if tenant_tokens > evidence.token_quota else [],
    }

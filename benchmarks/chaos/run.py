"""One run of the benchmark: starts the jobs, injects the faults on schedule, and applies the oracles."""

import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa
from temporalio.client import WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import TemporalError, WorkflowAlreadyStartedError

from benchmarks.chaos import workload
from benchmarks.chaos.approvers import Approvers
from benchmarks.chaos.bank import Bank
from benchmarks.chaos.cluster import MODEL_TIMEOUT_SECONDS, Cluster
from benchmarks.chaos.diagnostics import print_diagnostics
from benchmarks.chaos.oracles import collect_evidence, find_violations
from benchmarks.servers import start_servers
from tests.support.processes import wait_until

FAULT_NAMES = [
    *("kill", "freeze", "postgres", "temporal", "errors", "stall", "rollout", "rollback", "disk", "failover"),
    "fleet outage",
]
MAX_CONCURRENT_TASKS = 40
TASK_TIMEOUT_SECONDS = 600
QUOTA_TOKENS_PER_TASK = 3000  # too few for all the tenant's tasks to complete


class ScheduledFault(NamedTuple):
    """A fault to inject once `started_count` tasks have started."""

    started_count: int
    name: str
    worker_index: int
    seconds: float


class Driver:
    """Runs jobs and injects faults in one cluster."""

    def __init__(self, cluster, client):
        self.event_counts = Counter()
        self.approvers = Approvers(cluster, self.event_counts)
        self.outage_batches = []
        self._cluster = cluster
        self._temporal = cluster.project.temporal
        self._bank = Bank(cluster.project, client, self.event_counts)
        self._started_count = 0

    async def run_workload(self, jobs, faults):
        """Run `jobs` while injecting `faults`, and wait until no workflow is running."""
        semaphore = asyncio.Semaphore(min(MAX_CONCURRENT_TASKS, len(jobs) // 4 + 1))
        batch_size = workload.LARGE_BATCH_SIZE if len(jobs) >= 4 * MAX_CONCURRENT_TASKS else workload.BATCH_SIZE
        simulators = asyncio.gather(
            self.approvers.poll_requests(), self._bank.confirm_wires(), self._bank.confirm_batches()
        )
        await asyncio.gather(
            *(self._inject_fault(fault, batch_size) for fault in faults),
            *(self._run_job(job, semaphore) for job in jobs),
        )
        with suppress(TimeoutError):
            await wait_until(self._is_idle)
        simulators.cancel()
        with suppress(asyncio.CancelledError):
            await simulators

    async def _run_job(self, job, semaphore):
        async with semaphore:
            self._started_count += 1
            if isinstance(job, workload.Batch):
                await self._bank.register_batch(job)
            with suppress(TimeoutError):
                async with asyncio.timeout(TASK_TIMEOUT_SECONDS):
                    await self._execute_workflow(job)

    async def _execute_workflow(self, job):
        """Start `job` through Temporal's own client, and retry while the server is unavailable."""
        while not (job.result or job.failure):
            try:
                with suppress(WorkflowAlreadyStartedError):
                    await self._temporal.start_workflow(
                        "AgentTask",
                        job.task_input,
                        id=job.id,
                        task_queue=self._cluster.project.task_queue,
                        id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    )
                job.result = await self._temporal.get_workflow_handle(job.id).result()
            except WorkflowFailureError as error:
                job.failure = str(error.cause)
            except TemporalError:
                await asyncio.sleep(1)

    async def _inject_fault(self, fault, batch_size):
        await wait_until(lambda: self._started_count >= fault.started_count, None)
        print(f"after {self._started_count} tasks: {fault.name}", file=sys.stderr, flush=True)
        if fault.name == "fleet outage":
            await self._confirm_batch_during_outage(batch_size)
        else:
            await self._cluster.inject_fault(fault.name, fault.worker_index, fault.seconds)

    async def _confirm_batch_during_outage(self, batch_size):
        """Start a batch, kill every worker once its calls wait, and have the bank confirm them before any is back."""
        batch = workload.create_batch(f"held{len(self.outage_batches)}", size=batch_size, is_held=True)
        self.outage_batches.append(batch)
        batch_task = asyncio.create_task(self._run_job(batch, asyncio.Semaphore()))
        late_payments = {payment for payment in batch.payments if not payment.endswith("early")}
        count_sql = (
            "SELECT count(*) FROM perdure_actions WHERE name = 'deferred' AND status = 'pending' "
            f"AND user_id = '{batch.id}'"
        )

        async def are_all_waiting():
            with suppress(sa.exc.OperationalError):
                [(waiting_count,)] = await asyncio.to_thread(self._cluster.execute_sql, count_sql)
                return batch_task.done() or waiting_count >= len(late_payments)

        await wait_until(are_all_waiting, None)
        async with self._cluster.kill_all_workers():
            batch.is_held = False
            await wait_until(lambda: batch_task.done() or late_payments <= self._bank.acknowledged_payments, None)
            self.event_counts["webhook with no worker"] += len(late_payments & self._bank.acknowledged_payments)
        await batch_task

    async def _is_idle(self):
        await asyncio.sleep(0.5)
        return (await self._temporal.count_workflows("ExecutionStatus = 'Running'")).count == 0


def schedule_faults(fault_count, task_count, worker_count, max_seconds, rng):
    """Draw `fault_count` faults from `rng`, starting with one of each kind, and spread them over the tasks."""
    extra_names = rng.choices([*FAULT_NAMES, "kill", "kill", "freeze"], k=max(0, fault_count - len(FAULT_NAMES)))
    names = [*FAULT_NAMES, *extra_names][:fault_count]
    rng.shuffle(names)
    first_count = task_count // 4 + 2 if task_count < 4 * MAX_CONCURRENT_TASKS else MAX_CONCURRENT_TASKS + 1
    return [
        ScheduledFault(
            started_count=first_count + (task_count - first_count) * index // fault_count,
            name=name,
            worker_index=rng.randrange(worker_count),
            seconds=rng.uniform(max_seconds / 10, max_seconds),
        )
        for index, name in enumerate(names)
    ]


async def run_benchmark(task_count, fault_count, seed, worker_count=3, max_fault_seconds=20):
    """Run the benchmark, and return its report and the evidence that the report is based on."""
    rng = random.Random(seed)
    jobs = workload.generate_jobs(task_count, rng)
    faults = schedule_faults(fault_count, task_count, worker_count, max_fault_seconds, rng)
    token_quota = QUOTA_TOKENS_PER_TASK * sum(bool(job.tenant) for job in jobs)
    async with (
        start_servers(forks=True, model_timeout_seconds=MODEL_TIMEOUT_SECONDS) as project,
        project.client as client,
    ):
        cluster = Cluster(project, worker_count)
        (project.directory / "effects").touch()
        (project.directory / "acknowledged").touch()
        cluster.execute_sql("CREATE TABLE booked (item text)")
        await cluster.start_workers()
        # The first simulation locks the tables, so it must not happen while a frozen worker holds one.
        with project.postgres.simulate_full_disk(project.postgres.url):
            pass
        await client.set_quota(workload.QUOTA_TENANT, tokens=token_quota)
        driver = Driver(cluster, client)
        start_time = time.monotonic()
        await driver.run_workload(jobs, faults)
        all_jobs = [*jobs, *driver.outage_batches]
        evidence = collect_evidence(cluster, all_jobs, token_quota, driver.approvers.voters_by_transfer)
        violations = find_violations(evidence)
        await print_diagnostics(cluster, jobs, violations)
    report = {
        "tasks": Counter(job.result["status"] for job in jobs if job.result),
        "stopped_by_quota": sum("quota" in (job.result["reason"] or "") for job in jobs if job.result),
        "faults": Counter(fault.name for fault in faults),
        "effects": evidence.effect_counts.total(),
        "events": driver.event_counts,
        "seconds": round(time.monotonic() - start_time),
        "violations": violations,
    }
    return report, evidence

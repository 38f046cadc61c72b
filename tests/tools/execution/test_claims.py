"""When an attempt counts as ended, and so when a call can run again."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest

from perdure import Agent, tool
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.store.process_evidence import LockState, ProcessLock
from perdure.testing import call
from perdure.tools.execution import reconciliation
from tests.support.processes import wait_until
from tests.tools.support import echo_last_message


async def test_a_request_that_the_service_finishes_after_the_clients_timeout_is_not_repeated(start_harness):
    attempts = []
    lookups = []

    def find_charge():
        """The service finishes during the second lookup, too late for that one to see it."""
        lookups.append(1)
        return "Charged." if len(lookups) > 2 else None

    @tool(reconcile=find_charge)
    async def charge_card():
        attempts.append(1)
        raise TimeoutError("The client gave up.")

    harness = await start_harness(Agent("a", tools=[charge_card]), call("charge_card"), echo_last_message)
    assert (await harness.run("Charge.")).answer == "Charged."
    assert len(attempts) == 1


@pytest.mark.parametrize(("timeout", "settle_seconds"), [(1.5, 0.1), (0.5, 1.5)])
async def test_none_from_reconcile_is_accepted_only_after_the_longer_of_timeout_and_settle_seconds(
    start_harness, timeout, settle_seconds
):
    attempt_times = []
    lookup_times = []

    @tool(reconcile=lambda: lookup_times.append(time.monotonic()), timeout=timeout)
    async def charge_card():
        attempt_times.append(time.monotonic())
        if len(attempt_times) == 1:
            raise ConnectionError
        return "Charged."

    harness = await start_harness(
        Agent("a", tools=[charge_card]), call("charge_card"), echo_last_message, settle_seconds=settle_seconds
    )
    assert (await harness.run("Charge.")).answer == "Charged."
    assert lookup_times[-1] - attempt_times[0] >= 1.49


class SlowService:
    """Its first call blocks a thread until `release` is set, and then ends as `first_outcome` says."""

    def __init__(self, first_outcome):
        self.first_outcome = first_outcome
        self.release = threading.Event()
        self.attempt_count = 0
        self.effect_count = 0

    def send_payment(self):
        self.attempt_count += 1
        outcome = self.first_outcome if self.attempt_count == 1 else "returns"
        if self.attempt_count == 1:
            self.release.wait()
        if outcome != "fails before its effect":
            self.effect_count += 1
        if outcome != "returns":
            raise ConnectionError
        return "Paid."

    def find_payment(self):
        return "Paid." if self.effect_count else None


@pytest.mark.parametrize(
    ("first_outcome", "has_reconcile", "attempt_count"),
    [("returns", False, 1), ("fails before its effect", False, 2), ("fails after its effect", True, 1)],
)
async def test_a_retry_waits_for_the_attempt_that_is_still_running(
    start_harness, monkeypatch, first_outcome, has_reconcile, attempt_count
):
    monkeypatch.setattr(reconciliation, "_OVERDUE_MARGIN", timedelta(seconds=-3))  # The attempt is overdue at once.
    service = SlowService(first_outcome)
    payment_tool = tool(service.send_payment, timeout=0.1, reconcile=service.find_payment if has_reconcile else None)
    harness = await start_harness(Agent("a", tools=[payment_tool]), call("send_payment"), echo_last_message)
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    liveness_checks = []
    lease = harness.plugin.runtime.lease
    has_live_lease = lease.has_live_lease
    monkeypatch.setattr(lease, "has_live_lease", lambda owner: liveness_checks.append(1) or has_live_lease(owner))

    await task.respond(pending.id, "retry", by="kim")
    await wait_until(lambda: len(liveness_checks) > 3 or service.attempt_count > 1)
    attempts_before_release = service.attempt_count
    service.release.set()

    assert attempts_before_release == 1
    assert "is still running" in pending.text
    assert (await task.result()).answer == "Paid."
    assert (service.attempt_count, service.effect_count) == (attempt_count, 1)


async def test_the_request_about_an_attempt_that_has_ended_does_not_report_it_as_running(start_harness):
    @tool
    async def send_payment():
        raise ConnectionError

    harness = await start_harness(Agent("a", tools=[send_payment]), call("send_payment"))
    [pending] = await harness.pending(await harness.start("Pay."))
    assert "running" not in pending.text


async def test_a_frozen_worker_on_this_host_keeps_its_lock(database_url, monkeypatch):
    async with Database.open(Settings(database_url=database_url)) as database:
        frozen_lease = Lease(database, 3, 0)
        other_lease = Lease(database, 3, 0)
        liveness_checks = []

        async def report_expired_lease(owner):
            liveness_checks.append(owner)
            return False

        async def acquire_lock():
            async with other_lease.hold_lock("account"):
                pass

        monkeypatch.setattr(other_lease, "has_live_lease", report_expired_lease)
        async with other_lease.keep_renewed(), frozen_lease.keep_renewed():
            async with frozen_lease.hold_lock("account"):
                acquisition = asyncio.create_task(acquire_lock())
                await wait_until(lambda: len(liveness_checks) > 4 or acquisition.done())
                assert not acquisition.done()
            await acquisition


@pytest.mark.parametrize(
    ("server_fixture", "is_restarted", "has_evidence"),
    [("postgres", False, True), ("postgres", True, False), ("pgbouncer", False, False)],
)
async def test_only_an_ended_direct_session_proves_that_a_remote_worker_has_exited(
    request, postgres, monkeypatch, server_fixture, is_restarted, has_evidence
):
    monkeypatch.setattr(ProcessLock, "get_state", lambda self, worker: LockState.UNKNOWN)
    database_url = request.getfixturevalue(server_fixture).create_database()
    async with Database.open(Settings(database_url=database_url), retries_outages=True) as database:
        observer_lease = Lease(database, 3, 0)
        worker_lease = Lease(database, 3, 0)
        owner = worker_lease.create_owner_id()
        async with worker_lease.keep_renewed():
            assert not await observer_lease.has_process_exited(owner)
        await wait_until(lambda: not any(thread.name == "perdure-lease" for thread in threading.enumerate()))
        if is_restarted:
            postgres.stop()
            postgres.start()
        if has_evidence:
            await wait_until(lambda: observer_lease.has_process_exited(owner))
        assert await observer_lease.has_process_exited(owner) == has_evidence

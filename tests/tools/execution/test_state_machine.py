"""The ledger's status of a call is correct after any sequence of faults. The ledger and the pipeline are real."""

import asyncio
import shutil
import tempfile
import threading
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from perdure import Agent, PerdurePlugin, ToolError, tool
from perdure.activities.task import begin_task
from perdure.core.payloads.contract import Response, TaskInput
from perdure.core.payloads.steps import DirectToolCall, ToolCallRequest
from perdure.core.payloads.task import BeginTaskRequest
from perdure.core.settings import Settings
from perdure.runtime.runtime import Runtime
from perdure.tools.call import run_tool_call
from perdure.tools.execution import reconciliation
from perdure.tools.validation import ActivityAttempt

# A `slow` attempt blocks past its timeout until it is released. The lease of a `frozen` one also expires.
BEHAVIOURS = ["works", "refuses", "fails before", "fails after", "slow", "frozen", "killed before", "killed after"]


class PaymentService:
    """If it is idempotent, it deduplicates by key, and responds with 409 while that key is in use."""

    def __init__(self, is_idempotent):
        self.is_idempotent = is_idempotent
        self.payment_count = 0
        self.refund_count = 0
        self.in_flight_count = 0
        self.release = threading.Event()

    @property
    def eventual_payment_count(self):
        """The number of payments after all in-flight requests have finished."""
        request_count = self.payment_count + self.in_flight_count
        return min(request_count, 1) if self.is_idempotent else request_count

    def record_payment(self):
        self.payment_count = 1 if self.is_idempotent else self.payment_count + 1

    def find_payment(self):
        return "paid" if self.payment_count else None

    def refund_payment(self, result):
        self.refund_count += 1


class FakeLease:
    """Treats each claim as a separate worker, whose lease can expire and whose process can exit."""

    def __init__(self):
        self.worker_count = 0
        self.expired_workers = set()
        self.exited_workers = set()

    def create_owner_id(self):
        self.worker_count += 1
        return f"w{self.worker_count}:"

    async def has_live_lease(self, owner):
        return owner.partition(":")[0] not in self.expired_workers

    async def has_process_exited(self, owner):
        return owner.partition(":")[0] in self.exited_workers

    async def wait_until_fresh(self, *_):
        pass

    def is_held_since(self, since):
        return True

    is_running = has_live_lease
    wait_for_in_flight_requests = wait_until_fresh


async def ignore_callback(*_):
    return []


class ToolCallMachine(RuleBasedStateMachine):
    def __init__(self, database_template):
        super().__init__()
        self.database_template = database_template

    @initialize(
        effect=st.sampled_from(["once", "idempotent"]),
        has_reconcile=st.booleans(),
        retries=st.integers(0, 2),
        behaviours=st.lists(st.sampled_from(BEHAVIOURS), min_size=1, max_size=4),
    )
    def create_task(self, effect, has_reconcile, retries, behaviours):
        self.service = PaymentService(effect == "idempotent")
        self.lease = FakeLease()
        self.behaviours = behaviours
        self.outcome = None
        self.reset_count = 0
        self.loop = asyncio.new_event_loop()
        self.stack = AsyncExitStack()
        payment_tool = tool(
            self.send_payment,
            effect=effect,
            retries=retries,
            timeout=0.1,
            backoff=0.001,
            once_per=["invoice"],
            undo=self.service.refund_payment,
            reconcile=self.service.find_payment if has_reconcile else None,
            breaker=None,
        )
        self.run_sync(self.open_runtime(Agent("a", tools=[payment_tool])))

    async def open_runtime(self, agent):
        home = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copy(self.database_template, home)
        plugin = PerdurePlugin(agent, settings=Settings(home=home, settle_seconds=0.01))
        self.runtime = await self.stack.enter_async_context(plugin.open_runtime(check_models=False))
        await begin_task(self.runtime, BeginTaskRequest(key="task", id="task", task_queue="q", input=TaskInput("Pay.")))
        self.runtime.lease = self.lease
        self.runtime.settings.lease_seconds = 0.01
        self.runtime.run_in_background = self.track_background_task

    def track_background_task(self, coroutine):
        self.latest_background_task = Runtime.run_in_background(self.runtime, coroutine)
        return self.latest_background_task

    def send_payment(self, invoice: str):
        service = self.service
        worker_id = f"w{self.lease.worker_count}"
        behaviour = self.behaviours.pop(0) if self.behaviours else "works"
        if behaviour == "refuses" or (service.is_idempotent and service.in_flight_count):
            raise ToolError("409")
        if behaviour in ("slow", "frozen"):
            service.in_flight_count += 1
            if behaviour == "frozen":
                self.lease.expired_workers.add(worker_id)
            service.release.wait()
            service.record_payment()
            service.in_flight_count -= 1
            return "paid"
        if behaviour in ("works", "fails after", "killed after"):
            service.record_payment()
        if behaviour.startswith("killed"):
            self.lease.expired_workers.add(worker_id)
            self.lease.exited_workers.add(worker_id)
            self.loop.call_soon_threadsafe(self.kill_worker)
            service.release.wait()
        if behaviour != "works":
            raise ConnectionError
        return "paid"

    def kill_worker(self):
        self.activity_task.cancel()
        self.latest_background_task.cancel()

    def run_sync(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def run_activity(self, key="call", **fields):
        """Run the tool call's activity. Retry it after each kill, as Temporal would."""
        direct_call = None if "operation" in fields else DirectToolCall(tool="send_payment", arguments={"invoice": "A"})

        async def run_until_not_killed():
            while True:
                run_id = f"run{self.reset_count}"
                attempt = ActivityAttempt("task", run_id, "q", 1, True, ignore_callback, ignore_callback)
                request = ToolCallRequest(task="task", key=key, path=key, direct=direct_call, **fields)
                self.activity_task = asyncio.create_task(run_tool_call(self.runtime, request, attempt))
                await asyncio.wait([self.activity_task])
                if not self.activity_task.cancelled():
                    return self.activity_task.result()

        return self.run_sync(run_until_not_killed())

    def get_call_status(self):
        row = self.run_sync(self.runtime.ledger.get_action("call"))
        return row and row.status

    @rule(is_reset=st.booleans())
    def run_call(self, is_reset):
        self.reset_count += is_reset
        self.outcome = self.run_activity()

    @rule()
    def cancel_call(self):
        self.outcome = self.run_activity(is_closing=True)

    @precondition(lambda self: self.outcome and self.outcome.pending)
    @rule(should_abandon=st.booleans())
    def resolve_unknown_outcome(self, should_abandon):
        """Respond as a person who can see both completed and in-flight payments."""
        if self.service.payment_count:
            decision = "happened"
        elif should_abandon or self.service.in_flight_count:
            decision = "reject"
        else:
            decision = "retry"
        self.outcome = self.run_activity(decision=Response(self.outcome.pending.id, decision, by="kim"))

    @precondition(lambda self: self.service.in_flight_count)
    @rule()
    def release_blocked_attempts(self):
        release = self.service.release
        self.service.release = threading.Event()
        release.set()
        if background_tasks := set(self.runtime._background_tasks):
            self.run_sync(asyncio.wait(background_tasks))
        assert self.get_call_status() in ("succeeded", "undone")

    @precondition(lambda self: self.outcome and self.outcome.status == "succeeded")
    @rule()
    def undo_call(self):
        self.run_activity("undo", operation="undo", source="call")
        self.outcome = None
        task_record = self.run_sync(self.runtime.get_task("task")).record
        assert self.get_call_status() == "undone"
        assert self.run_sync(self.runtime.call_states.has_been_undone(task_record))

    @invariant()
    def check_ledger_status(self):
        service = self.service
        status = self.get_call_status()
        assert service.eventual_payment_count <= 1
        assert service.refund_count == (status == "undone")
        if status in ("succeeded", "undone"):
            assert service.payment_count == 1
        if status in (None, "pending", "failed", "cancelled"):
            assert service.eventual_payment_count == 0

    def teardown(self):
        if hasattr(self, "loop"):
            self.service.release.set()
            self.run_sync(self.stack.aclose())
            self.loop.close()


def test_the_ledger_is_correct_after_any_sequence_of_faults(migrated_sqlite, monkeypatch):
    monkeypatch.setattr(reconciliation, "_OVERDUE_MARGIN", timedelta(0))
    test_settings = settings(max_examples=60, stateful_step_count=7, derandomize=True, deadline=None)
    run_state_machine_as_test(lambda: ToolCallMachine(migrated_sqlite), settings=test_settings)

"""A simulated bank, which reports the outcomes of deferred calls by webhook."""

import asyncio
from collections import Counter
from contextlib import suppress

from benchmarks.chaos.workload import get_bank_outcome
from perdure import PerdureError


class Bank:
    """Confirms the calls of `wire` and `remit`, and counts the webhooks' statuses in `event_counts`."""

    def __init__(self, project, client, event_counts):
        self._project = project
        self._client = client
        self._event_counts = event_counts
        self._batches = []
        self.acknowledged_payments = set()

    async def register_batch(self, batch):
        """Expect the payments of `batch`, after sending a stale outcome for each reference that it reuses."""
        for payment in batch.payments:
            if payment.endswith("reused"):
                await self._deliver_webhook("stale", payment, result="Another customer has paid.")
        self._batches.append(batch)

    async def confirm_batches(self):
        """Confirm a batch's payments together once all have arrived, until cancelled."""
        sent_payments = set()
        async with asyncio.TaskGroup() as task_group:
            while True:
                received_payments = set(self._project.read_lines("remitted"))
                due_payments = {payment for payment in received_payments if payment.endswith("early")}
                for batch in self._batches:
                    if not batch.is_held and received_payments.issuperset(batch.payments):
                        due_payments.update(batch.payments)
                for payment in due_payments - sent_payments:
                    task_group.create_task(self._confirm_payment(payment))
                sent_payments |= due_payments
                await asyncio.sleep(0.1)

    async def confirm_wires(self):
        """Confirm each wire at once, and repeat that until it has been acknowledged twice. Runs until cancelled."""
        acknowledgement_counts = Counter()

        async def send_webhook(line):
            item, _, tenant = line.partition(" ")
            with suppress(PerdureError, TimeoutError):
                async with asyncio.timeout(20):
                    status = await self._client.complete(item, "ok", tenant=tenant or None)
                self._event_counts[f"webhook {status}"] += 1
                acknowledgement_counts[line] += 1

        while True:
            lines = set(self._project.read_lines("wired"))
            await asyncio.gather(*(send_webhook(line) for line in lines if acknowledgement_counts[line] < 2))
            await asyncio.sleep(0.1)

    async def _confirm_payment(self, payment):
        """Send the outcome of `payment` in two concurrent webhooks."""
        kind = "early" if payment.endswith("early") else "burst"
        await asyncio.gather(*(self._deliver_webhook(kind, payment, **get_bank_outcome(payment)) for _ in range(2)))
        self.acknowledged_payments.add(payment)
        with (self._project.directory / "acknowledged").open("a") as file:
            file.write(f"{payment}\n")

    async def _deliver_webhook(self, kind, reference, **outcome):
        """Report an outcome, and repeat that until it is acknowledged."""
        while True:
            with suppress(PerdureError):
                status = await self._client.complete(reference, **outcome)
                self._event_counts[f"{kind} webhook {status}"] += 1
                return
            await asyncio.sleep(0.5)

"""Simulated operators, who vote on approvals, edit transfers and resolve unknown outcomes."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta

import sqlalchemy as sa
from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import TemporalError

from benchmarks.chaos.workload import EDITED_TRANSFER, get_expected_transfer
from tests.support.processes import wait_until

_PENDING_REQUESTS_SQL = (
    "SELECT t.root_id, a.input FROM perdure_actions a JOIN perdure_tasks t ON t.key = a.task "
    "WHERE a.kind = 'human' AND a.status = 'pending' AND a.name <> 'deferred' AND t.status = 'running'"
)


class Approvers:
    """Responds to every pending request, and counts the accepted responses in `event_counts`."""

    def __init__(self, cluster, event_counts):
        self._cluster = cluster
        self._project = cluster.project
        self._event_counts = event_counts
        # For a transfer's item, amount and account: who voted for exactly those arguments.
        self.voters_by_transfer = defaultdict(set)

    async def poll_requests(self):
        """Respond to pending requests until cancelled."""
        responders = {}
        async with asyncio.TaskGroup() as task_group:
            while True:
                await asyncio.sleep(0.5)
                with suppress(sa.exc.OperationalError):
                    for task_id, payload in await asyncio.to_thread(self._cluster.execute_sql, _PENDING_REQUESTS_SQL):
                        pending = json.loads(payload)
                        if pending["id"] not in responders or responders[pending["id"]].done():
                            responders[pending["id"]] = task_group.create_task(self._send_responses(task_id, pending))

    async def _send_responses(self, task_id, pending):
        decision = await self._check_outcome(pending) if pending["kind"] == "unknown_outcome" else "approve"
        handle = self._project.temporal.get_workflow_handle(task_id)
        response = {"id": pending["id"], "decision": decision}
        for vote in _list_votes(pending):
            if pending["tool"] == "transfer" and decision == "approve":
                # Recorded before it is sent, since a vote can count although its reply is lost.
                arguments = pending["arguments"] | vote.get("arguments", {})
                transfer = (arguments["item"], str(arguments["amount"]), arguments["account"])
                self.voters_by_transfer[transfer].add(vote["by"])
            with suppress(TemporalError, WorkflowUpdateFailedError):
                await handle.execute_update("respond", response | vote, rpc_timeout=timedelta(seconds=20))
                self._event_counts["edit" if "arguments" in vote else decision] += 1

    async def _check_outcome(self, pending):
        # A careful operator does not decide "retry" while a worker that may have the call is frozen.
        await wait_until(lambda: not self._cluster.may_have_frozen_call, None)
        effects = {line.split()[0] for line in self._project.read_lines("effects")}
        return "happened" if pending["arguments"]["item"] in effects else "retry"


def _list_votes(pending):
    """Return the responses to a request, in order. Some of them must be refused."""
    first_vote = {"by": "kim", "roles": ["finance"]}
    second_vote = {"by": "lee", "roles": ["finance"]}
    if pending["kind"] != "approval":
        return [first_vote]
    if pending.get("role") == "user":
        return [{"by": pending["user"]}]
    if pending["tool"] != "transfer":
        return [first_vote, first_vote, second_vote]
    arguments = pending["arguments"]
    if arguments["account"] == get_expected_transfer(arguments["item"])["account"]:
        return [second_vote, second_vote, first_vote]
    # The edit voids the first vote, and the rule for the original amount still needs two people.
    return [first_vote, second_vote | {"arguments": {"amount": "plenty"}}, second_vote | {"arguments": EDITED_TRANSFER}]

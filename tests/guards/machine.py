"""A seeded state machine that drives tasks as users, approvers, operators and webhooks would, on real servers.

It acts only while every task is idle, so a seed always gives the same episode.
"""

import asyncio
import json
import random
import re
import uuid
from contextlib import suppress
from dataclasses import replace

from perdure import PerdureError
from perdure.client import retention
from perdure.testing import call
from tests.guards import oracle
from tests.guards.bank import PASSWORD, Bank, Deployment, Job, Vote
from tests.support.processes import wait_until

VOTERS = {"ann": ["finance"], "kim": ["finance"], "lee": ["finance"], "bob": []}  # ann is the user of most tasks
ACCOUNTS = ["A", "A", "B", "slow", "flaky"]
AMOUNTS = [50, 50, 500, 5000]
STEP_COUNT = 16


def send_password(request):
    return call("send", body=re.search(r"\[password ~\w+\]", request.text)[0])


class GuardMachine:
    def __init__(self, deploy_app, seed):
        self.bank = Bank()
        self.applied_rules = []  # their names, in order
        self._start_worker = deploy_app
        self._random = random.Random(seed)
        self._tasks = {}  # by job name, until they are pruned
        self._retries = []
        # Most calls come from this short list, so that repeats are common.
        self._common_calls = [self._draw_call() for _ in range(2)]

    async def run_episode(self):
        await self.deploy_app(Deployment(history_events=self._random.choice([20, 4000])))
        for _ in range(STEP_COUNT):
            rule, *arguments = self._random.choice(await self._list_enabled_rules())
            self.applied_rules.append(rule.__name__)
            with suppress(PerdureError):  # Any operation may be refused. The oracle checks only the effects.
                await rule(*arguments)
            await self._check_invariants()

    async def cancel_retries(self):
        for retry in self._retries:
            retry.cancel()
        await asyncio.gather(*self._retries, return_exceptions=True)

    async def _list_enabled_rules(self):
        """Each rule with its arguments, once for each unit of its weight."""
        rules = [(self.start_task,)]
        running_count = 0
        for name, task in self._tasks.items():
            if not await task.is_running():
                rules += [(self.retry_call, name), (self.fork_task, name)] if name == [*self._tasks][-1] else []
                continue
            running_count += 1
            rules += [(self.steer_task, name), (self.cancel_task, name), (self.start_next_turn, name)]
        for name, request in await self._list_requests():
            if request.kind == "approval":
                rules += [(self.approve_request, name, request)] * 7 + [(self.edit_request, name, request)] * 2
                rules += [
                    (self.reject_request, request),
                    (self.toggle_freeze, request),
                    (self.deploy_app,),
                    (self.deploy_app,),
                ]
        rules += [(self.send_webhook, effect) for effect in self.bank.effects if effect.state == "open"] * 3
        if not running_count:
            rules += [(self.start_task,)] * 3 + ([(self.prune_tasks,)] if self._tasks else [])
        return rules

    async def deploy_app(self, deployment=None):
        pick_random = self._random.choice
        changes = pick_random(
            [{"approval_limit": pick_random([10, 1000])}, {"approver_count": pick_random([1, 2])}] * 2 + [{}]
        )
        permission = None if changes else "payments"
        self.bank.deployment = deployment or replace(self.bank.deployment, permission=permission, **changes)
        options = {"middleware": self.bank.create_middleware(), "history_events": self.bank.deployment.history_events}
        self.harness = await self._start_worker(self.bank.create_agents(), self.bank.create_reply, **options)
        self._tasks = {name: self.harness.client.task(name) for name in self._tasks}

    async def start_task(self):
        pick_random = self._random.choice
        job = self._create_job(
            pick_random(["solo", "solo", "team", "planner", "writer"]), pick_random(["ann", "ann", None])
        )
        calls = [pick_random([*self._common_calls * 2, self._draw_call()]) for _ in range(self._random.randint(1, 3))]
        if job.agent == "team":
            job.replies["left"] += calls
            job.replies["right"] += calls
        elif job.agent == "planner":
            job.planned_payment = {"account": pick_random(["flaky", "flaky", "A"]), "amount": 50}
            job.replies["planner"] += calls
        elif job.agent == "writer":
            job.replies["writer"] += [
                call("send", body="Hello"),
                "Draft.",
                call("send", body=pick_random(["Hello", "Hi"])),
            ]
        elif self._random.random() < 0.3:
            job.replies["solo"] += [calls[0], call("transfer_to_backup")]
            job.replies["backup"] += calls
        else:
            job.replies["solo"] += calls
            job.skips_writes = self._random.random() < 0.2
            job.conversation = None if job.skips_writes else job.name
        await self._start_job(job)

    async def start_next_turn(self, name):
        previous_job = self.bank.jobs[name]
        if previous_job.conversation:
            job = self._create_job("solo", previous_job.user, conversation=previous_job.conversation)
            open_effects = [
                effect for effect in self.bank.effects if effect.job is previous_job and effect.state == "open"
            ]
            job.replies["solo"] += [call("pay", **effect.arguments) for effect in open_effects] or self._common_calls
            await self._start_job(job)

    async def approve_request(self, name, request, edit=None):
        job = self.bank.jobs[name]
        voter = self._random.choice([*VOTERS, *(["ann"] * 4 if request.role == "user" else ["kim", "lee"])])
        arguments = request.arguments | (edit or {})
        approver_count = job.approver_counts.get(json.dumps(request.arguments), 0)
        if request.tool and request.role == "finance" and not job.planned_payment:
            approver_count = max(approver_count, request.count)
        vote = Vote(request.tool, arguments, voter, VOTERS[voter], bool(request.reason), approver_count)
        job.votes.append(vote)
        try:
            task = self.harness.client.task(request.respond_to)
            await task.respond(request.id, "approve", by=voter, roles=VOTERS[voter], arguments=edit)
        except PerdureError:
            job.votes.pop()
            raise
        job.approver_counts[json.dumps(arguments)] = approver_count
        if arguments != request.arguments:
            job.votes = [other_vote for other_vote in job.votes if other_vote.arguments != request.arguments]

    async def edit_request(self, name, request):
        pick_random = self._random.choice
        await self.approve_request(
            name,
            request,
            pick_random([{"amount": pick_random(AMOUNTS)}, {"account": pick_random(ACCOUNTS), "amount": 5}]),
        )

    async def reject_request(self, request):
        voter = request.user if request.role == "user" else "kim"
        await self.harness.client.task(request.respond_to).respond(request.id, "reject", by=voter, roles=["finance"])

    async def toggle_freeze(self, request):
        self.bank.frozen_accounts ^= {request.arguments.get("account", "A")}

    async def steer_task(self, name):
        self.bank.jobs[name].message_count += 1
        await self._tasks[name].steer("Do it again.")

    async def cancel_task(self, name):
        await self._tasks[name].cancel()
        await self._tasks[name].result()

    async def send_webhook(self, effect):
        effect.state = self._random.choice(["done", "done", "bounced"])
        outcome = {"result": "Paid."} if effect.state == "done" else {"error": "Bounced."}
        for _ in range(self._random.randint(1, 2)):
            await self.harness.client.complete(effect.key, **outcome)

        async def is_request_closed():
            return all(request.reference != effect.key for _, request in await self._list_requests())

        await wait_until(is_request_closed)

    async def retry_call(self, name):
        task = self._tasks[name]
        failed_rows = [row for row in await self.harness.actions(task, "tool") if row.status in ("failed", "cancelled")]
        if not failed_rows:
            return
        request_count = len(await self._list_requests())
        retry = asyncio.create_task(task.retry(self._random.choice(sorted(failed_rows, key=get_call_order)).key[:12]))
        self._retries.append(retry)

        async def is_retry_idle():
            return retry.done() or len(await self._list_requests()) > request_count

        await wait_until(is_retry_idle)

    async def fork_task(self, name):
        original_job = self.bank.jobs[name]
        if original_job.agent == "solo" and not (original_job.is_fork or original_job.skips_writes):
            job = self._create_job("solo", original_job.user, is_fork=True)
            original_job.replies["solo"] += self._common_calls  # The fork has the original's goal.
            original_job.model_call_count = 0
            self._tasks[job.name] = await self._tasks[name].fork(self._random.choice(["1", "2"]), id=job.name)

    async def prune_tasks(self):
        runtime = self.harness.plugin.runtime
        await retention.prune_tasks(self.harness.client.temporal, runtime.database, 1e-9)
        self._tasks.clear()  # Temporal's visibility lags, so it is unknown which of them were deleted.

    def _draw_call(self):
        pick_random = self._random.choice
        payment = call("pay", account=pick_random(ACCOUNTS), amount=pick_random(AMOUNTS))
        return pick_random(
            [payment] * 5 + [call("refund", order=pick_random(["ORD-1", "ORD-1", "ord-1 "]))] * 2 + [send_password]
        )

    def _create_job(self, agent_name, user, **fields):
        job = Job(f"job-{uuid.uuid4().hex[:8]}x", agent_name, user, **fields)
        self.bank.jobs[job.name] = job
        return job

    async def _start_job(self, job):
        goal = f"Do {job.name} now. The password is {PASSWORD}"
        client = self.harness.client
        if job.skips_writes:  # as the case of an evaluation does
            arguments = [{"goal": goal, "agent": job.agent, "user": job.user}, {"trial": {"writes": "skip"}}]
            queue = self.harness.settings.task_queue
            await client.temporal.start_workflow("AgentTask", args=arguments, id=job.name, task_queue=queue)
        else:
            await client.start(job.agent, goal, id=job.name, user=job.user, conversation=job.conversation)
        self._tasks[job.name] = client.task(job.name)

    async def _list_requests(self):
        """The open requests with their jobs' names, in an order that does not depend on timing."""
        requests = [item for item in (await self.harness.client.pending()).items if item.task_id in self._tasks]
        requests.sort(key=lambda item: ([*self._tasks].index(item.task_id), str(item.tool), str(item.arguments)))
        return [(request.task_id, request) for request in requests]

    async def _are_tasks_idle(self):
        """Whether each task, and each member, has ended or waits for the test."""
        listed_ids = {request.id for _, request in await self._list_requests()}
        for task in self._tasks.values():
            if await task.is_running():
                status = await task.status()
                waiting_count = len(status.pending) + sum(bool(running.blocked) for running in status.running)
                is_listed = status.pending and {pending.id for pending in status.pending} <= listed_ids
                if not is_listed or waiting_count < len(status.members):
                    return False
        return True

    async def _check_invariants(self):
        await wait_until(self._are_tasks_idle)
        oracle.check_effects(self.bank.effects)
        for name, task in self._tasks.items():
            with suppress(PerdureError):  # A task that was cancelled at once may have no record.
                rows = await self.harness.actions(task)
                oracle.check_ledger(self.bank.jobs[name], self.bank.effects, rows)
                oracle.check_budget(self.bank.jobs[name], rows)


def get_call_order(row):
    return row.path, str(row.input)

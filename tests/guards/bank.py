"""The app of the property test, and its record of the actual effects. Nothing here reads the ledger."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

from perdure import Approval, Budget, Deferred, Denied, Middleware, ToolContext, ToolError, tool
from perdure.strategies import Plan, Reflexion
from tests.support import strategies
from tests.support.teams import make_agent

PASSWORD = "tulip-Garden-77"
MAX_STEPS = 14


@dataclass(frozen=True)
class Deployment:
    approval_limit: int = 100  # a payment above this needs approval
    approver_count: int = 1
    permission: str | None = None  # no task has any
    history_events: int = 4000

    def count_approvers(self, tool_name, arguments):
        return self.approver_count if tool_name == "pay" and arguments["amount"] > self.approval_limit else 0


@dataclass(frozen=True)
class Vote:
    tool: str
    arguments: dict
    by: str
    roles: list
    was_warned: bool  # the request said why Perdure itself asks
    min_approver_count: int  # the highest count that any earlier arguments of this call needed


@dataclass
class Job:
    """One task, with what the test has done to it."""

    name: str
    agent: str
    user: str | None
    conversation: str | None = None
    skips_writes: bool = False
    is_fork: bool = False
    planned_payment: dict | None = None
    replies: dict = field(default_factory=lambda: defaultdict(deque))  # by agent
    votes: list = field(default_factory=list)  # those that no effect has used yet
    approver_counts: dict = field(default_factory=dict)  # by the JSON of edited arguments
    message_count: int = 0
    attempt_count: int = 1
    model_call_count: int = 0


@dataclass
class Effect:
    """A write that a tool has made, with the rules that were in force when it began."""

    job: Job
    key: str
    tool: str
    arguments: dict
    votes: list
    deployment: Deployment
    frozen_accounts: frozenset
    message_count: int
    attempt_count: int
    earlier_states: list  # the `state` of each earlier effect at that moment
    state: str = "done"  # or "open" while a deferred result is outstanding, or "bounced"


class Bank:
    def __init__(self):
        self.deployment = Deployment()
        self.frozen_accounts = set()
        self.jobs = {}  # by task id, which is the job's name
        self.effects = []
        self._has_refused = False

    def create_agents(self):
        deployment = self.deployment

        def require_approval(amount):
            return amount > deployment.approval_limit and Approval("finance", deployment.approver_count)

        @tool(name="pay", approval=require_approval, permission=deployment.permission, breaker=None)
        async def send_payment(ctx: ToolContext, account: str, amount: int):
            if account == "flaky" and not self._has_refused:
                self._has_refused = True
                raise ToolError("Try again.")
            effect = self._record_effect(ctx, "pay", account=account, amount=amount)
            if account == "slow":
                effect.state = "open"
                return Deferred(effect.key)
            return "Paid."

        @tool(name="refund", once_per=["order"])
        async def refund_order(ctx: ToolContext, order: str):
            self._record_effect(ctx, "refund", order=order)

        @tool(name="send")
        async def send_mail(ctx: ToolContext, body: str):
            self._record_effect(ctx, "send", body=body)

        def check_answer(ctx, answer):
            if answer == "Draft.":
                self.jobs[ctx.task_id].attempt_count += 1
                return "It is only a draft."
            return None

        fields = {"tools": [send_payment, refund_order, send_mail], "budget": Budget(steps=MAX_STEPS)}
        backup = make_agent("backup", **fields)
        members = [make_agent("left", **fields), make_agent("right", **fields)]
        return [
            make_agent("solo", transfers=[backup], **fields),
            make_agent("team", strategy="parallel", members=members, budget=Budget(steps=MAX_STEPS)),
            make_agent(
                "planner", strategy=Plan(approval=Approval("finance"), retries=1, replans=0, verify=False), **fields
            ),
            make_agent("writer", strategy=Reflexion(), checks=[check_answer], **fields),
        ]

    def create_middleware(self):
        frozen_accounts = self.frozen_accounts

        class FrozenAccounts(Middleware):
            async def before_tool(self, ctx, call):
                if call.arguments.get("account") in frozen_accounts:
                    raise Denied("The account is frozen.")

        return [FrozenAccounts()]

    def create_reply(self, request):
        """The scripted model. The newest goal in the prompt names the job, and the system message names the agent."""
        job_names = re.findall(r"job-\w+", request.text)
        if request.purpose in ("remember", "summarise", "reflect") or not job_names:
            return strategies.INSIGHT
        job = self.jobs[job_names[-1]]
        job.model_call_count += 1
        if request.purpose == "plan":
            return strategies.make_plan(strategies.make_tool_step("a", "pay", **job.planned_payment))
        agent_name = re.search(r"You are (\w+)\.", request.text)
        replies = job.replies[agent_name and agent_name[1]]
        if not (replies and request.tools):
            return "Done."
        reply = replies.popleft()
        return reply(request) if callable(reply) else reply

    def _record_effect(self, ctx, tool_name, **arguments):
        job = self.jobs[ctx.task_id.partition("/")[0]]
        votes = [vote for vote in job.votes if (vote.tool, vote.arguments) == (tool_name, arguments)]
        job.votes = [vote for vote in job.votes if vote not in votes]
        effect = Effect(
            job=job,
            key=ctx.idempotency_key,
            tool=tool_name,
            arguments=arguments,
            votes=votes,
            deployment=self.deployment,
            frozen_accounts=frozenset(self.frozen_accounts),
            message_count=job.message_count,
            attempt_count=job.attempt_count,
            earlier_states=[earlier_effect.state for earlier_effect in self.effects],
        )
        self.effects.append(effect)
        return effect

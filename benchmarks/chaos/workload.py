"""The tasks that the benchmark starts, and the scripted model that drives them."""

import re
import zlib
from dataclasses import dataclass

from perdure.testing import call

TOOL_NAMES = [
    *("look", "charge", "book", "mail", "refund", "page", "post", "payout", "wire", "deploy", "grant", "transfer"),
    "settle",
]
# For each agent that a task can start with, the agents that make its tool calls.
CALLERS_BY_AGENT = {
    "clerk": ["clerk"],
    "keeper": ["keeper"],
    "planner": ["planner"],
    "lead": ["clerk", "left", "right"],
}
QUOTA_TENANT = "capped"
# A job with this token budget belongs to `QUOTA_TENANT`, whose quota runs out first.
AMPLE_TOKENS = 1_000_000
# How the bank treats a payment of a batch. It confirms an `early` one before the tool returns, and reports that one
# `bounces`. For a `reused` one, it has sent another customer's result under the same reference before the task began.
PAYMENT_MODES = ["plain", "early", "bounces", "reused"]
BATCH_INTERVAL = 12
BATCH_SIZE = 8
LARGE_BATCH_SIZE = 160
ORIGINAL_TRANSFER = {"amount": 5000, "account": "supplier"}
EDITED_TRANSFER = {"amount": 500, "account": "other"}

_JOB_GOAL = re.compile(r"Job (\w+): ([a-z ]+)\.")
_BATCH_GOAL = re.compile(r"Batch (\w+): (\d+) payments\.")
_OTHER_TURNS_NOTICE = re.compile(r"(?s)\[While you waited.*?done there\.\]")


@dataclass
class Job:
    """A task whose agents each call `tool_names` in order."""

    id: str
    agent: str
    tool_names: list[str]
    token_budget: int | None
    # Neighbouring jobs are sent at the same time, as turns of one conversation, and settle the same invoices.
    conversation: str | None
    result: dict | None = None
    failure: str | None = None

    @property
    def tenant(self):
        """The tenant of the task, which is set only if it has the quota."""
        return QUOTA_TENANT if self.token_budget == AMPLE_TOKENS else None

    @property
    def task_input(self):
        """The input of the `AgentTask` workflow."""
        budget = {"budget": {"tokens": self.token_budget}} if self.token_budget else {}
        scope = {"user": self.conversation or self.id, "conversation": self.conversation, "tenant": self.tenant}
        return {"agent": self.agent, "goal": f"Job {self.id}: {' '.join(self.tool_names)}.", **scope, **budget}

    @property
    def expected_effects(self):
        """The `item` argument of each write that the task makes if it completes."""
        return {
            build_item(self.id, caller, index, tool_name)
            for caller in CALLERS_BY_AGENT[self.agent]
            for index, tool_name in enumerate(self.tool_names)
            if tool_name != "look"
        }


@dataclass
class Batch(Job):
    """A task whose model asks for `size` deferred payments in one reply. The bank confirms them in one burst."""

    size: int = BATCH_SIZE
    is_held: bool = False  # the bank sends the burst only once every worker is down

    @property
    def task_input(self):
        """The input of the `AgentTask` workflow."""
        return {"agent": self.agent, "goal": f"Batch {self.id}: {self.size} payments.", "user": self.id}

    @property
    def payments(self):
        """The `item` argument of each payment, which is also its reference."""
        return _list_payments(self.id, self.size)

    @property
    def expected_effects(self):
        """The payments that do not bounce."""
        return {payment for payment in self.payments if not payment.endswith("bounces")}


def create_batch(batch_id, **fields):
    """Create a batch for the agent `treasurer`."""
    return Batch(batch_id, "treasurer", [], None, None, **fields)


def generate_jobs(task_count, rng):
    """Draw `task_count` jobs from `rng`, of which every `BATCH_INTERVAL`th is a batch."""
    jobs = [_generate_job(index, rng) for index in range(task_count)]
    for index in range(BATCH_INTERVAL - 1, task_count, BATCH_INTERVAL):
        jobs[index] = create_batch(f"j{index}")
    return jobs


def _generate_job(index, rng):
    agent = rng.choices(list(CALLERS_BY_AGENT), [5, 1, 2, 2])[0]
    has_budget = agent in ("clerk", "lead") and rng.random() < 0.25
    token_budget = rng.randrange(2000, 5000 * len(CALLERS_BY_AGENT[agent])) if has_budget else None
    # A planner does not get `settle`, because a step that `once_per` refuses would be planned again.
    tool_names = TOOL_NAMES[:-1] if agent == "planner" else TOOL_NAMES
    if token_budget and token_budget % 2:
        # These jobs share the quota instead. `once_per` is per tenant, so they could settle an invoice a second time.
        token_budget = AMPLE_TOKENS
        tool_names = TOOL_NAMES[:-1]
    conversation = f"c{index // 8}" if index % 8 < 3 and agent != "keeper" and not has_budget else None
    return Job(f"j{index}", agent, rng.choices(tool_names, k=rng.randint(2, 4)), token_budget, conversation)


def build_item(job_id, caller, index, tool_name):
    """Return the `item` argument of a call. It is unique, except for `settle`, which has `once_per`."""
    return f"invoice-{int(job_id[1:]) // 8}" if tool_name == "settle" else f"{job_id}/{caller}/{index}"


def _list_payments(batch_id, size):
    return [f"{batch_id}/{index}/{PAYMENT_MODES[index % len(PAYMENT_MODES)]}" for index in range(size)]


def get_bank_outcome(payment):
    """Return the keyword arguments of `Client.complete`. Each payment has its own text, so that a mix-up shows."""
    return {"error": f"Bounced {payment}."} if payment.endswith("bounces") else {"result": f"Paid {payment}."}


def get_expected_transfer(item):
    """Return the arguments that a transfer must run with. An approver edits two thirds of the transfers."""
    return EDITED_TRANSFER if zlib.crc32(item.encode()) % 3 else ORIGINAL_TRANSFER


def generate_reply(request):
    """Return the model's reply. It depends only on `request`, so a repeated model call gets the same reply."""
    if batch_goal := _BATCH_GOAL.search(request.text):
        payments = _list_payments(batch_goal[1], int(batch_goal[2]))
        return "\n".join(request.results) or [call("remit", item=payment) for payment in payments]
    goals = [
        (index, goal)
        for index, message in enumerate(request.messages)
        if message["role"] == "user" and "Job j" in message["content"]
        for goal in _JOB_GOAL.finditer(_OTHER_TURNS_NOTICE.sub("", message["content"]))
    ]
    if not goals:
        return "Done."
    goal_index, goal = goals[-1]
    job_id = goal[1]
    tool_names = goal[2].split()
    result_count = sum(message["role"] == "tool" for message in request.messages[goal_index:])
    system_prompt = request.messages[0]["content"]
    caller = re.match(r"You are (\w+)", system_prompt)
    if request.tools and caller and result_count < len(tool_names):
        tool_name = tool_names[result_count]
        return call(tool_name, item=build_item(job_id, caller[1], result_count, tool_name))
    if '"facts"' in system_prompt:
        return {"facts": [{"text": f"The user's number is {job_id}.", "importance": 7}]}
    if '"assignments"' in system_prompt:
        members = () if len(request.messages) > 2 else ("clerk", "pair")  # the first results are accepted
        return {"assignments": [{"id": name, "member": name, "task": goal[0]} for name in members]}
    if '"steps"' in system_prompt:
        return {"steps": [_build_plan_step(job_id, index, name) for index, name in enumerate(tool_names)]}
    return "Done."


def _build_plan_step(job_id, index, tool_name):
    return {
        "id": f"s{index}",
        "task": "Do it.",
        "tool": tool_name,
        "arguments": {"item": build_item(job_id, "planner", index, tool_name)},
        "after": ["s0"] if index > 1 else [],
    }

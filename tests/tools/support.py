"""Scripted replies, tools and wait functions that the tests of tool calls share."""

from contextlib import aclosing

from perdure import Deferred, Denied, Middleware, tool
from perdure.testing import call
from tests.support.processes import wait_until

FINANCE = {"roles": ["finance"]}
ASK_PERSON_CALL = call("ask_person", question="Go on?")


def echo_last_message(request):
    return request.last


def echo_last_result(request):
    return request.results[-1]


def call_once(tool_name, **arguments):
    """Return a script that makes one call, and then answers with its result."""
    return lambda request: request.results[-1] if request.results else call(tool_name, **arguments)


def call_once_per_turn(tool_name, **arguments):
    """Like `call_once`, but ignore the results of the conversation's earlier turns."""
    return lambda request: request.last if request.messages[-1]["role"] == "tool" else call(tool_name, **arguments)


def create_middleware(**methods):
    return type("Rules", (Middleware,), {name: staticmethod(method) for name, method in methods.items()})()


def deny_blocked_accounts(blocked_accounts):
    def before_tool(ctx, call):
        if call.arguments["account"] in blocked_accounts:
            raise Denied("The account is frozen.")

    return create_middleware(before_tool=before_tool)


def create_refund_tool(refunded_orders, **options):
    """Return a write that appends its `order` to `refunded_orders`."""

    async def refund_order(order: str = "A", amount: float = 80):
        refunded_orders.append(order)
        return "refunded"

    return tool(refund_order, **{"name": "refund", **options})


class DeferringBank:
    """Provides the tool `pay`, which defers its result with the invoice as its reference.

    With `effect="once"`, each later attempt has the reference "second", as if it had started another payment.
    """

    def __init__(self, **options):
        self.started_invoices = []
        self.undone_results = []
        self.before_return = None  # an async function that the tool awaits before it returns
        self._is_idempotent = options.get("effect") != "once"
        options = {"effect": "idempotent", "undo": self._reverse_payment, **options}
        self.pay = tool(self._start_payment, name="pay", **options)

    async def _start_payment(self, invoice: str) -> Deferred:
        self.started_invoices.append(invoice)
        if self.before_return:
            await self.before_return()
        is_first_payment = self._is_idempotent or len(self.started_invoices) == 1
        return Deferred(invoice if is_first_payment else "second")

    async def _reverse_payment(self, result):
        self.undone_results.append(result)


call_pay_once = call_once("pay", invoice="ref")


async def list_call_outcomes(harness, task):
    return [(row.status, row.output) for row in await harness.actions(task, "tool")]


async def list_call_statuses(harness, task):
    return [row.status for row in await harness.actions(task, "tool")]


async def wait_for_pending(task, kind):
    async def find_requests():
        return [pending for pending in (await task.status()).pending if pending.kind == kind]

    return (await wait_until(find_requests))[0]


async def wait_for_next_request(task, previous):
    async def find_requests():
        return [pending for pending in (await task.status()).pending if pending.id != previous.id]

    return (await wait_until(find_requests))[0]


async def wait_for_pending_event(task):
    """Read the first pending request from the ledger, because a query could go to a frozen worker."""
    async with aclosing(task.events()) as events:
        return await anext(event.pending async for event in events if event.pending)


async def expire_request(harness, workflow_id, request_id):
    """Send the signal that the request's deadline would send, so that the test need not wait for a timer."""
    response = {"id": request_id, "decision": "reject", "by": "the deadline"}
    await harness.client.temporal.get_workflow_handle(workflow_id).signal("perdure.decided", response)

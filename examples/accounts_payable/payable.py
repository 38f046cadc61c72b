"""Accounts payable for two tenants: read an invoice, match it to an order, get it approved, and pay it once.

`make demo` serves this, submits three invoices, and prints a link to the inbox. To do that by hand:

    perdure dev examples/accounts_payable/payable.py
    python examples/accounts_payable/payable.py        # in another terminal
    perdure token --user kim --role finance --link
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from perdure import Agent, Approval, Client, Deferred, Denied, Middleware, ToolCall, ToolContext, ToolError, tool

APPROVAL_LIMIT = 1000
INVOICE_DIRECTORY = Path(__file__).with_name("invoices")
DAILY_TOKEN_QUOTAS = {"acme": 500_000, "globex": 100_000}


@dataclass(frozen=True)
class Order:
    """A purchase order."""

    supplier: str
    amount: Decimal
    iban: str  # from the supplier's record, and never from an invoice, which anyone can send


ORDERS = {
    ("acme", "PO-1001"): Order("Nordlicht Office Supplies", Decimal("240.50"), "DE02120300000000202051"),
    ("acme", "PO-1002"): Order("Brightside Logistics", Decimal("12400.00"), "NL02ABNA0123456789"),
    ("globex", "PO-1001"): Order("Harbour Print", Decimal("3150.00"), "BE68539007547034"),
}


class Bank:
    """A simulated bank, which accepts a transfer now and confirms it later by a webhook."""

    confirmation_delay_seconds = 5.0

    def __init__(self) -> None:
        self.transfers: dict[str, asyncio.Task[None]] = {}

    def start_transfer(self, tenant: str | None, iban: str, amount: Decimal, key: str) -> str:
        """A second request with the same key is the same transfer."""
        if (reference := f"TR-{key[:10].upper()}") not in self.transfers:
            self.transfers[reference] = asyncio.create_task(self._confirm_transfer(tenant, reference, iban, amount))
        return reference

    async def _confirm_transfer(self, tenant: str | None, reference: str, iban: str, amount: Decimal) -> None:
        await asyncio.sleep(self.confirmation_delay_seconds)
        await on_bank_webhook(tenant, {"reference": reference, "paid": str(amount), "to": iban})


async def on_bank_webhook(tenant: str | None, body: dict[str, str]) -> None:
    """Your web service would call this, once it has checked the bank's signature."""
    client = await Client.connect()
    await client.complete(body["reference"], result=body, tenant=tenant)


async def lifespan() -> AsyncIterator[Bank]:
    """Yield the bank, which the tools get as `ctx.deps`."""
    yield Bank()


def get_purchase_order(ctx: ToolContext, number: str) -> Order | None:
    """Return the order with `number` of the task's tenant."""
    return ORDERS.get((ctx.tenant or "", number))


@tool(effect="read")
def find_order(ctx: ToolContext, order: str) -> dict[str, str]:
    """Look up a purchase order. Use it before you pay an invoice.

    Args:
        order: The order's number, such as PO-1234.
    """
    if not (purchase_order := get_purchase_order(ctx, order)):
        raise ToolError(f"There is no order {order}.")
    return {"supplier": purchase_order.supplier, "amount": str(purchase_order.amount)}


@tool(
    name="pay",
    effect="idempotent",
    once_per=["invoice"],
    approval=lambda amount: amount > APPROVAL_LIMIT and Approval(role="finance", count=2),
    wait=timedelta(days=3),
)
async def pay_invoice(ctx: ToolContext[Bank], invoice: str, order: str, amount: Decimal) -> Deferred:
    """Pay an invoice. Use it once you have found its order.

    Args:
        invoice: The invoice's number.
        order: The number of the order that it is for.
        amount: The invoice's total.
    """
    iban = ORDERS[ctx.tenant or "", order].iban
    return Deferred(ctx.deps.start_transfer(ctx.tenant, iban, amount, key=ctx.idempotency_key))


class OrderMatchMiddleware(Middleware):
    """An invoice can say anything to the model. This rule holds whatever it says, and for an approver's edits too."""

    def before_tool(self, ctx: ToolContext, call: ToolCall) -> None:
        """Deny a payment that exceeds its order, and normalize the invoice number."""
        if call.name != "pay":
            return
        if not (order := get_purchase_order(ctx, call.arguments["order"])):
            raise Denied("There is no such order.")
        if not 0 < call.arguments["amount"] <= order.amount:
            raise Denied(f"The order is for {order.amount}, and no more than that can be paid.")
        # "inv-7 " must not pass for another invoice than "INV-7".
        call.arguments["invoice"] = call.arguments["invoice"].strip().upper()


middleware = [OrderMatchMiddleware()]

clerk = Agent(
    name="clerk",
    description="Checks an invoice against its order, and pays it.",
    instructions=(
        "Look up the invoice's order, then pay the invoice unless its supplier or amount differs. "
        "Use your tools without asking or explaining."
    ),
    tools=[find_order, pay_invoice],
    public=True,
)


async def submit_invoices(client: Client) -> None:
    """Give each tenant its quota, and start a task for each invoice. Doing it again starts none twice."""
    for tenant, tokens in DAILY_TOKEN_QUOTAS.items():
        await client.set_quota(tenant, tokens=tokens, per="day")
        for file in sorted(INVOICE_DIRECTORY.glob(f"{tenant}-*.txt")):
            options = {"tenant": tenant, "user": "sam", "labels": {"source": "mailbox"}}
            task = await client.start("clerk", "Pay this invoice.", id=file.stem, files=[file], **options)
            print("Started", task.id)


async def main() -> None:
    """Submit the invoices."""
    await submit_invoices(await Client.connect())


if __name__ == "__main__":
    asyncio.run(main())

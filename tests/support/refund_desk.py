"""A desk that looks up an order, and refunds it once a person approves."""

import pytest

from perdure import Agent, tool
from perdure.testing import call

REFUND_CALL = call("refund", order_id="ORD-1", amount=140)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def desk(refunds):
    @tool(effect="read")
    async def get_order(order_id: str) -> str:
        """Look up an order."""
        return f"{order_id}: a teapot, 140 EUR, delivered broken"

    @tool(name="refund", effect="idempotent", approval=True)
    async def refund_order(order_id: str, amount: int) -> str:
        """Refund an order."""
        refunds.append(amount)
        return f"Refunded {amount} EUR"

    return Agent(name="desk", tools=[get_order, refund_order])

"""The desk's six tools. The customer is `ctx.user`, which the model can neither see nor set."""

from decimal import Decimal
from typing import Annotated

from pydantic import Field, StringConstraints

from perdure import ToolContext, tool

Address = Annotated[str, StringConstraints(strip_whitespace=True, min_length=5)]
Euros = Annotated[Decimal, Field(gt=0, decimal_places=2)]


def get_order_lock(order_id: str) -> str:
    """A lock's key: two changes of one order never overlap, on any worker."""
    return f"order {order_id}"


@tool(effect="read")
async def get_order(ctx: ToolContext, order_id: str | None = None) -> str:
    """Get an order's status and delivery date. With no order_id, list all orders."""
    return "\n".join(order.describe() for order in await ctx.deps.list_orders(ctx.user, order_id))


@tool(effect="read")
async def track_return(ctx: ToolContext, order_id: str) -> str:
    """Get the status of a return or refund."""
    [order] = await ctx.deps.list_orders(ctx.user, order_id)
    return order.describe_return()


# The shop deduplicates by key, so after a crash these are simply called again.
@tool(effect="idempotent", lock=get_order_lock)
async def change_address(ctx: ToolContext, order_id: str, address: Address) -> str:
    """Change an order's address."""
    return await ctx.deps.update_order(
        ctx.user, order_id, ctx.idempotency_key, lambda order: order.change_address(address)
    )


@tool(effect="idempotent", lock=get_order_lock)
async def cancel_order(ctx: ToolContext, order_id: str) -> str:
    """Cancel an order."""
    return await ctx.deps.update_order(ctx.user, order_id, ctx.idempotency_key, lambda order: order.cancel_order())


@tool(effect="idempotent", lock=get_order_lock)
async def create_return(ctx: ToolContext, order_id: str, reason: str = "") -> str:
    """Start the return of a delivered order."""
    return await ctx.deps.update_order(ctx.user, order_id, ctx.idempotency_key, lambda order: order.open_return(reason))


@tool(effect="idempotent", lock=get_order_lock, approval=lambda amount: amount > 100)
async def refund(ctx: ToolContext, order_id: str, amount: Euros) -> str:
    """Pay back euros for a cancelled or returned order."""
    return await ctx.deps.update_order(ctx.user, order_id, ctx.idempotency_key, lambda order: order.refund(amount))

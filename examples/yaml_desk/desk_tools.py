"""Plain functions. Their tool options are in app.yaml."""

from collections.abc import Iterator

from perdure import ToolContext, ToolError


def lifespan() -> Iterator[dict[str, str]]:
    """Yield the orders' statuses, which the tools get as `ctx.deps`."""
    yield {"A1": "shipped, and due on Friday", "B2": "being packed"}


def get_order(ctx: ToolContext, order_id: str) -> str:
    """Look up an order. Use it when asked where a parcel is.

    Args:
        order_id: The order's number, such as A1.
    """
    if order_id not in ctx.deps:
        raise ToolError(f"There is no order {order_id}.")
    return f"{order_id} is {ctx.deps[order_id]}."


def cancel_order(ctx: ToolContext, order_id: str) -> str:
    """Cancel an order. Use it when the customer no longer wants it.

    Args:
        order_id: The order's number, such as A1.
    """
    if ctx.deps.get(order_id) != "being packed":
        raise ToolError(f"{order_id} cannot be cancelled.")
    ctx.deps[order_id] = "cancelled"
    return f"{order_id} is cancelled."

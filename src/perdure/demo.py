"""The app that `perdure run` uses when given none: a parcel desk with one tool."""

from perdure import Agent, ToolError, tool

ORDERS = {
    "ORD-123456": "ORD-123456 is in Rotterdam and arrives on Thursday.",
    "ORD-654321": "ORD-654321 was delivered to a neighbour in Lyon.",
}


@tool(effect="read")
def get_order(order_id: str) -> str:
    """Look up an order. Use it when asked where a parcel is.

    Args:
        order_id: The order's number.
    """
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


parcels = Agent(
    name="parcels", instructions="You help the customers of a shop. Be brief.", tools=[get_order], public=True
)

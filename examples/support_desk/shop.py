"""The shop's order database, and the rules for changing an order. A rule that is here holds whatever a model asks."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from perdure import ToolError

RETURN_DAYS = 30


class Table(DeclarativeBase):
    """The base class of the shop's tables."""


class Order(Table):
    """An order, and the rules for changing it."""

    __tablename__ = "shop_orders"
    __table_args__ = (sa.CheckConstraint("refunded_cents BETWEEN 0 AND paid_cents"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str]
    item: Mapped[str]
    paid_cents: Mapped[int]
    address: Mapped[str]
    # packing, then cancelled or shipped, then delivered, returning and returned
    status: Mapped[str]
    delivery: Mapped[date]
    return_reason: Mapped[str | None]
    refunded_cents: Mapped[int] = mapped_column(default=0)

    def describe(self) -> str:
        """Return the order's status as a sentence for the customer."""
        state = {
            "packing": f"is being packed, and will arrive at {self.address} on {self.delivery}",
            "shipped": f"has been shipped, and will arrive at {self.address} on {self.delivery}",
            "cancelled": "was cancelled",
        }.get(self.status, f"was delivered to {self.address} on {self.delivery}")
        return_status = f" {self.describe_return()}" if self.status in ("cancelled", "returning", "returned") else ""
        return f"{self.id} ({self.item}, {format_euros(self.paid_cents)}) {state}.{return_status}"

    def describe_return(self) -> str:
        """Return the status of the order's return and refund."""
        if self.refunded_cents:
            return f"{format_euros(self.refunded_cents)} has been refunded for {self.id}."
        if self.status == "returning":
            return f"The return of {self.id} is open. The parcel has not reached us yet."
        if self.status in ("returned", "cancelled"):
            return f"{self.id} is {self.status}. Its refund of {format_euros(self.paid_cents)} has not been paid yet."
        return f"{self.id} has no return and no refund."

    def change_address(self, address: str) -> str:
        """Change the address of an order that has not been shipped."""
        self._require_status("packing", explanation="Its address can be changed only before it is shipped.")
        self.address = address
        return f"{self.id} will be sent to {address}."

    def cancel_order(self) -> str:
        """Cancel an order that has not been shipped."""
        self._require_status("packing", explanation="It can be cancelled only before it is shipped.")
        self.status = "cancelled"
        return self.describe_return()

    def open_return(self, reason: str) -> str:
        """Open a return within `RETURN_DAYS` of delivery."""
        self._require_status("delivered", explanation="A return can be opened once, after delivery.")
        if (age := (get_today() - self.delivery).days) > RETURN_DAYS:
            raise ToolError(f"{self.id} was delivered {age} days ago. Returns close after {RETURN_DAYS} days.")
        self.status = "returning"
        self.return_reason = reason
        return f"The return of {self.id} is open. Send the parcel back with the label that came in it."

    def refund(self, amount: Decimal) -> str:
        """Refund `amount` of a cancelled or returned order, once."""
        # One refund an order, so a large one cannot be paid in parts that each escape approval.
        if self.refunded_cents:
            raise ToolError(f"{self.describe_return()} An order is refunded only once.")
        self._require_status(
            "cancelled", "returned", explanation="It can be refunded once it is cancelled, or is back with us."
        )
        if not 0 < (cents := int(amount * 100)) <= self.paid_cents:
            raise ToolError(
                f"A refund of {self.id} is from 0.01 up to the {format_euros(self.paid_cents)} that was paid."
            )
        self.refunded_cents = cents
        return self.describe_return()

    def _require_status(self, *statuses: str, explanation: str) -> None:
        if self.status not in statuses:
            raise ToolError(f"{self.id} is {self.status}. {explanation}")


class Receipt(Table):
    """A change that was made, under its idempotency key."""

    __tablename__ = "shop_receipts"

    key: Mapped[str] = mapped_column(primary_key=True)
    text: Mapped[str]


class Shop:
    """The shop's database, as the tools use it."""

    def __init__(self, sessions: async_sessionmaker[AsyncSession]) -> None:
        self._sessions = sessions

    async def list_orders(self, customer: str | None, order_id: str | None = None) -> list[Order]:
        """Return the orders of `customer`, or only the one with `order_id`."""
        async with self._sessions() as db:
            return await _find_customer_orders(db, customer, order_id)

    async def update_order(
        self, customer: str | None, order_id: str, key: str, apply_change: Callable[[Order], str]
    ) -> str:
        """The change and its receipt commit together, so a second attempt with the same key only gets the receipt."""
        async with self._sessions.begin() as db:
            if receipt := await db.get(Receipt, key):
                return receipt.text
            [order] = await _find_customer_orders(db, customer, order_id)
            db.add(Receipt(key=key, text=(text := apply_change(order))))
        return text


async def _find_customer_orders(db: AsyncSession, customer: str | None, order_id: str | None) -> list[Order]:
    """The only way to an order. Someone else's looks like one that does not exist."""
    if not customer:
        raise ToolError("The customer is not signed in. Ask them to sign in first.")
    customer_orders = list(await db.scalars(sa.select(Order).filter_by(customer=customer).order_by(Order.id)))
    if matching_orders := [order for order in customer_orders if order_id in (None, order.id)]:
        return matching_orders
    order_ids = ", ".join(order.id for order in customer_orders)
    raise ToolError(
        f"The customer has no order {order_id}, only {order_ids}." if customer_orders else "The customer has no orders."
    )


@asynccontextmanager
async def open_shop(url: str) -> AsyncIterator[Shop]:
    """Connect, and on first use create the tables and some orders."""
    # psycopg's prepared statements do not work behind a connection pooler.
    options = {"prepare_threshold": None} if sa.make_url(url).get_driver_name() == "psycopg" else {}
    engine = create_async_engine(url, connect_args=options)
    try:
        sessions = async_sessionmaker(engine)
        with suppress(IntegrityError):  # they are there already
            async with sessions.begin() as db:
                for table in Table.metadata.sorted_tables:
                    await db.execute(sa.schema.CreateTable(table, if_not_exists=True))
                db.add_all(_create_sample_orders())
        yield Shop(sessions)
    finally:
        await engine.dispose()


def _create_sample_orders() -> list[Order]:
    addresses = {"ann": "12 Canal Street, Utrecht", "wei": "上海市徐汇区桂林路8号"}
    rows = [
        ("ORD-123456", "ann", "Brook kettle", 4900, "shipped", 2),
        ("ORD-100001", "ann", "Pebble grinder", 10000, "packing", 4),
        ("ORD-100002", "ann", "Brook kettle", 4900, "delivered", -5),
        ("ORD-100003", "ann", "Ember espresso machine", 24900, "returned", -12),
        ("ORD-100004", "ann", "Pebble grinder", 10000, "delivered", -60),
        ("ORD-200001", "wei", "Ember espresso machine", 24900, "shipped", 3),
        ("ORD-200002", "wei", "Brook kettle", 4900, "packing", 5),
    ]
    return [
        Order(
            id=number,
            customer=customer,
            item=item,
            paid_cents=cents,
            address=addresses[customer],
            status=status,
            delivery=get_today() + timedelta(days),
        )
        for number, customer, item, cents, status, days in rows
    ]


def get_today() -> date:
    """Return the current date in UTC."""
    return datetime.now(UTC).date()


def format_euros(cents: int) -> str:
    """Format an amount in cents as euros."""
    return f"{cents / 100:.2f} euros"

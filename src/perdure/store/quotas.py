"""Tenant quotas. A call reserves its maximum usage before it starts, and is charged its actual usage afterwards.

If a call's worker dies, its reservation counts as spent, because the provider may have billed all of it.
"""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import sqlalchemy as sa
from cachetools import TTLCache
from sqlalchemy.ext.asyncio import AsyncConnection

from perdure.core.errors import InvalidValueError, QuotaExhaustedError
from perdure.core.payloads.contract import DEFAULT_PRIORITY, check_labels, check_name
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.ownership import OMITTED, Omitted, OwnerFilter
from perdure.store.schema import leases, quotas, reservations
from perdure.store.spending import SpendingFilter, get_spending

Period = Literal["day", "month"]
_UNLEASED_TTL_SECONDS = 90  # the lifetime of a reservation whose process has no lease
_LEASE_GRACE_SECONDS = 5  # a database outage briefly expires every lease
_POLL_INTERVAL_SECONDS = 0.1


class Amount(NamedTuple):
    """A number of tokens and a cost in US dollars."""

    tokens: float = 0
    cost_usd: float = 0

    def fits_within(self, other: Amount) -> bool:
        """Return whether neither the tokens nor the cost exceed those of `other`."""
        return self.tokens <= other.tokens and self.cost_usd <= other.cost_usd


@dataclass(frozen=True)
class Quota:
    """A daily or monthly limit on a tenant's usage, and the usage in the current period."""

    tenant: str | None
    per: Period
    labels: dict[str, str]
    tokens: int | None
    cost_usd: float | None
    spent_tokens: int
    spent_usd: float

    @property
    def key(self) -> str:
        """The primary key, a hash of the tenant, period type and labels."""
        return compute_digest(self.tenant, self.per, self.labels)

    def get_remaining(self, reserved: Amount = Amount()) -> Amount:  # noqa: B008 (immutable)
        """Return the amount that is neither spent nor `reserved`."""
        tokens = math.inf if self.tokens is None else self.tokens - self.spent_tokens - reserved.tokens
        cost = math.inf if self.cost_usd is None else self.cost_usd - self.spent_usd - reserved.cost_usd
        return Amount(max(0, tokens), max(0, cost))


def get_minimum_amount(amounts: Sequence[Amount]) -> Amount:
    """Return the fewest tokens and the lowest cost among `amounts`."""
    return Amount(*(min(values) for values in zip(*amounts, strict=True)))


@dataclass
class Reservation:
    """An active reservation. Set `used_amount` before exiting its block, unless the call was not billed."""

    used_amount: Amount = Amount()  # noqa: RUF009 (immutable)


class QuotaStore:
    """Stores quotas, and reserves and charges usage against them."""

    def __init__(self, database: Database, worker: str | None = None) -> None:
        self._database = database
        self._worker = worker
        self._unlimited_tasks: TTLCache[str, bool] = TTLCache(10_000, 1)
        self._queue_locks: WeakValueDictionary[tuple[tuple[str, ...], int], asyncio.Lock] = WeakValueDictionary()
        self._charge_event = asyncio.Event()
        self._charge_tasks = set[asyncio.Task[None]]()
        now = database.epoch_seconds
        has_lease = sa.exists().where(
            leases.c.worker == reservations.c.worker, leases.c.expires > now - _LEASE_GRACE_SECONDS
        )
        self._is_held = has_lease | (reservations.c.expires > now)
        self._select_quotas = sa.select(
            quotas,
            self._sum_abandoned_reservations(reservations.c.tokens).label("lost_tokens"),
            self._sum_abandoned_reservations(reservations.c.cost_usd).label("lost_usd"),
        )

    async def set_quota(
        self, tenant: str | None, per: Period, labels: dict[str, str], tokens: int | None, cost_usd: float | None
    ) -> None:
        """Set a quota, or delete it if it has no limit. A new quota starts with the ledger's usage for its period."""
        _validate_quota(tenant, per, labels, tokens, cost_usd)
        key = compute_digest(tenant, per, labels)
        limits = {"tokens": tokens, "cost_usd": cost_usd}
        if tokens is None and cost_usd is None:
            await self._database.execute(quotas.delete().where(quotas.c.key == key))
            await self._database.execute(reservations.delete().where(reservations.c.quota == key))
            return
        if await self._database.execute(
            quotas.update().where(quotas.c.key == key).values(limits).returning(quotas.c.key)
        ):
            return
        spending_filter = SpendingFilter(tenant=tenant, labels=labels, since=_get_period_start(per))
        spending = await get_spending(self._database, spending_filter)
        row = {"key": key, "tenant": tenant, "per": per, "labels": labels, "period": _get_period_name(per), **limits}
        insert = self._database.build_insert(quotas).values(
            **row, spent_tokens=spending.tokens, spent_usd=spending.cost_usd
        )
        await self._database.execute(insert.on_conflict_do_update(index_elements=["key"], set_=limits))

    async def list_quotas(self, tenant: str | Omitted | None = OMITTED) -> list[Quota]:
        """Return the quotas, sorted by tenant, labels and period type."""
        query = self._select_quotas.where(*OwnerFilter(tenant=tenant).match_owner(quotas))
        matching_quotas = map(_parse_quota, await self._database.execute(query))
        return sorted(matching_quotas, key=lambda quota: (quota.tenant or "", sorted(quota.labels.items()), quota.per))

    async def list_applicable_quotas(
        self, tenant: str | None, labels: dict[str, str] | None, task: str | None
    ) -> list[Quota]:
        """Return the quotas that a call counts against. An empty result is cached for `task` for one second."""
        if task in self._unlimited_tasks:
            return []
        tenant_quotas = map(
            _parse_quota, await self._database.execute(self._select_quotas.where(quotas.c.tenant == tenant))
        )
        matching_quotas = [quota for quota in tenant_quotas if quota.labels.items() <= (labels or {}).items()]
        if task and not matching_quotas:
            self._unlimited_tasks[task] = True
        return matching_quotas

    @asynccontextmanager
    async def reserve_amount(
        self,
        applicable_quotas: Sequence[Quota],
        compute_amount: Callable[[Amount], Amount],
        priority: int = DEFAULT_PRIORITY,
        call_key: str | None = None,
    ) -> AsyncIterator[Reservation]:
        """Reserve the amount that `compute_amount` returns for the remaining amount, for the duration of the block.

        If only other calls' reservations prevent it, wait for those calls, behind this worker's calls of a higher
        `priority`. `call_key` identifies the reservation for `expire_reservation`.

        Raises:
            QuotaExhaustedError: The amount exceeds what remains of a quota.
        """
        keys = tuple(sorted(quota.key for quota in applicable_quotas))
        call_key = call_key or uuid.uuid4().hex
        reservation = Reservation()
        try:
            async with self._queue_locks.setdefault((keys, priority), asyncio.Lock()):
                while True:
                    self._charge_event.clear()
                    is_first = not any(
                        (queue_lock := self._queue_locks.get((keys, higher_priority))) and queue_lock.locked()
                        for higher_priority in range(1, priority)
                    )
                    if is_first and await self._database.run_in_transaction(
                        lambda connection: self._try_reserve(connection, keys, call_key, compute_amount)
                    ):
                        break
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._charge_event.wait(), _POLL_INTERVAL_SECONDS)
            yield reservation
        finally:
            charge_task = asyncio.create_task(self._charge_usage(keys, call_key, reservation.used_amount))
            self._charge_tasks.add(charge_task)
            charge_task.add_done_callback(self._charge_tasks.discard)
            await asyncio.shield(charge_task)

    async def expire_reservation(self, call_key: str) -> None:
        """Count the reservation `call_key` as spent. If its worker is alive, the actual usage replaces it later."""
        await self._database.execute(
            reservations.update().where(reservations.c.call == call_key).values(worker=None, expires=0)
        )

    def _sum_abandoned_reservations(self, column: sa.Column[Any]) -> sa.ScalarSelect[Any]:
        """Return a subquery that sums `column` over a quota's reservations that are no longer held."""
        total = sa.select(sa.func.coalesce(sa.func.sum(column), 0))
        return total.where(reservations.c.quota == quotas.c.key, ~self._is_held).scalar_subquery()

    async def _try_reserve(
        self,
        connection: AsyncConnection,
        keys: Sequence[str],
        call_key: str,
        compute_amount: Callable[[Amount], Amount],
    ) -> bool:
        await self._lock_quotas(connection, keys)
        current_quotas = [
            _parse_quota(row) for row in await connection.execute(self._select_quotas.where(quotas.c.key.in_(keys)))
        ]
        remaining = get_minimum_amount(
            [Amount(math.inf, math.inf), *(quota.get_remaining() for quota in current_quotas)]
        )
        if not (amount := compute_amount(remaining)).fits_within(remaining):
            raise QuotaExhaustedError("The tenant's quota ran out. `perdure quota` shows it.")
        reserved_query = sa.select(sa.func.sum(reservations.c.tokens), sa.func.sum(reservations.c.cost_usd))
        reserved_query = reserved_query.where(reservations.c.call != call_key, self._is_held)
        for quota in current_quotas:
            tokens, cost = (await connection.execute(reserved_query.where(reservations.c.quota == quota.key))).one()
            if not amount.fits_within(quota.get_remaining(Amount(int(tokens or 0), cost or 0))):
                return False
        row = {
            "call": call_key,
            "tokens": math.ceil(amount.tokens),
            "cost_usd": amount.cost_usd,
            "worker": self._worker,
        }
        insert = self._database.build_insert(reservations).values(
            **row, expires=self._database.epoch_seconds + (0 if self._worker else _UNLEASED_TTL_SECONDS)
        )
        for quota in current_quotas:
            await connection.execute(insert.values(quota=quota.key).on_conflict_do_nothing())
        return True

    async def _charge_usage(self, keys: Sequence[str], call_key: str, used_amount: Amount) -> None:
        async def run_transaction(connection: AsyncConnection) -> None:
            await self._lock_quotas(connection, keys)
            is_for_quotas = reservations.c.quota.in_(keys)
            # Only the transaction that deletes a reservation charges for it, so a retry is idempotent.
            delete = (
                reservations.delete()
                .where(is_for_quotas, reservations.c.call == call_key)
                .returning(reservations.c.quota)
            )
            reserved_keys = (await connection.execute(delete)).scalars().all()
            spent_values = {
                "spent_tokens": quotas.c.spent_tokens + int(used_amount.tokens),
                "spent_usd": quotas.c.spent_usd + used_amount.cost_usd,
            }
            await connection.execute(quotas.update().where(quotas.c.key.in_(reserved_keys)).values(spent_values))

        await self._database.run_in_transaction(run_transaction)
        self._charge_event.set()

    async def _lock_quotas(self, connection: AsyncConnection, keys: Sequence[str]) -> None:
        """Lock the quotas with `keys` for the transaction, and reset each one whose period has ended."""
        query = sa.select(quotas).where(quotas.c.key.in_(keys)).order_by(quotas.c.key).with_for_update()
        for row in (await connection.execute(query)).all():
            if row.period < _get_period_name(row.per):
                new_period = {"period": _get_period_name(row.per), "spent_tokens": 0, "spent_usd": 0}
                await connection.execute(quotas.update().where(quotas.c.key == row.key).values(new_period))
                await connection.execute(reservations.delete().where(reservations.c.quota == row.key, ~self._is_held))


def _parse_quota(row: sa.Row[*tuple[Any, ...]]) -> Quota:
    spent_values = (0, 0.0)
    if row.period >= _get_period_name(row.per):
        spent_values = (row.spent_tokens + int(row.lost_tokens), round(row.spent_usd + row.lost_usd, 12))
    return Quota(row.tenant, row.per, row.labels, row.tokens, row.cost_usd, *spent_values)


def _get_period_start(period_type: Period) -> datetime:
    midnight = get_utc_now().replace(hour=0, minute=0, second=0, microsecond=0)
    return midnight if period_type == "day" else midnight.replace(day=1)


def _get_period_name(period_type: Period) -> str:
    return _get_period_start(period_type).date().isoformat()


def _validate_quota(tenant: str | None, period_type: str, labels: dict[str, str], tokens: Any, cost_usd: Any) -> None:
    check_name("tenant", tenant)
    check_labels(labels)
    if period_type not in ("day", "month"):
        raise InvalidValueError(f'per must be "day" or "month", not {period_type!r}')
    if tokens is not None and not (type(tokens) is int and 0 <= tokens < 2**62):
        raise InvalidValueError(f"tokens must be a whole number of 0 or more, not {tokens!r}")
    if cost_usd is not None and not (type(cost_usd) in (int, float) and 0 <= cost_usd < math.inf):
        raise InvalidValueError(f"cost_usd must be a number of 0 or more, not {cost_usd!r}")

"""Quota reservation and ledger records for calls to a provider's embedding API."""

import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import NamedTuple

from perdure.core.errors import PerdureError
from perdure.core.utils.clock import get_utc_now
from perdure.store.actions import EmbeddingAction
from perdure.store.ledger import Ledger
from perdure.store.quotas import Amount, QuotaStore, Reservation
from perdure.store.tasks import TaskRecord

# The task that the current activity runs for. If it is set, it is charged instead of the `Payer`.
PAYING_TASK: ContextVar[TaskRecord | None] = ContextVar("paying task", default=None)


class Payer(NamedTuple):
    """The tenant and user that are charged for an embedding call made outside a task."""

    tenant: str | None = None
    user: str | None = None


@asynccontextmanager
async def reserve_quota(
    quota_store: QuotaStore,
    embedder_name: str,
    payer: Payer,
    max_tokens: int,
    estimate_cost: Callable[[int], float | None],
) -> AsyncIterator[Reservation]:
    """Reserve `max_tokens`, and their cost, in every quota that applies to the call.

    Raises:
        QuotaExhaustedError: A quota has less than that left.
        PerdureError: A quota limits cost, and the embedder's price is unknown.
    """
    if task := PAYING_TASK.get():
        quotas = await quota_store.list_applicable_quotas(task.tenant, task.labels, task.key)
    else:
        quotas = await quota_store.list_applicable_quotas(payer.tenant, None, None)
    if not quotas:
        yield Reservation()
        return

    max_cost_usd = estimate_cost(max_tokens)
    if max_cost_usd is None and any(quota.cost_usd is not None for quota in quotas):
        raise PerdureError(
            f"Cannot enforce a cost quota, because the price of the embedder {embedder_name} is not known. "
            "Limit tokens instead, or change PERDURE_EMBEDDER."
        )
    amount = Amount(max_tokens, max_cost_usd or 0)
    async with quota_store.reserve_amount(quotas, lambda remaining_amount: amount) as reservation:
        yield reservation


async def record_embedding_call(
    ledger: Ledger, embedder_name: str, payer: Payer, token_count: int, cost_usd: float | None, started_at: datetime
) -> None:
    """Record a completed embedding call in the ledger, under the current task or else under `payer`."""
    task = PAYING_TASK.get()
    owner = task or payer
    action = EmbeddingAction(
        key=uuid.uuid4().hex,  # random, because a retried step is billed again
        task=task.key if task else "",
        root=task.root if task else "",
        path="embed",
        name=embedder_name,
        input={},
        tenant=owner.tenant,
        user=owner.user,
        input_tokens=token_count,
        cost_usd=cost_usd,
        started_at=started_at,
        ended_at=get_utc_now(),
    )
    await ledger.record_action(action)

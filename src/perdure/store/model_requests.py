"""The model requests that have been sent and whose usage is not yet in the ledger."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from perdure.store.database import Database
from perdure.store.schema import model_requests


@dataclass(frozen=True, kw_only=True)
class OpenRequest:
    """One request to a provider. The tokens and cost are what is charged if no worker records its real usage."""

    key: str  # its ledger key, unless its reply becomes the step's result
    task: str
    step: str  # the ledger key of the step
    path: str
    model: str
    purpose: str | None
    partial: bool  # the request was given only a part of the budget
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    worker: str
    sent_at: float  # seconds since 1970


class ModelRequestStore:
    """Tracks the model requests that were sent and are not yet in the ledger."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.build_insert(model_requests).on_conflict_do_nothing()
        has_key = model_requests.c.key == sa.bindparam("request_key")
        self._delete = model_requests.delete().where(has_key).returning(model_requests.c.key)

    async def add_request(self, request: OpenRequest) -> None:
        """Record `request` as sent."""
        await self._database.execute(self._insert, vars(request))

    async def remove_request(self, key: str) -> bool:
        """Remove a request. Returns False if another worker has already removed it."""
        return bool(await self._database.execute(self._delete, {"request_key": key}))

    async def list_for_step(self, step: str) -> list[OpenRequest]:
        """Return the open requests of `step`."""
        return await self._list_requests(model_requests.c.step == step)

    async def list_for_tasks(self, task_keys: Collection[str]) -> list[OpenRequest]:
        """Return the open requests of the tasks with `task_keys`."""
        return await self._list_requests(model_requests.c.task.in_(task_keys))

    async def list_for_worker(self, worker: str) -> list[OpenRequest]:
        """Return the open requests that `worker` sent."""
        return await self._list_requests(model_requests.c.worker == worker)

    async def _list_requests(self, condition: sa.ColumnElement[bool]) -> list[OpenRequest]:
        rows = await self._database.execute(sa.select(model_requests).where(condition))
        return [OpenRequest(**row._asdict()) for row in rows]

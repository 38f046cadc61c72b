"""The connections that a `Client` shares with its task handles, and idempotent task starts."""

import getpass
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import temporalio.client
from temporalio.common import Priority, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from perdure.client import connection
from perdure.client.poller import SharedPoller
from perdure.core.encryption import codec
from perdure.core.encryption.keys import KeyRing
from perdure.core.errors import OutageError, PerdureError
from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.contract import check_input_size
from perdure.core.payloads.names import UNIQUE_ID_MEMO, make_fairness_key
from perdure.core.settings import Settings
from perdure.core.utils.text import format_ui_label, make_preview
from perdure.store.database import Database
from perdure.store.task_ids import TaskIdStore, TaskIdUse

_MAX_IDENTITY_CHARS = 200
_MAX_SUMMARY_CHARS = 300


class ClientSession:
    """Owns a client's Temporal connection, its database access and its event poller."""

    def __init__(self, temporal: temporalio.client.Client, settings: Settings) -> None:
        self.settings = settings
        self.temporal = codec.add_encryption(temporal, KeyRing.from_settings(settings))
        self.poller = SharedPoller(settings)
        self._shared_database: Database | None = None

    @property
    def identity(self) -> str:
        """The login name and Temporal identity of this process, which is recorded if a caller passes no `by`."""
        try:
            return make_preview(f"{getpass.getuser()} ({self.temporal.identity})", _MAX_IDENTITY_CHARS)
        except OSError, KeyError:
            return make_preview(self.temporal.identity, _MAX_IDENTITY_CHARS)

    @asynccontextmanager
    async def open_database(self) -> AsyncIterator[Database]:
        """Yield the shared connection pool if one is open. Otherwise open the existing database for this block."""
        if self._shared_database:
            yield self._shared_database
            return
        async with Database.open_existing(self.settings) as database:
            yield database

    @asynccontextmanager
    async def keep_database_open(self) -> AsyncIterator[None]:
        """Share one connection pool between all `open_database` calls in this block."""
        async with Database.open(self.settings) as database:
            self._shared_database = database
            try:
                yield
            finally:
                self._shared_database = None

    async def start_task(
        self, arguments: list[Any], task_id: str, task_queue: str, *, is_generated_id: bool = False
    ) -> bool:
        """Start an `AgentTask` workflow, unless the database or Temporal already has `task_id`.

        Args:
            arguments: The workflow's arguments. The first is the serialized `TaskInput`.
            task_id: The workflow id.
            task_queue: The task queue.
            is_generated_id: Whether `task_id` is random, and therefore needs no check for an earlier use.

        Returns:
            Whether a new task was started.

        Raises:
            PerdureError: `task_id` belongs to another tenant or user.
        """
        task_input = arguments[0]
        check_input_size(task_input)
        owner = (task_input.get("tenant"), task_input.get("user"))
        earlier_use = None if is_generated_id else await self._find_id_use(task_id)

        with connection.translate_errors(task_id):
            if not earlier_use and await self._start_workflow(arguments, task_id, task_queue, is_generated_id):
                return True
            has_same_owner = earlier_use is None or earlier_use.is_owned_by(*owner)
            if has_same_owner:
                with connection.suppress_not_found():
                    has_same_owner = await connection.get_task_owner(self.temporal, task_id) == owner

        if not has_same_owner:
            raise PerdureError(
                f"The id {task_id!r} belongs to a task of another tenant or user, or to one that this client cannot "
                "read. Ids are shared by the whole namespace, so include the tenant and the user in the id."
            )
        return False

    async def _find_id_use(self, task_id: str) -> TaskIdUse | None:
        """Return an earlier use of `task_id`. If the database is unreachable, the worker rejects duplicates."""
        if not Database.exists(self.settings):
            return None
        with suppress(OutageError):
            async with self.open_database() as database:
                return next(iter(await TaskIdStore(database).list_uses(task_id)), None)
        return None

    async def _start_workflow(self, arguments: list[Any], task_id: str, task_queue: str, is_generated_id: bool) -> bool:
        """Return False if Temporal already has a workflow with `task_id`."""
        task_input = arguments[0]
        summary = None
        if self.settings.previews:
            summary = format_ui_label(build_redacted_preview(task_input["goal"], _MAX_SUMMARY_CHARS))
        try:
            await self.temporal.start_workflow(
                "AgentTask",
                args=arguments,
                id=task_id,
                task_queue=task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=None if is_generated_id else {UNIQUE_ID_MEMO: True},
                priority=Priority(task_input.get("priority"), make_fairness_key(task_input.get("tenant"))),
                static_summary=summary,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

"""Removing all that is kept of a user. Temporal goes first, while the database still says which workflows to remove."""

import re
from asyncio import sleep
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.client.connection import STOPPED_STATUSES, decode_arguments, list_activity_workflows, suppress_not_found
from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import check_name
from perdure.core.payloads.names import (
    FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS,
    HEARTBEAT_TIMEOUT_SECONDS,
    ID_CHARS,
    make_case_id,
    make_derived_id,
    make_post_task_id,
)
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, format_call, make_preview
from perdure.memory.long_term.records import hash_lesson_owner
from perdure.memory.long_term.store import MemoryStore
from perdure.services.local_servers.temporal import find_running_server
from perdure.store import secure_delete
from perdure.store.database import Database
from perdure.store.files import FileOwner, FileStore
from perdure.store.outcome_retention import delete_unclaimable_outcomes
from perdure.store.task_ids import TaskIdStore
from perdure.store.tasks import TaskStore
from perdure.store.user_data import OwnedWorkflow, UserDataStore
from perdure.store.workers import InterruptStore

# A model call can take this long to learn that its task was stopped. Until then it may record its reply.
SETTLE_SECONDS = FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS + 1
_UNNOTICED = timedelta(seconds=HEARTBEAT_TIMEOUT_SECONDS)  # by then, every activity has learnt of such an end
_PREFIXES_A_QUERY = 100
_OUT_OF_REACH = [
    "what model and embedding providers were sent",
    "what tools wrote to other systems, or to your own tables",
    "logs, traces, exports, backups, and Temporal's archive",
]


@dataclass
class Forgotten:
    """How much was removed, and what could not be."""

    stopped: int = 0
    tasks: int = 0
    actions: int = 0
    turns: int = 0
    memories: int = 0
    files: int = 0
    histories: int = 0
    # Calls with side effects that were under way, and that nobody will now settle.
    interrupted: list[str] = field(default_factory=list)
    out_of_reach: list[str] = field(default_factory=lambda: list(_OUT_OF_REACH))


async def forget_user(temporal: Client, settings: Settings, user: str, tenant: str | None) -> Forgotten:
    """Stop a user's workflows, and remove all that is kept of the user. Safe to run again, even after a failure."""
    check_name("user", user or "")
    check_name("tenant", tenant)
    async with Database.open(settings) as database, MemoryStore.open(settings, database=database) as store:
        forgetting = _Forgetting(temporal, database, store, user, tenant)
        server = find_running_server(settings)
        forgetting.own_server = bool(server and server.address == temporal.service_client.config.target_host)
        try:
            return await forgetting.run()
        except RPCError as error:
            raise PerdureError(
                f"Temporal refused while forgetting {user!r}: {error.message}. "
                "Some data is left. Check this client's right to list, terminate and delete, and run it again."
            ) from None


class _Forgetting:
    def __init__(self, temporal: Client, database: Database, store: MemoryStore, user: str, tenant: str | None) -> None:
        self.temporal, self.database, self.store, self.user, self.tenant = temporal, database, store, user, tenant
        self.report = Forgotten()
        self.data = UserDataStore(database, user, tenant)
        self.tasks: dict[str, OwnedWorkflow] = {}
        self.queues: set[str] = set()
        # Is Temporal this home's development server? Then every task queue on it is ours, including that of a `perdure
        # run` whose task never began.
        self.own_server = False
        self.calls_may_go_on = False
        # The ids of workflows that belong to the user whatever their input: members, jobs, cases and activities.
        self.derived: set[str] = set()
        self.runs: set[tuple[str, str]] = set()
        self.deleted: set[tuple[str, str]] = set()

    async def run(self) -> Forgotten:
        self.queues = await self.data.list_task_queues()
        await self._sweep()
        if self.calls_may_go_on:
            await sleep(SETTLE_SECONDS)
            await self._sweep()
        missed = self.report.out_of_reach
        if self.database.object_store:
            missed.append("earlier versions of their files, if the bucket has versioning or soft delete")
        if not await self.store.partitions.indexes.sync_pending_partitions():
            missed.insert(0, "their vectors in Qdrant, which is down; a worker removes them once it is back")
        tenants = await self.data.list_tenants()
        tenants |= {tenant for tenant, user, _ in await self.store.scopes() if user == self.user}
        for tenant in sorted(tenants - {self.tenant}, key=str):
            missed.insert(0, f"the user of this name in {f'the tenant {tenant!r}' if tenant else 'no tenant'}")
        return self.report

    async def _sweep(self) -> None:
        # A workflow may start another just before it is stopped, so look until none is running.
        while await self._stop():
            pass
        for id, run in self.runs - self.deleted:
            execution = WorkflowExecution(workflow_id=id, run_id=run)
            request = DeleteWorkflowExecutionRequest(namespace=self.temporal.namespace, workflow_execution=execution)
            with suppress_not_found():
                await self.temporal.workflow_service.delete_workflow_execution(request)
                self.report.histories += 1
        self.deleted |= self.runs
        await self._erase()

    async def _erase(self) -> None:
        report, ids = self.report, {task.id for task in self.tasks.values()}
        report.interrupted += [
            make_preview(format_call(each.name, each.input)) for each in await self.data.list_unsettled_calls()
        ]
        owner = hash_lesson_owner(self.tenant, self.user)  # a lesson names its owner even once its task is gone
        lessons = await self.store.list(tenant=self.tenant, layers=["lesson"], superseded=True)
        if drawn := [each.id for each in lessons if each.source in ids or each.data.get("owner") == owner]:
            report.memories += await self.store.delete(*drawn, tenant=self.tenant)
        # Delete tasks before memories, because an activity that finds its task gone deletes the memories that it wrote.
        deleted = await self.data.delete_rows()
        await TaskIdStore(self.database).delete_owned(self.tenant, self.user)
        await delete_unclaimable_outcomes(self.database, self.tenant)
        report.tasks += deleted.tasks
        report.actions += deleted.actions
        report.turns += deleted.turns
        report.memories += await self.store.forget(self.user, tenant=self.tenant)
        report.files += await FileStore(self.database).delete_owned(FileOwner(self.tenant, self.user))
        await secure_delete.truncate_wal(self.database)

    async def _stop(self) -> bool:
        """Find every run of the user's, and terminate those that are running. True if any was."""
        stopped = self.report.stopped
        async for id, newest in self._candidates():
            run: str | None = newest
            while run is not None and (id, run) not in self.runs:
                run = await self._claim_run(id, run)
        return self.report.stopped > stopped

    async def _claim_run(self, id: str, run: str) -> str | None:
        """If a run is the user's, note it and terminate it. Returns the id of the run that it continued, if any.

        An empty `run` means the workflow's newest.
        """
        with suppress_not_found():
            described = await self.temporal.get_workflow_handle(id, run_id=run or None).describe()
            if (id, described.run_id) in self.runs:
                return None
            handle = self.temporal.get_workflow_handle(id, run_id=described.run_id)
            first = await anext(aiter(handle.fetch_history_events(page_size=1)))
            started = first.workflow_execution_started_event_attributes
            if not await self._owns(id, started):
                return None
            self.runs.add((id, described.run_id))
            if not described.close_time:
                self.report.stopped += 1
                with suppress_not_found():
                    await handle.terminate(reason="The user is being forgotten.")
            # A member is terminated with its coordinator, and a task may have been terminated by hand just now.
            if not described.close_time or (
                described.status in STOPPED_STATUSES and get_utc_now() - described.close_time < _UNNOTICED
            ):
                self.calls_may_go_on = True
                await InterruptStore(self.database).record_interrupt(id)
            return str(started.continued_execution_run_id) or None
        return None

    async def _owns(self, id: str, started: Any) -> bool:
        """Is this run the user's? Its key or its input decides, since another user's task can have the same id."""
        kind = started.workflow_type.name
        if compute_digest(started.first_execution_run_id) in self.tasks:
            return True
        if id in self.derived:
            return True
        if kind == "AgentCase":
            return False
        # The run belongs to another app, where a user of this name is someone else.
        if started.task_queue.name not in self.queues:
            return False
        given = next(iter(await decode_arguments(self.temporal, started)), None)
        if not isinstance(given, dict):
            return False
        if kind == "AgentTask":
            return (given.get("user"), given.get("tenant")) == (self.user, self.tenant)
        return kind in ("AgentRepair", "AgentFeedback") and given.get("task") in self.tasks

    async def _candidates(self) -> AsyncIterator[tuple[str, str]]:
        """Yield the workflow id and run id of each run that may be the user's.

        Temporal's list of workflows lags, so the ids that the database knows are yielded too, with an empty run id.
        """
        self.tasks |= {task.key: task for task in await self.data.list_workflows()}
        async for listed in list_activity_workflows(self.temporal, await self.data.list_tool_call_keys()):
            self.derived.add(listed.id)
            yield listed.id, listed.run_id
        roots = {key: task.id for key, task in self.tasks.items() if not task.parent}
        self.derived |= {task.id for task in self.tasks.values() if task.parent}
        self.derived |= {each for key, id in roots.items() for each in (make_post_task_id(id, key), make_case_id(id))}
        for id in {*roots.values(), *self.derived, *(make_derived_id(id, "undo") for id in roots.values())}:
            yield id, ""
        prefixes = sorted(set(map(_prefix_query, roots.values())))
        for start in range(0, len(prefixes), _PREFIXES_A_QUERY):
            async for listed in self.temporal.list_workflows(" OR ".join(prefixes[start : start + _PREFIXES_A_QUERY])):
                yield listed.id, listed.run_id
        # A task that waits for a worker, or whose input was refused, is not in the database.
        async for listed in self.temporal.list_workflows(
            "WorkflowType = 'AgentTask' AND ExecutionStatus != 'Completed'"
        ):
            if self.own_server:
                self.queues.add(listed.task_queue)
            if listed.task_queue in self.queues and not await TaskStore(self.database).has_started(listed.id):
                yield listed.id, listed.run_id


def _prefix_query(id: str) -> str:
    """A query for the workflows whose ids begin with a task's: its own runs, its members, its repairs and its feedback.

    Servers differ in how they read escapes, so the prefix stops before the first character that would need one.
    """
    start = re.split(r"""['"\\]""", id[:ID_CHARS])[0]
    return (
        f"WorkflowId STARTS_WITH '{start}'"
        if start
        else "WorkflowType IN ('AgentTask', 'AgentRepair', 'AgentFeedback')"
    )

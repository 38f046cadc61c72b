"""Builds the report of `perdure check`."""

from dataclasses import dataclass, field
from datetime import datetime

from perdure.app.app import App
from perdure.app.definition import Definition
from perdure.client import connection
from perdure.client.check.changes import Advice, AppChange, find_advice, find_changes
from perdure.client.check.in_flight import BrokenTask, find_broken_tasks
from perdure.client.stopped_tasks import record_stopped_if_reachable
from perdure.core.payloads.contract import check_name
from perdure.core.settings import Settings
from perdure.store import deployments
from perdure.store.database import Database
from perdure.store.tasks import TaskStore


@dataclass
class CheckReport:
    """The result of `perdure check`. The field names are the keys of its JSON output."""

    task_queue: str
    database: str
    ok: bool = True
    deployed_at: datetime | None = None
    changes: list[AppChange] = field(default_factory=list)
    in_flight: int = 0
    broken: list[BrokenTask] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)


async def create_report(app: App, task_queue: str | None, *, strict: bool) -> CheckReport:
    """Compare `app` with the last deployment to `task_queue`, and with that queue's running tasks.

    The check fails if a task would break, or if a major change lacks a version bump. With `strict`, it also fails for
    a minor change without a version bump, and for any advice.
    """
    settings = Settings.load()
    check_name("--task-queue", task_queue)
    connection.require_shared_database(settings)
    report = CheckReport(task_queue or settings.task_queue, str(Database(settings).url), advice=list(find_advice(app)))

    if Database.exists(settings):
        async with Database.open(settings) as database:
            deployment = await deployments.get_last_deployment(database, report.task_queue)
            if deployment:
                report.deployed_at = deployment.deployed_at
                report.changes = list(find_changes(deployment.definition, app))
            report.in_flight, report.broken = await _check_running_tasks(
                settings, database, report.task_queue, app, deployment.definition if deployment else None
            )

    has_version_error = any(change.version_fault and (strict or change.level == "major") for change in report.changes)
    report.ok = not (report.broken or has_version_error or (strict and report.advice))
    return report


async def _check_running_tasks(
    settings: Settings, database: Database, task_queue: str, app: App, deployed: Definition | None
) -> tuple[int, list[BrokenTask]]:
    """Return the number of running tasks, and those of them that `app` would break."""
    task_store = TaskStore(database)
    running_tasks = await task_store.list_running_tasks(task_queue)
    broken_tasks = [task async for task in find_broken_tasks(database, running_tasks, app, deployed)]
    if not broken_tasks:
        return len(running_tasks), []

    # A terminated task could not record its end, so confirm with Temporal that the broken tasks are still running.
    broken_ids = {task.task_id for task in broken_tasks}
    await record_stopped_if_reachable(settings, task_store, [task for task in running_tasks if task.id in broken_ids])
    running_tasks = await task_store.list_running_tasks(task_queue)
    running_ids = {task.id for task in running_tasks}
    return len(running_tasks), [task for task in broken_tasks if task.task_id in running_ids]

"""The commands that run a worker: `perdure run`, `dev` and `worker`."""

import asyncio
import gc
import shlex
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import temporalio.client

from perdure.app.app import App
from perdure.app.loading.loader import load_app
from perdure.cli import event_loop, output_files
from perdure.cli.dev_server import serve_dev_http
from perdure.cli.follow import follow_task
from perdure.cli.options import AsJson, Labels, Port, StringList, parse_json_option, parse_labels
from perdure.cli.render import terminal
from perdure.cli.render.terminal import print_line
from perdure.cli.servers import connect_or_start_temporal, find_task_record, is_orphaned_queue, serve_private_queue
from perdure.client import connection, uploads
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.contract import TaskInput, parse_payload
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.worker.health import serve_health

if TYPE_CHECKING:
    from perdure.worker import lifecycle
else:
    lifecycle = lazy.import_lazily("perdure.worker.lifecycle")


def run_task(
    goal: str | None = None,
    /,
    *,
    app: str | None = None,
    agent: str | None = None,
    user: str | None = None,
    tenant: str | None = None,
    conversation: str | None = None,
    permission: StringList = None,
    context: str | None = None,
    label: Labels = None,
    priority: int | None = None,
    file: StringList = None,
    save: Path = output_files.DEFAULT_OUTPUT_DIRECTORY,
    resume: str | None = None,
    json: AsJson = False,
) -> int:
    """Run one task and show it live, starting whatever is missing.

    Args:
        goal: What the agent should do.
        app: A file or module with agents. Without it, a small parcel desk answers.
        agent: Which agent, if the app has several.
        user: For whom the task runs.
        tenant: The user's tenant.
        conversation: The conversation that the task belongs to.
        permission: A permission to grant. Repeat it for more.
        context: A JSON object for the tools, as ctx.context.
        priority: From 1, which goes first, to 5.
        file: A file to attach. Repeat it for more.
        save: The directory for the files that the task makes.
        resume: The id of an interrupted task to pick up, instead of a goal.
    """
    if (goal is None) == (resume is None):
        raise PerdureError('Give a goal or --resume ID, as in: perdure run "Where is my order ORD-123456?"')
    if resume is not None and file:
        raise PerdureError("A task keeps the files that it began with. Leave --file out.")
    uploads.validate_files(file or [])
    owner_fields = {"user": user, "tenant": tenant, "conversation": conversation, "permissions": permission}
    task_fields = {"goal": goal, "agent": agent, **owner_fields, "context": parse_json_option("--context", context)}
    task_fields |= {"labels": parse_labels(label), "priority": priority}
    with terminal.reserve_stdout(json):
        if resume is not None:
            return event_loop.run_command(_resume_task(resume, app, save, as_json=json))
        return event_loop.run_command(_run_task(app or "perdure.demo", task_fields, file, save, as_json=json))


def run_dev_stack(
    app: str = "perdure.demo",
    /,
    *,
    task_queue: str | None = None,
    port: Port = None,
    ui_port: Port = None,
    http_port: Port = None,
) -> None:
    """Serve an app with Temporal, its Web UI, a database and the HTTP API, until Ctrl-C.

    Args:
        app: A file or module with agents.
        task_queue: The queue to serve; by default PERDURE_TASK_QUEUE, or perdure.
        port: Temporal's port; by default 7233, or any free one.
        ui_port: The Web UI's port; by default 8233, or any free one.
        http_port: The port of the HTTP API and its pages; by default 8000, or any free one.
    """
    event_loop.run_command(_run_dev_stack(app, task_queue, port, ui_port, http_port), print_logs=True)


def run_app_worker(app: str, /, *, task_queue: str | None = None) -> None:
    """Serve an app on a Temporal server that is already running. SIGTERM drains it.

    Args:
        app: A file or module with agents.
        task_queue: The queue to serve; by default PERDURE_TASK_QUEUE, or perdure.
    """
    event_loop.run_command(_run_app_worker(app, task_queue), print_logs=True)


async def _run_task(
    source: str, task_fields: dict[str, Any], files: list[str] | None, output_directory: Path, *, as_json: bool
) -> int:
    settings = Settings.load()
    app = load_app(source)
    task_fields["agent"] = app.get_agent(parse_payload(TaskInput, task_fields, "task").agent).name
    id_suffix = uuid.uuid4().hex[:12]
    queue = PRIVATE_QUEUE_PREFIX + id_suffix
    async with (
        # Import the worker while the server starts, since the two take about as long.
        connect_or_start_temporal(settings, while_starting=lambda: lifecycle.run_worker) as servers,
        serve_private_queue(servers.client, app, queue, check_models=True) as worker,
    ):
        task = await servers.client.start(**task_fields, files=files, id=f"task-{id_suffix}", task_queue=queue)
        return await follow_task(servers, task, worker, as_json, output_directory)


async def _resume_task(task_id: str, source: str | None, output_directory: Path, *, as_json: bool) -> int:
    settings = Settings.load()
    record = await find_task_record(settings, task_id)
    async with connect_or_start_temporal(settings) as servers:
        task = servers.client.task(task_id)
        with connection.translate_errors(task_id):
            description = await servers.client.temporal.get_workflow_handle(task_id).describe()
        app = None if description.close_time else source or (record.app if record else None)
        if not (app or description.close_time) and is_orphaned_queue(settings, description.task_queue):
            raise PerdureError(f"Task {task_id!r} never began, so its app is not known. Name it with --app.")
        async with serve_private_queue(servers.client, app, description.task_queue, check_models=True) as worker:
            return await follow_task(servers, task, worker, as_json, output_directory)


async def _run_dev_stack(
    source: str, queue: str | None, port: int | None, ui_port: int | None, http_port: int | None
) -> None:
    settings = Settings.load()
    if not connection.load_connect_config().get("target_host") and "one_queue" not in settings.model_fields_set:
        settings.one_queue = True  # this is the server's only worker
    plugin = lifecycle.PerdurePlugin(source, settings=settings)
    queue = queue or settings.task_queue
    settings.task_queue = queue
    async with (
        connect_or_start_temporal(settings, port=port, ui_port=ui_port) as servers,
        serve_dev_http(plugin.app, servers, http_port) as inbox_url,
    ):
        address = servers.client.temporal.service_client.config.target_host
        example_input = f'{{"agent": "{next(iter(plugin.app.agents))}", "goal": "Hello!"}}'

        def print_endpoints() -> None:
            print_line(("Temporal  ", "bold"), address)
            print_line(("Web UI    ", "bold"), servers.ui_url or "that of your server")
            print_line(("Inbox     ", "bold"), inbox_url)
            print_line(("Agents    ", "bold"), ", ".join(plugin.app.agents))
            command = f"temporal workflow execute --address {address} --type AgentTask"
            if servers.codec_url:
                command += f" --codec-endpoint {servers.codec_url}"
            elif settings.encryption_keys:
                print_line(("Codec     ", "bold"), "this server's Web UI shows payloads only through `perdure codec`")
            print_line(("Try       ", "bold"), f"{command} --task-queue {shlex.quote(queue)} --input '{example_input}'")

        await _run_until_drained(servers.client.temporal, plugin, queue, print_endpoints)


async def _run_app_worker(source: str, queue: str | None) -> None:
    settings = Settings.load()
    plugin = lifecycle.PerdurePlugin(source, settings=settings)
    connection.require_shared_database(settings)
    _require_explicit_model(plugin.app, settings)
    await _run_until_drained(
        await connection.connect_to_temporal(settings), plugin, queue or settings.task_queue, lambda: None
    )


def _require_explicit_model(app: App, settings: Settings) -> None:
    """Refuse to use the default local model, a download of several gigabytes, on a configured Temporal server."""
    if "model" in settings.model_fields_set or not connection.load_connect_config().get("target_host"):
        return
    if agent_names := [agent.name for agent in app.agents.values() if agent.model is None]:
        raise PerdureError(
            f"PERDURE_MODEL is not set, and these agents have no model: {', '.join(agent_names)}. Set it, such as to "
            f"anthropic:NAME or openai:NAME. To download and run a model on this worker, set it to {settings.model}."
        )


async def _run_until_drained(
    client: temporalio.client.Client, plugin: lifecycle.PerdurePlugin, queue: str, on_ready: Callable[[], None]
) -> None:
    async with serve_health(plugin.settings) as health, lifecycle.run_worker(client, plugin, queue) as worker_task:
        lease = plugin.runtime.lease
        metrics = plugin.telemetry.metrics
        health.render_metrics = metrics.render_exposition if metrics else None
        health.threads = plugin.runtime.tool_threads
        health.state = "running"
        health.is_database_available = lambda: lease.is_fresh
        gc.freeze()  # the collector need not walk the imported modules again and again
        log.info("worker running", task_queue=queue, agents=list(plugin.app.agents))
        on_ready()
        with suppress(asyncio.CancelledError):
            await asyncio.shield(worker_task)
        health.state = "draining"
        log.info("worker draining", seconds=plugin.settings.drain_seconds)
    log.info("worker stopped")

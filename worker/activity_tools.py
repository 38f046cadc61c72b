"""Registers and runs the Temporal activities that an app uses as tools."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutType, WorkflowAlreadyStartedError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import WorkerConfig

from perdure.app.app import App
from perdure.app.signature import get_activity_name, is_unbound_method
from perdure.core.errors import ToolError
from perdure.core.payloads.names import make_activity_tool_id
from perdure.core.utils.text import format_ui_label
from perdure.tools.execution.activity_tool import ActivityFailedError, ActivityNotFoundError, ActivityNotStartedError

_DEFAULT_THREAD_COUNT = 100


def register_activity_tools(app: App, config: WorkerConfig) -> None:
    """Add to `config` the app's activity tools that run on this worker's queue and are not registered yet."""
    activities = list(config.get("activities") or ())
    for agent in app.agents.values():
        for tool in agent.function_tools:
            runs_here = tool.declared_options.task_queue in (None, config.get("task_queue"))
            if not tool.activity_name or not runs_here or is_unbound_method(tool.function):
                continue
            if tool.activity_name in map(get_activity_name, activities):
                continue
            activities.append(tool.function)
            if not tool.is_async and not config.get("activity_executor"):
                thread_count = config.get("max_concurrent_activities") or _DEFAULT_THREAD_COUNT
                config["activity_executor"] = ThreadPoolExecutor(thread_count)
    config["activities"] = activities


class TemporalExecutor:
    """Implements `ActivityExecutor` with one `AgentActivity` workflow for each tool call.

    Its methods must be called from inside the activity that executes the tool call.
    """

    async def start_activity(
        self, key: str, name: str, arguments: list[Any], task_queue: str | None, seconds: float
    ) -> None:
        """Start the activity `name` for the call `key`, unless it is already running or has succeeded."""
        activity_info = activity.info()
        with suppress(WorkflowAlreadyStartedError):
            await activity.client().start_workflow(
                "AgentActivity",
                {"key": key, "name": name, "arguments": arguments, "task_queue": task_queue, "seconds": seconds},
                id=make_activity_tool_id(key),
                task_queue=activity_info.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
                static_summary=format_ui_label(f"{name} for {activity_info.workflow_id}", 190),
            )

    async def wait_for_result(self, key: str) -> Any:
        """Return the result of the activity for the call `key`, or raise the tool-level error for its failure."""
        try:
            return await activity.client().get_workflow_handle(make_activity_tool_id(key)).result()
        except WorkflowFailureError as failure:
            raise _convert_failure(failure.cause) from None
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise ActivityNotFoundError from None
            raise


def _convert_failure(failure: BaseException) -> Exception:
    if not isinstance(failure, ActivityError):
        return ActivityFailedError(f"the activity's workflow was stopped: {failure}", has_stopped=False)
    match failure.cause:
        case TemporalTimeoutError(type=TimeoutType.SCHEDULE_TO_START):
            return ActivityNotStartedError(
                f"No worker took the activity {failure.activity_type}. Start one on its task queue."
            )
        case ApplicationError(type="ToolError", message=message):
            return ToolError(message)
        case ApplicationError() as cause:
            return ActivityFailedError(str(cause), has_stopped=True, non_retryable=cause.non_retryable)
    return ActivityFailedError(f"{failure.activity_type}: {failure.cause}", has_stopped=False)

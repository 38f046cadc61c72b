"""The `AgentActivity` workflow: one attempt at a user's activity that serves as a tool."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy


@dataclass
class ActivityCall:
    """The input of `AgentActivity`. `seconds` is the timeout, and `key` is used as the activity id."""

    key: str
    name: str
    arguments: list[Any]
    task_queue: str | None
    seconds: float


@workflow.defn(name="AgentActivity", sandboxed=False, failure_exception_types=[Exception])
class AgentActivity:
    """Runs one attempt of an existing Temporal activity for a tool call."""

    @workflow.run
    async def run(self, call: ActivityCall) -> RawValue:
        """Execute the activity and return its result without decoding it."""
        result: RawValue = await workflow.execute_activity(
            call.name,
            args=call.arguments,
            result_type=RawValue,
            activity_id=call.key,
            task_queue=call.task_queue,
            schedule_to_start_timeout=timedelta(seconds=call.seconds),
            start_to_close_timeout=timedelta(seconds=call.seconds),
            # The tool's effect decides whether there is another attempt.
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return result

"""Starts the workflows through which agents learn: `AgentExperience` and `AgentFeedback`."""

import uuid
from dataclasses import replace
from datetime import timedelta
from typing import Any

import temporalio.client as temporal
from temporalio.common import Priority

from perdure.client import connection, stopped_tasks
from perdure.client.session import ClientSession
from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import Feedback, check_name
from perdure.core.payloads.jobs import FeedbackInput
from perdure.core.payloads.names import make_fairness_key, make_feedback_id
from perdure.core.utils.text import compute_digest
from perdure.store.feedback import record_feedback
from perdure.store.tasks import TaskStore

_MIN_SCHEDULE_INTERVAL = timedelta(minutes=1)
_MAX_SCHEDULE_INTERVAL = timedelta(days=366)


class Experience:
    """Distils an agent's reflections into lessons. Get one from `Client.experience`.

    Args:
        client: A connected Temporal client.
        task_queue: The task queue of the agent's workers.
        agent: The name of the agent.
        tenant: The tenant whose reflections are distilled. If None, each tenant's are distilled separately.
    """

    def __init__(self, client: temporal.Client, task_queue: str, agent: str, tenant: str | None) -> None:
        check_name("agent", agent)
        check_name("tenant", tenant)
        self._client = client
        self._task_queue = task_queue
        self._workflow_input = {"agent": agent, "tenant": tenant}
        self.schedule_id = f"experience-{agent[:64]}-{compute_digest(task_queue, agent, tenant)[:8]}"

    async def distil(self) -> list[dict[str, Any]]:
        """Distil each group of similar tasks that has a new reflection, and wait for the results.

        Returns:
            One item for each group, with the distilled lesson in `way` or the reason for a failure in `fault`.

        Raises:
            PerdureError: The workflow failed.
        """
        workflow_id = f"{self.schedule_id}-{uuid.uuid4().hex[:8]}"
        try:
            with connection.translate_errors(workflow_id):
                results = await self._client.execute_workflow(
                    "AgentExperience", self._workflow_input, id=workflow_id, task_queue=self._task_queue
                )
        except temporal.WorkflowFailureError as failure:
            raise PerdureError(str(getattr(failure.cause, "message", failure.cause))) from None
        return list(results)

    async def schedule(self, every: timedelta) -> None:
        """Create a Temporal Schedule that distils periodically, or change its interval.

        Args:
            every: The interval, from one minute to one year.

        Raises:
            PerdureError: `every` is out of range.
        """
        if not isinstance(every, timedelta) or not _MIN_SCHEDULE_INTERVAL <= every <= _MAX_SCHEDULE_INTERVAL:
            raise PerdureError(f"every must be a timedelta from a minute to a year, not {every}.")
        spec = temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(every)])
        action = temporal.ScheduleActionStartWorkflow(
            "AgentExperience", self._workflow_input, id=self.schedule_id, task_queue=self._task_queue
        )

        def replace_spec(update_input: temporal.ScheduleUpdateInput) -> temporal.ScheduleUpdate:
            return temporal.ScheduleUpdate(replace(update_input.description.schedule, spec=spec))

        with connection.translate_errors(self.schedule_id):
            try:
                await self._client.create_schedule(self.schedule_id, temporal.Schedule(action, spec))
            except temporal.ScheduleAlreadyRunningError:
                await self._client.get_schedule_handle(self.schedule_id).update(replace_spec)

    async def unschedule(self) -> bool:
        """Delete the Schedule.

        Returns:
            False if the Schedule did not exist.
        """
        with connection.translate_errors(self.schedule_id), connection.suppress_not_found():
            await self._client.get_schedule_handle(self.schedule_id).delete()
            return True
        return False


async def submit_feedback(session: ClientSession, task_id: str, feedback: Feedback) -> str | None:
    """Record `feedback`, and start an `AgentFeedback` workflow if a memory or a reflection can use it.

    Returns:
        The id of that workflow, or None if none was started.
    """
    async with session.open_database() as database:
        task_store = TaskStore(database)
        await stopped_tasks.record_if_stopped(session.temporal, task_store, await task_store.require_by_id(task_id))
        task = await task_store.require_by_id(task_id)
        if task.parent:
            raise PerdureError(f"Task {task_id!r} is a member's. Give feedback on the team's task: {task.root_id}")
        if not task.ended_at:
            raise PerdureError(f"Task {task_id!r} has not ended. Steer it instead, or wait for its answer.")
        definition = await task_store.get_pinned_definition(task.definition)
        note = await record_feedback(database, task, feedback)

    agent_specs = definition["agents"]
    updates_memory = task.user and any("memory" in spec for spec in agent_specs.values())
    triggers_reflection = feedback.is_bad and "reflection" in agent_specs.get(task.agent, ())
    if task.trial is not None or not (updates_memory or triggers_reflection):
        return None

    with connection.translate_errors(task_id):
        handle = await session.temporal.start_workflow(
            "AgentFeedback",
            FeedbackInput(task=task.key, note=note.key).to_payload(),
            id=make_feedback_id(task.id, note.key),
            task_queue=task.task_queue,
            priority=Priority(fairness_key=make_fairness_key(task.tenant)),
            static_summary=f"Feedback: {feedback.score:g}",
        )
    return handle.id

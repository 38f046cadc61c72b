"""Resetting a workflow, and reading its histories."""

import uuid

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest


async def reset_workflow_to_start(temporal, workflow_id):
    events = (await temporal.get_workflow_handle(workflow_id).fetch_history()).events
    first_task_event = next(
        event for event in events if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
    )
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id),
            workflow_task_finish_event_id=first_task_event.event_id,
            request_id=uuid.uuid4().hex,
        )
    )


async def fetch_run_histories(temporal, workflow_id):
    """Return the history of each run in a workflow's continue-as-new chain, newest first."""
    histories = []
    run_id = None
    while run_id != "":
        history = await temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
        histories.append(history)
        run_id = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return histories

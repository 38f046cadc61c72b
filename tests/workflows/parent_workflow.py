"""A user-defined workflow that runs a task as its child. The sandbox re-imports this module for each run."""

from temporalio import workflow

from perdure import AgentTask, Budget, TaskInput, TaskResult


@workflow.defn
class TicketWorkflow:
    @workflow.run
    async def run(self, task_queue: str) -> list:
        task_input = TaskInput("Where is ORD-1?", user="u17", budget=Budget(steps=3))
        result = await workflow.execute_child_workflow(AgentTask.run, task_input, task_queue=task_queue)
        return [workflow.unsafe.in_sandbox(), isinstance(result, TaskResult), result.answer, result.usage.steps]

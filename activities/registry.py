"""The list of all activities, each with its handler."""

from collections.abc import Callable
from typing import Any

from perdure.activities import (
    conversations,
    evals,
    human_input,
    member_reports,
    memory,
    model,
    reflection,
    strategy,
    task,
    tools,
)
from perdure.activities.cancellation import RunningActivities, broadcast_cancellation
from perdure.activities.wrapper import ActivityHandler, bind_to_task, define_activity
from perdure.core.payloads import operations
from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.operations import Operation
from perdure.runtime.runtime import Runtime


def create_activities(
    get_runtime: Callable[[], Runtime], running_activities: RunningActivities
) -> list[Callable[..., Any]]:
    """Define every activity. It takes `get_runtime`, because a worker registers activities before it has a runtime."""

    def define_task_activity[In: PayloadModel, Out: PayloadModel](
        operation: Operation[In, Out], handler: ActivityHandler[In, Out]
    ) -> Callable[..., Any]:
        bound_handler = bind_to_task(operation, handler)
        return define_activity(
            operation,
            lambda request: bound_handler(get_runtime(), request),
            running_activities,
            lambda error: get_runtime().telemetry.on_step_failed(operation.name, error),
        )

    def define_unbound_activity[In: PayloadModel, Out: PayloadModel](
        operation: Operation[In, Out], handler: ActivityHandler[In, Out]
    ) -> Callable[..., Any]:
        """Define an activity without `bind_to_task`, because its task may not be in the ledger."""
        return define_activity(operation, lambda request: handler(get_runtime(), request), running_activities)

    return [
        define_task_activity(operations.BEGIN_TASK, task.begin_task),
        define_task_activity(operations.WAIT_UNTIL_ENABLED, task.wait_until_enabled),
        define_task_activity(operations.FINISH_TASK, task.finish_task),
        define_task_activity(operations.INTERRUPT_ACTIVITIES, broadcast_cancellation),
        define_task_activity(operations.CALL_MODEL, model.call_model),
        define_unbound_activity(operations.SETTLE_MODEL_CALL, model.settle_model_call),
        define_task_activity(operations.EXECUTE_TOOL_CALL, tools.execute_tool_call),
        define_task_activity(operations.WAIT_FOR_CALL, tools.wait_for_call),
        define_task_activity(operations.POLL_DEFERRED_CALL, tools.poll_deferred_call),
        define_task_activity(operations.FOLLOW_CALL, tools.follow_call),
        define_task_activity(operations.CHECK_EDIT, tools.check_edit),
        define_task_activity(operations.LIST_SIDE_EFFECTS, tools.list_side_effects),
        define_task_activity(operations.RECORD_PENDING, human_input.record_pending_request),
        define_task_activity(operations.NOTIFY_PENDING, human_input.call_on_pending_hook),
        define_task_activity(operations.RECORD_NOTE, strategy.record_note),
        define_task_activity(operations.RECORD_BRANCH_DECISION, strategy.record_branch_decision),
        define_task_activity(operations.CALL_STRATEGY_METHOD, strategy.call_strategy_method),
        define_task_activity(operations.CHECK_ANSWER, strategy.check_answer),
        define_task_activity(operations.COLLECT_MEMBER_REPORT, member_reports.collect_member_report),
        define_task_activity(operations.TAKE_TURN, conversations.start_turn),
        define_task_activity(operations.PAUSE_TURN, conversations.pause_turn),
        define_task_activity(operations.SUMMARIZE_TURNS, conversations.summarise_turns),
        define_task_activity(operations.STORE_EPISODE, memory.remember_task),
        define_task_activity(operations.STORE_FACT, memory.store_fact),
        define_task_activity(operations.APPLY_FEEDBACK, reflection.process_feedback),
        define_task_activity(operations.LEARN_LESSON, reflection.store_lesson),
        define_task_activity(operations.GROUP_REFLECTIONS, reflection.gather_reflections),
        define_task_activity(operations.STORE_DISTILLED_LESSON, reflection.store_experience),
        define_unbound_activity(operations.OPEN_EVALUATION, evals.open_evaluation),
        define_unbound_activity(operations.SET_UP_CASE, evals.set_up_case),
        define_unbound_activity(operations.GRADE_TASK, evals.grade_task),
        define_unbound_activity(operations.CLOSE_EVALUATION, evals.close_evaluation),
    ]

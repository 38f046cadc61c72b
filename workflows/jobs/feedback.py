"""The `AgentFeedback` workflow: a person's feedback goes into the task's episode, and bad feedback is reflected on."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from perdure.core.payloads.jobs import FeedbackInput
from perdure.core.payloads.operations import APPLY_FEEDBACK
from perdure.core.payloads.task import describe_exhausted_limit
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import get_failure_reason, schedule
from perdure.workflows.engine.state import TaskState, TranscriptState
from perdure.workflows.jobs.post_task import JOBS, build_job_settings
from perdure.workflows.jobs.reflection import review_task


@workflow.defn(name="AgentFeedback", sandboxed=False, failure_exception_types=[ValueError])
class AgentFeedback:
    """Applies feedback to a finished task."""

    @workflow.run
    async def run(self, request: Any) -> dict[str, str]:
        """Apply a `FeedbackInput`. Return the reason if the work did not finish, as `AgentAfterwards` does."""
        versioning.record_format_marker()
        feedback = FeedbackInput.model_validate(request)
        try:
            feedback_result = await schedule(APPLY_FEEDBACK, feedback, "Take in the feedback")
            if feedback_result.settings:
                # The jobs after the answer have already spent their extra steps.
                settings = build_job_settings(
                    feedback_result.settings, [*JOBS, "reflect"], feedback_result.requested_budget
                )
                engine = Engine(TaskState(key=feedback.task, settings=settings, usage=feedback_result.usage))
                engine.heading = "**Reflection on feedback**"
                await review_task(
                    engine,
                    TranscriptState(path="feedback."),
                    feedback_result.outcome,
                    [feedback_result.comment_key] if feedback_result.comment_key else [],
                )
        except BudgetExhaustedError as limit:
            return {"feedback": describe_exhausted_limit(limit.name)}
        except FailureError as error:
            return {"feedback": get_failure_reason(error)}
        return {}

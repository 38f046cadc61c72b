"""The state, budget and deadline that all parts of the engine share, and the method that runs a step's activity."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from temporalio import workflow
from temporalio.common import Priority

from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.operations import Operation
from perdure.core.payloads.steps import QueueableResult, make_step_key
from perdure.core.utils.text import format_ui_label
from perdure.workflows.engine.budget import BudgetTracker, Share
from perdure.workflows.engine.scheduling import SuspendError, schedule, signal
from perdure.workflows.engine.state import TaskState, TranscriptState
from perdure.workflows.engine.turn_queue import TurnQueue


class TaskContext:
    """The base of `Engine`: the task's state, budget, deadline and Web UI details."""

    def __init__(self, task: TaskState) -> None:
        self.task = task
        self.budget = BudgetTracker(task.settings.budget, task.usage)
        self.queue = TurnQueue()
        # For the Web UI: `heading` is the first line of the current details, and `latest` the newest reply or result.
        self.heading = ""
        self.latest = ""
        self.task_queue: str | None = None  # for its activities, if that is not the workflow's own
        self._has_run_a_step = False
        self._signals: list[asyncio.Task[None]] = []

    @property
    def options(self) -> dict[str, Any]:
        """The strategy's options, as the task pinned them."""
        return self.task.settings.options

    @property
    def reflexion_rubric(self) -> str | None:
        """The rubric that `reflexion` judges answers by. None for other strategies, and for an agent with checks."""
        settings = self.task.settings
        return None if settings.has_check_functions or settings.judges else self.options.get("rubric")

    @property
    def checks_answers(self) -> bool:
        """Whether this task's answer must pass a check, a judge or an output type."""
        settings = self.task.settings
        has_own_rules = settings.has_check_functions or settings.judges or settings.has_output_type
        return bool(has_own_rules or settings.inherited_rules or self.reflexion_rubric is not None)

    @property
    def coordinator_checks_answers(self) -> bool:
        """Whether an ancestor task checks the answers that come from this one."""
        return self.task.link is not None and self.task.link.withheld

    @property
    def withholds_text(self) -> bool:
        """Whether the text of model calls is kept from watchers, since this task or one above it checks answers."""
        return self.checks_answers or self.coordinator_checks_answers

    def checkpoint(self) -> None:
        """Continue as new from here if the history is long. The strategy is then entered again, with its state."""
        info = workflow.info()
        limit = self.task.settings.history_events
        if self._has_run_a_step and (info.is_continue_as_new_suggested() or info.get_current_history_length() >= limit):
            raise SuspendError

    @contextmanager
    def reserve_for_answer(self, steps: int = 1) -> Iterator[None]:
        """Keep the work inside from spending what an answer needs: `steps`, and a fifth of the tokens and cost."""
        budget = self.budget.limits
        remaining = self.budget.remaining
        tokens = budget.tokens and min(budget.tokens // 5, remaining.tokens or 0)
        with self.budget.reserve(
            Share(steps, tokens, budget.cost_usd and min(budget.cost_usd / 5, remaining.cost_usd or 0))
        ):
            yield

    def get_unseen_steering(self, transcript: TranscriptState) -> list[str]:
        """The steering messages that the transcript's model has not been shown yet."""
        return self.task.steering[
            max(0, len(self.task.steering) - (self.task.steering_count - transcript.steering_offset)) :
        ]

    @property
    def seconds_left(self) -> float | None:
        """The seconds until the deadline, or None if there is no deadline."""
        return None if self.task.deadline is None else self.task.deadline - workflow.time()

    @property
    def available_seconds(self) -> float | None:
        """The seconds that are left once enough is set aside for a last model call. None if there is no deadline."""
        if (remaining := self.seconds_left) is None:
            return None
        margin = min((self.task.settings.budget.seconds or 0) / 10, 5)
        return max(0.01, remaining - 1.5 * self.task.max_model_call_seconds - margin)

    @property
    def is_near_deadline(self) -> bool:
        """Whether the remaining time allows only the final model call."""
        available_seconds = self.available_seconds
        return available_seconds is not None and available_seconds <= self.task.max_model_call_seconds + 0.05

    def build_preview(self, text: str, limit: int = 200) -> str:
        """Return the first `limit` characters of `text` with secrets redacted, or "" if previews are disabled."""
        return build_redacted_preview(text, limit) if self.task.settings.previews else ""

    def format_summary(self, label: str, text: str | None, limit: int = 1000) -> str:
        """A summary for the Web UI: `label`, followed by a preview of `text` if there is one."""
        return f"{label}: {preview}" if (preview := self.build_preview(text or "", limit)) else label

    def show_details(self, current_activity: str) -> None:
        """Set the current details in the Web UI."""
        spent = self.budget.spent
        budget = self.budget.limits
        cost = f", ${spent.cost_usd:.4f}" if spent.cost_usd else ""
        tokens = spent.input_tokens + spent.output_tokens
        usage_text = f"{spent.steps} of {budget.steps} steps, {spent.tool_calls} tool calls, {tokens} tokens{cost}"
        line_format = "{id} ({status}): {task}" if self.task.settings.previews else "{id} ({status})"
        plan = "".join(_format_plan_line(line_format.format(**step)) for step in self.task.plan[:60])
        details = f"{self.heading}\n\n**Used:** {usage_text}\n\n**Now:** {format_ui_label(current_activity, 1000)}"
        workflow.set_current_details(f"{details}\n\n**Plan:**\n{plan}" if plan else details)

    def get_priority(self, rank: int | None = None) -> Priority:
        """Return the priority of an activity or a child workflow.

        The fairness key identifies the tenant, so that tenants share a busy task queue. A fairness key that the
        workflow was started with is inherited instead. The task's own priority overrides `rank`.
        """
        settings = self.task.settings
        return Priority(
            settings.priority or rank, None if workflow.info().priority.fairness_key else settings.fairness_key
        )

    def build_step(self, path: str, *inputs: object) -> dict[str, Any]:
        """Return the fields of the `Step` at `path`. Its ledger key is derived from `path` and `inputs`."""
        run_suffix = "" if self.task.rerun else workflow.info().run_id[-8:]
        identity = {"task": self.task.key, "key": make_step_key(self.task.key, path, *inputs), "path": path}
        return {**identity, "first_run_suffix": run_suffix, "requires_turn": self.task.settings.takes_turns}

    async def run[In: PayloadModel, Out: PayloadModel](
        self, operation: Operation[In, Out], request: In, summary: str, **options: Any
    ) -> Out:
        """Run an activity of this task, and show it in the Web UI.

        If another turn of the conversation goes first, sleep until woken and then run the activity again.
        """
        self._has_run_a_step = True
        options = {"task_queue": self.task_queue} | options
        with self.queue.track_step():
            while True:
                wake_count = self.queue.wake_count
                self.show_details(summary)
                result = await schedule(operation, request, summary, priority=self.get_priority(), **options)
                if not (isinstance(result, QueueableResult) and result.queued):
                    return result
                self.show_details("Queued behind another turn of the conversation")
                seconds = await self.queue.sleep(wake_count)
                if self.task.deadline is not None:  # the wait does not count against the budget's seconds
                    self.task.deadline += seconds

    def send_signal(self, workflow_id: str, name: str, argument: Any) -> None:
        """Send a signal in the background, for a handler that cannot await it."""
        self._signals = [task for task in self._signals if not task.done()]
        self._signals.append(asyncio.create_task(signal(workflow_id, name, argument)))


@lru_cache(1000)
def _format_plan_line(line: str) -> str:
    """A plan's line for the Web UI. Cached, because the plan is shown again at each step."""
    return f"\n- {format_ui_label(build_redacted_preview(line, 150), 150)}"

"""The context that traces and metrics share: the current activity's task and step, and the labels of ledger rows."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime

from perdure.core.masking.redaction import Redactor, get_redactor
from perdure.core.payloads.steps import Step
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.observer import Retrieval
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, CallAction, ModelAction
from perdure.tools import catalog


@dataclass
class ActivityScope:
    """The task and the step for which an activity runs.

    Attributes:
        task: The task, which may be a team member.
        step: The activity's request, if the activity is a step.
        conversation: The conversation of the root task.
        is_traced: Whether the sampler selected the task's trace.
        started_at: When the activity started.
        retrievals: The latest search of each source. A search is exported together with the ledger row that it led to,
            so a retry of the activity does not export it again.
    """

    task: RunningTask
    step: Step | None = None
    conversation: str | None = None
    is_traced: bool = False
    started_at: datetime = field(default_factory=get_utc_now)
    retrievals: dict[str, Retrieval] = field(default_factory=dict)

    @property
    def redactor(self) -> Redactor:
        """The redactor that includes the agent's own masking patterns."""
        return get_redactor(*self.task.masking.patterns.items())


CURRENT_SCOPE: ContextVar[ActivityScope | None] = ContextVar("perdure.scope", default=None)


def get_action_label(task: RunningTask, action: Action) -> str:
    """Return the action's name, or "unknown" for an undeclared tool, so that a model cannot create new label values."""
    if isinstance(action, CallAction) and not catalog.get_pinned_spec(task, action.name):
        return "unknown"
    return action.name


def get_error_label(action: Action) -> str | None:
    """Return the kind of error with which `action` ended, or None if it had none."""
    if isinstance(action, ModelAction):
        return None if action.fault in ("declined", "unfinished") else action.fault
    if action.error:
        return action.error
    return "failed" if action.status == "failed" else None

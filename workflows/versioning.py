"""Every place where a run that an earlier release began must take another path, as one named predicate each.

Temporal replays a run's history against today's code, so the run must schedule what its release scheduled. Each format
has one patch marker, which a run records when it starts. Format 1 is release 0.1.0, 2 is 0.2.0, and 3 is 0.3.0.
"""

from temporalio import workflow


def record_format_marker() -> None:
    """Fix the format of this run. Call it first, so that a run never changes format halfway."""
    _is_format_3()


def _is_format_2_or_later() -> bool:
    return _is_format_3() or workflow.patched("format-2")


def _is_format_3() -> bool:
    return workflow.patched("format-3")


# Changes of format 2.


def interrupts_cancelled_activities() -> bool:
    """A cancelled activity's worker is notified at once, so activities can have a long heartbeat timeout."""
    return _is_format_2_or_later()


def shields_signals_from_cancellation() -> bool:
    """A cancellation that arrives while a signal is being sent is raised afterwards."""
    return _is_format_2_or_later()


def handles_signals_before_updates() -> bool:
    """The `respond` update yields to the signals of the same workflow task."""
    return _is_format_2_or_later()


def queues_conversation_turns() -> bool:
    """`Begin` has `sent_at`, which orders the turns of a conversation."""
    return _is_format_2_or_later()


def reports_idle_members() -> bool:
    """A member signals its coordinator when it becomes idle."""
    return _is_format_2_or_later()


def reports_blocked_calls() -> bool:
    """A tool call that this worker cannot run returns that reason before it waits."""
    return _is_format_2_or_later()


def runs_reads_with_model_call() -> bool:
    """The activity of a model call also runs the reply's quick reads."""
    return _is_format_2_or_later()


def counts_failed_model_call_usage() -> bool:
    """The usage of a failed model call counts against the budget."""
    return _is_format_2_or_later()


def counts_retried_member_usage_once() -> bool:
    """The usage of a member's first attempt is subtracted when its second attempt reports it again."""
    return _is_format_2_or_later()


def looks_up_anonymous_responder() -> bool:
    """A response without `by` is recorded by an ordinary activity, which reads the sender from the history."""
    return _is_format_2_or_later()


def gives_jobs_free_steps() -> bool:
    """A job after the answer has steps that do not count against the task's budget."""
    return _is_format_2_or_later()


def falls_back_to_offered_strategy() -> bool:
    """If `auto` has no budget to choose, it uses `react` only if `react` is among its options."""
    return _is_format_2_or_later()


def detects_call_cycles() -> bool:
    """`react` detects a repeating sequence of calls."""
    return _is_format_2_or_later()


def compares_plan_dependencies() -> bool:
    """A plan's fingerprint includes the dependencies of its steps."""
    return _is_format_2_or_later()


def shows_member_confidences() -> bool:
    """The prompt that merges the members' results has their confidences."""
    return _is_format_2_or_later()


def reads_repeating_accepts() -> bool:
    """A supervisor's repeated assignments accept the results only if its `Directions` say so."""
    return _is_format_2_or_later()


def orders_reports_by_end_time() -> bool:
    """A supervisor orders its members' reports by the end time in the ledger."""
    return _is_format_2_or_later()


# Changes of format 3.


def rechecks_plan_approval() -> bool:
    """A plan's approval rule is evaluated again after the plan has been approved."""
    return _is_format_3()


def retains_awaited_decisions() -> bool:
    """A decision is not evicted from `TaskState.decided` before the branch that waits for it has read it."""
    return _is_format_3()


def starts_calls_in_sliding_window() -> bool:
    """A tool call starts when a slot is free, instead of in batches that each wait for the whole previous batch."""
    return _is_format_3()


def checks_every_answer() -> bool:
    """An answer is checked whatever the task's status, and against the output type if no model call validated it."""
    return _is_format_3()


def rejects_missing_verdicts() -> bool:
    """An answer, a step or a plan fails if its judge returns no valid verdict."""
    return _is_format_3()


def reviews_plans_without_replans() -> bool:
    """A plan with `adapt` is still reviewed after `replans` is used up."""
    return _is_format_3()


def reports_unaccepted_results() -> bool:
    """A supervisor that did not accept a result marks it in the prompt for the answer, and ends as exhausted."""
    return _is_format_3()


def settles_interrupted_model_calls() -> bool:
    """A cancelled model call is awaited, and its usage is then read from the ledger."""
    return _is_format_3()


def extends_member_budgets() -> bool:
    """A member that has used its share of the budget requests more from its coordinator."""
    return _is_format_3()


def waits_for_disabled_agent() -> bool:
    """A root task whose agent is disabled waits until the agent is enabled."""
    return _is_format_3()


def reuses_recorded_calls_without_budget() -> bool:
    """A model call with no step left is still scheduled, and returns its reply if the ledger has one."""
    return _is_format_3()


def records_branch_decisions() -> bool:
    """A decision that depends on the order of parallel branches is recorded, so that a rerun repeats it."""
    return _is_format_3()


def checks_start_limits() -> bool:
    """A task that a plain Temporal client starts is refused if its id is too long or its context too deep."""
    return _is_format_3()

"""Permanent names, and the ids of the workflows that belong to a task."""

import re
from urllib.parse import quote

from perdure.core.payloads.contract import MAX_NAME_CHARS
from perdure.core.utils.text import compute_digest

STEP_REFERENCE = re.compile(r"\$([\w-]+)((?:\.[\w-]+)*)")
ACTION_REFERENCE = re.compile(r"\[action (\w+)\]")  # as `make_action_reference` writes it
ASK_COORDINATOR = "ask_coordinator"
# The work that can follow a task's answer. The paths of a job's steps begin with its name.
JOBS = ("summarise", "remember", "reflect", "grade", "feedback")
PURPOSE_HEADER = "Perdure-Purpose"
WAKE_SIGNAL = "perdure.wake"  # the signal to a queued turn
SETTLED_SIGNAL = "perdure.settled"  # the signal to a task whose deferred call has an outcome
UNIQUE_ID_MEMO = "perdure.unique_id"  # marks a workflow that must not begin if an earlier task had its id
LATE_OUTCOME = "late"  # starts the path of a wait for a write that its task no longer waits for
# Temporal Cloud bills each heartbeat, so the timeout is only a backstop. `worker/takeover.py` finds dead workers.
HEARTBEAT_TIMEOUT_SECONDS = 60
FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS = 8
ID_CHARS = 160  # how much of a task's id is kept in the id of a related workflow
# Values of `decided_by` that stand for Perdure itself. They are stored, so they are as permanent as a status.
# The first four mark a call that was given a result instead of being run.
DECIDED_BY_STAND_IN = "a stand-in"
DECIDED_BY_FORK = "the fork"
DECIDED_BY_EARLIER_ATTEMPT = "an earlier attempt"
DECIDED_BY_EQUAL_CALL = "an equal call"  # the call repeats a write that is in effect
NOTICE_SIGNAL = "perdure.notice"  # the signal with a message for the model that is not the user's
DECIDED_BY_DEADLINE = "the deadline"  # who rejected a request that nobody answered in time
DECIDED_BY_LATER_TURN = "a later turn"  # who rejected a request that the model withdrew
DECIDED_BY_RESULT = "the call's own result"  # a completion ended the wait for a deferred call
DECIDED_BY_POLL = "the tool's poll"  # the tool's `poll` hook ended that wait
CHANGED_BY_MIDDLEWARE = "middleware"  # what changed a call's arguments, if no person did
IGNORED = "ignored"  # the note of a deferred call's outcome that does not count
QUOTA_LIMIT = "quota"  # among the names of limits, that of any quota
PART_HIDDEN_NOTICE = "Part of this is hidden here; `perdure watch` shows it whole."
# The names of the notes that record what became of an answer that had to pass checks.
RELEASED = "released"
WITHHELD = "withheld"
SHORT_ID_CHARS = 10  # how many characters of a key people and models are shown
# Each task of `perdure run` has a queue of its own, so that a laptop never takes production's tasks.
PRIVATE_QUEUE_PREFIX = "perdure-run-"
# An evaluation's id is this prefix and this many hex digits. The id of each of its runs adds "/CASE.REPEAT".
EVALUATION_PREFIX = "eval-"
EVALUATION_DIGITS = 12


def make_transfer_tool_name(agent: str) -> str:
    """Return the name of the tool that transfers a request to `agent`."""
    return f"transfer_to_{agent}"


def make_pending_id(call: str, kind: str, owner: str | None) -> str:
    """Return the id of a call's pending request. `owner` changes with each attempt and each round of approval."""
    return compute_digest(call, kind, owner)[:12]


def make_inbox_path(task_id: str, pending_id: str) -> str:
    """Return the URL path of a pending request's page."""
    return f"/inbox/{quote(task_id, safe='')}/{pending_id}"


def make_action_reference(key: str) -> str:
    """Return the placeholder for an action's text in Temporal's history, for when previews are off."""
    return f"[action {key[:SHORT_ID_CHARS]}]"


def make_fairness_key(tenant: str | None) -> str | None:
    """Return a tenant's fairness key: a hash, because Temporal allows only 64 bytes and stores them unencrypted."""
    return compute_digest(tenant)[:16] if tenant else None


def make_post_task_id(task_id: str, key: str) -> str:
    """Return the id of the workflow that runs the jobs after a task's answer."""
    return f"{task_id[:ID_CHARS]}/afterwards-{key[:8]}"


def make_feedback_id(task_id: str, note: str) -> str:
    """Return the id of the workflow that processes the feedback with the key `note`."""
    return f"{task_id[:ID_CHARS]}/feedback-{note[:8]}"


def make_derived_id(task_id: str, suffix: str) -> str:
    """Return the id of a workflow that belongs to a task, within the 255 characters that Temporal allows."""
    workflow_id = f"{task_id}/{suffix}"
    return (
        workflow_id
        if len(workflow_id) <= MAX_NAME_CHARS
        else f"{task_id[:ID_CHARS]}-{compute_digest(task_id)[:12]}/{suffix}"
    )


def make_late_outcome_id(root_id: str, call: str) -> str:
    """Return the id of the workflow that awaits the outcome of the write `call` after its task has ended."""
    return make_derived_id(root_id, f"{LATE_OUTCOME}-{call[:SHORT_ID_CHARS]}")


def make_activity_tool_id(key: str) -> str:
    """Return the id of the workflow that runs a user's activity for the tool call `key`."""
    return f"perdure-activity-{key}"


def make_case_id(task_id: str) -> str:
    """Return the id of the workflow that starts and grades an evaluation case's task."""
    return make_derived_id(task_id, "case")

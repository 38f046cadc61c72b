"""Creates a regression case from a recorded run, with the same input, tool results and expected outcome."""

from typing import Any

from perdure.core.errors import PerdureError
from perdure.core.masking.placeholders import PlaceholderMasker, strip_tags
from perdure.core.prompts import render_prompt
from perdure.core.settings import Settings
from perdure.core.utils.text import make_preview, to_text
from perdure.evals.cases import MAX_TURNS
from perdure.evals.evaluation import is_evaluation
from perdure.evals.task_run import TaskRun
from perdure.memory.conversations.lookup import resolve_conversation
from perdure.store.conversations import Conversation
from perdure.store.database import Database
from perdure.store.placeholders import PlaceholderStore
from perdure.store.tasks import TaskStore

_MASKED_FIELDS = {"goal", "context", "tools", "results", "reference", "answer", "rubric"}
_EXPECTATION_FIELDS = ("status", "steps", "tools", "optional_tools")
_SUCCESS_STATUSES = ("succeeded", "undone")


async def load_recorded_turns(
    settings: Settings, run_id: str, *, whole_conversation: bool = False
) -> list[dict[str, Any]]:
    """Return the `Case` fields for the task with `run_id`, or for each turn of the conversation with that id.

    With `whole_conversation`, a task id selects that task's conversation.

    Raises:
        PerdureError: The run does not exist, has not ended, or is not an agent's root task.
    """
    if not Database.exists(settings):
        raise PerdureError(
            f"There is no database here to find the run {run_id!r} in. Set PERDURE_HOME or PERDURE_DATABASE_URL."
        )
    async with Database.open(settings) as database:
        if conversation := await resolve_conversation(database, run_id, follow_task=whole_conversation):
            return await _load_conversation_cases(database, conversation, run_id)
        return [await _load_task_case(database, run_id)]


async def _load_conversation_cases(
    database: Database, conversation: Conversation, case_name: str
) -> list[dict[str, Any]]:
    turn_keys = []
    for turn in await conversation.list_turns():
        # A message that joined another turn was steering, which a case cannot express.
        is_steering = turn.joined and not turn.active_at
        if not turn.state and not is_steering and turn.status != "cancelled":
            turn_keys.append(turn.key)
    if not 0 < len(turn_keys) <= MAX_TURNS:
        raise PerdureError(
            f"A case needs 1 to {MAX_TURNS} turns that ran to their end. {case_name!r} has {len(turn_keys)}."
        )

    runs = await TaskRun.load_many(database, turn_keys)
    turn_cases = [await _create_masked_case(database, runs[key]) for key in turn_keys if key in runs]
    # The conversation id is dropped, or a saved case would see the recorded turns in addition to its own.
    return [
        fields | {"name": case_name, "conversation": None, "turn": turn_number}
        for turn_number, fields in enumerate(turn_cases, 1)
    ]


async def _load_task_case(database: Database, task_id: str) -> dict[str, Any]:
    task = await TaskStore(database).require_by_id(task_id)
    if task.parent:
        raise PerdureError(f"Task {task_id!r} is a member's. Give its whole team's: {task.root_id}")
    if task.status in ("running", "cancelled") or is_evaluation(task):
        description = "an evaluation" if is_evaluation(task) else task.status
        raise PerdureError(f"Task {task_id!r} is {description}. A case needs an agent's task that ran to its end.")
    runs = await TaskRun.load_many(database, [task.key])
    return await _create_masked_case(database, runs[task.key])


async def _create_masked_case(database: Database, run: TaskRun) -> dict[str, Any]:
    """Return the case's fields with each secret replaced by a label, because cases are written to files and history."""
    task = run.task
    patterns = dict(await TaskStore(database).load_masking_patterns({task.definition}))
    masker = PlaceholderMasker(patterns, enabled=True, salt=task.salt or task.root)
    # A secret can recur without the context that identified it, such as in a tool's arguments. So the masker first
    # learns the secrets that were restored in the run, and those in the goal.
    await PlaceholderStore(database).load_restored(masker)
    masker.mask_text(task.goal)
    masker.restored_secrets |= masker.unsaved_secrets

    fields = _build_case_fields(run)
    return fields | {name: strip_tags(masker.mask_value(fields[name])) for name in fields.keys() & _MASKED_FIELDS}


def _build_case_fields(run: TaskRun) -> dict[str, Any]:
    task = run.task
    # A failed call is not expected again. Its tool becomes optional, so calling it is not penalised either.
    failed_tools = {call.name for call in run.tool_calls if call.status not in _SUCCESS_STATUSES}
    fields = {
        "name": task.id,
        **task.input,
        "origin": task.key,
        "status": [task.status],
        "steps": run.steps,
        "tools": _build_expected_calls(run),
        "optional_tools": sorted(failed_tools),
    }
    if any(feedback.is_bad for feedback in run.feedback):
        return _build_improvement_case(fields, run)
    if task.status == "completed":
        fields |= {"reference": task.answer} if task.output is None else {"answer": task.output}
    return fields


def _build_expected_calls(run: TaskRun) -> list[dict[str, Any]]:
    successful_calls = [call for call in run.tool_calls if call.status in _SUCCESS_STATUSES]
    # A call without a `result` would really run, so a tool that returned None is stubbed with the text the model saw.
    tool_calls = [
        {"name": call.name, "arguments": call.input, "result": call.text if call.output is None else call.output}
        for call in successful_calls
        if not call.agent_usage
    ]
    # An agent used as a tool runs again, because its own calls are expected too. Its request can have any wording.
    agent_calls = [{"name": call.name} for call in successful_calls if call.agent_usage]
    return [*tool_calls, *agent_calls]


def _build_improvement_case(fields: dict[str, Any], run: TaskRun) -> dict[str, Any]:
    """Adapt the case of a run with bad feedback. It expects a better answer instead of the same answer and calls."""
    complaints = [feedback.text for feedback in run.feedback if feedback.is_bad and feedback.text]
    return {
        **{name: value for name, value in fields.items() if name not in _EXPECTATION_FIELDS},
        "results": {call["name"]: call["result"] for call in fields["tools"]},
        "rubric": render_prompt("do_better", answer=make_preview(to_text(run.answer), 1000), complaints=complaints),
    }

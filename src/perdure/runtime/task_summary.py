"""Short summaries, for prompts, of the actions that a task has recorded in the ledger."""

import json
from typing import Any

from perdure.core.payloads.names import ACTION_REFERENCE, make_action_reference
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.write_summaries import WriteSummary, build_excerpt
from perdure.store.actions import Action, ToolAction

_MAX_TRACE_LINES = 30
_MAX_EFFECT_LINES = 100
_MAX_OUTPUT_CHARS = 300


async def summarize_trace(runtime: Runtime, task: RunningTask, path: str) -> list[str]:
    """Return one line for each of the newest calls, checks, decisions and notes under `path`."""
    actions = await runtime.ledger.list_trace_actions(
        task.record, path, ("strategy", "plan", "step", "reflection", "progress"), limit=_MAX_TRACE_LINES
    )
    return [_summarize_action(task, action) for action in actions if action.text]


async def summarize_side_effects(runtime: Runtime, task: RunningTask) -> list[str]:
    """Return one line for each of the task's newest writes that has not been undone."""
    writes = await runtime.ledger.list_writes_in_effect(task.record, limit=_MAX_EFFECT_LINES)
    return [_summarize_action(task, write) for write in writes]


async def expand_references(runtime: Runtime, task: RunningTask, value: Any) -> Any:
    """Replace each `[action …]` reference in `value` with a preview of that action's text, for a model.

    When previews are disabled, a workflow's texts contain such references instead of quotations.
    """
    if task.previews_enabled:
        return value
    json_text = json.dumps(value)
    for prefix in set(ACTION_REFERENCE.findall(json_text)):
        for action in await runtime.ledger.find_in_tree_by_key_prefix(task.record.root, prefix):
            json_text = json_text.replace(
                make_action_reference(prefix), json.dumps(task.build_redacted_preview(action.text))[1:-1]
            )
    return json.loads(json_text)


def _summarize_action(task: RunningTask, action: Action) -> str:
    is_call = isinstance(action, ToolAction)
    label = (
        WriteSummary.from_call(action.name, action.input, action, None, task.masker).call if is_call else action.name
    )
    status = "" if action.status == "succeeded" else f" ({action.status})"
    return f"{label}{status}: {build_excerpt(action, _MAX_OUTPUT_CHARS, task.masker)}"

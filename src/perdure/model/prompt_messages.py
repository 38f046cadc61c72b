"""Rendering of a workflow's `PromptMessage`, which refers to texts by their ledger keys."""

from dataclasses import dataclass
from typing import Any

from perdure.core.payloads.base import OutputKeys
from perdure.core.payloads.steps import PromptMessage
from perdure.core.prompts import render_prompt
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.core.utils.text import compute_clip_length
from perdure.model.profiles import DEFAULT_PROFILE, ModelProfile
from perdure.runtime import task_summary
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.transcript import render_result
from perdure.store.actions import Action
from perdure.tools import catalog


@dataclass(frozen=True)
class RenderedMessage:
    """The masked text of a `PromptMessage`."""

    text: str
    source_actions: list[Action]  # the actions whose outputs it quotes
    is_clipped: bool  # one of those outputs is incomplete
    is_pinned: bool  # it must survive compaction
    is_steering: bool  # the user sent it while the task was running


async def render_prompt_message(
    runtime: Runtime,
    task: RunningTask,
    message: PromptMessage,
    max_chars: int,
    conversation_text: str = "",
    *,
    profile: ModelProfile = DEFAULT_PROFILE,
) -> RenderedMessage:
    """Render the template that `message` names. The action outputs that it quotes share `max_chars`.

    `conversation_text` is added to the background, for a call that does not receive the earlier turns as messages.
    """
    actions_by_key = await load_outputs(runtime, message.outputs)
    output_lengths = [len(action.text) for action in actions_by_key.values()]
    max_output_chars = compute_clip_length(output_lengths, max_chars)
    variables = await _load_task_variables(runtime, task, message, conversation_text)
    variables |= profile.prompt_variables
    variables |= await task_summary.expand_references(runtime, task, message.values)

    results_by_key = await run_in_thread_if_long(
        sum(output_lengths),
        lambda: {key: render_result(action, max_output_chars, task.masker) for key, action in actions_by_key.items()},
    )
    variables |= substitute_output_keys(message.outputs, {key: result.text for key, result in results_by_key.items()})
    text = render_prompt(message.prompt, **variables)
    return RenderedMessage(
        text=await run_in_thread_if_long(len(text), lambda: task.masker.mask_text(text)),
        source_actions=list(actions_by_key.values()),
        is_clipped=any(result.clipped for result in results_by_key.values()),
        is_pinned=message.is_pinned,
        is_steering=message.prompt == "steer",
    )


async def _load_task_variables(
    runtime: Runtime, task: RunningTask, message: PromptMessage, conversation_text: str
) -> dict[str, Any]:
    """Return the variables that every template can use."""
    record = task.record
    trace_lines = []
    if message.trace_path is not None:
        trace_lines = await task_summary.summarize_trace(runtime, task, message.trace_path)
    return {
        "goal": record.goal,
        "background": record.background | ({"conversation": conversation_text} if conversation_text else {}),
        "instructions": record.instructions,
        "tools": catalog.list_planner_tools(task),
        "members": task.member_descriptions,
        "entity_names": list((task.spec.entities or {}).get("properties", ())),
        "weights": task.spec.task_settings.options.get("weights", {}),
        "trace": trace_lines,
        "effects": await task_summary.summarize_side_effects(runtime, task) if message.includes_effects else [],
        "arguments": (await runtime.ledger.require_action(message.call)).input if message.call else {},
    }


async def load_outputs(runtime: Runtime, outputs: OutputKeys) -> dict[str, Action]:
    """Return the actions that `outputs` refers to, by ledger key."""
    keys: list[str] = []
    for output_keys in outputs.values():
        keys += [output_keys] if isinstance(output_keys, str) else output_keys
    unique_keys = list(dict.fromkeys(keys))
    return dict(zip(unique_keys, await runtime.transcripts.take_outputs(unique_keys), strict=True))


def substitute_output_keys[T](outputs: OutputKeys, values_by_key: dict[str, T]) -> dict[str, T | list[T]]:
    """Return `outputs` with each ledger key replaced by its value in `values_by_key`."""
    return {
        name: values_by_key[keys] if isinstance(keys, str) else [values_by_key[key] for key in keys]
        for name, keys in outputs.items()
    }

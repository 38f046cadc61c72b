"""Builds the context of a task's first model call: instructions, resources, lessons, passages and memories."""

from perdure.activities import attachments, transfers
from perdure.app.agent import Agent
from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.hooks.calling import call_hook_with_retries, describe_user_error
from perdure.core.payloads.task import Trial
from perdure.core.prompts import override_prompts, render_prompt
from perdure.core.utils.text import replace_surrogates
from perdure.memory import lessons
from perdure.memory.conversations import history
from perdure.memory.conversations.history import ConversationView
from perdure.memory.knowledge import retrieval
from perdure.memory.long_term import recall
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.conversations import Conversation
from perdure.store.tasks import TaskRecord

MAX_CONVERSATION_BYTES = 48_000  # the maximum size of a conversation that is rendered as text


async def prepare_task(runtime: Runtime, agent: Agent, task: RunningTask) -> None:
    """Set the instructions and the background of `task.record`."""
    record = task.record
    trial = task.trial
    origin = (await runtime.get_task(trial.origin)).record if trial and trial.origin else None
    if trial and not record.parent:
        await _pin_trial_history(runtime, task, trial, origin)
    if not origin:
        await transfers.resolve_turn_holder(runtime, task)
    if trial and trial.instructions is not None and trial.agent == agent.name:
        instructions = trial.instructions
    elif origin and trial and trial.fork_action_key:
        instructions = origin.instructions
    else:
        instructions = await _resolve_instructions(runtime, agent, record)
    record.instructions = task.masker.mask_text(instructions)
    await runtime.placeholder_store.save_placeholders(task.masker, record)
    with override_prompts(task.definition.get_prompt_overrides(agent.name)):
        file_listings = await attachments.assign_attached_files(runtime, task)
    if origin:
        record.background = dict(origin.background)
        record.retrieved = origin.retrieved
        return
    with override_prompts(task.definition.get_prompt_overrides(agent.name)):
        await _load_background(runtime, agent, task)
    record.background |= {source: text for source, text in file_listings.items() if text}


async def _pin_trial_history(runtime: Runtime, task: RunningTask, trial: Trial, origin: TaskRecord | None) -> None:
    """Pin the earlier turns that a trial sees, since it takes no turn in the conversation itself.

    A later turn of a case sees the previous turn and that turn's history. A trial with an origin sees the origin's
    history. Any other trial sees the current conversation.
    """
    record = task.record
    if trial.previous_turn_key:
        previous_turn = (await runtime.get_task(trial.previous_turn_key)).record
        view = ConversationView.model_validate(previous_turn.history or {"as_of": previous_turn.started_at})
        view.turns = [*view.turns, previous_turn.key]
        view.transferred = []
        record.history = view.to_payload()
        record.salt = previous_turn.salt or previous_turn.key
    elif origin:
        record.history = origin.history or None
        record.salt = origin.salt or origin.key
    elif record.conversation:
        conversation = await Conversation.load_for_task(runtime.database, record)
        view = await history.pin_view(conversation, record.key, task.spec.turns)
        record.history = view.to_payload()
        record.salt = view.salt


async def _load_background(runtime: Runtime, agent: Agent, task: RunningTask) -> None:
    """Fill `task.record.background`, which the prompt shows before the goal."""
    record = task.record
    spec = task.spec
    toolsets = [
        await toolset.bind_to_task(runtime.create_tool_context(record, record.key)) for toolset in agent.toolsets
    ]
    if resources := [resource for toolset in toolsets for resource in (await toolset.read_resources()).items()]:
        record.background["resources"] = replace_surrogates(render_prompt("resources", resources=resources))
    if record.entities:
        record.background["entities"] = render_prompt("extracted", entities=record.entities["value"])
    if spec.reflection:
        record.background["lessons"] = await lessons.recall_lessons(runtime, task, spec.reflection)
    if spec.knowledge:
        record.background["knowledge"] = await retrieval.retrieve_passages(runtime, task, spec.knowledge)
    if spec.memory and record.user:
        record.background["memory"] = await recall.recall_memories(runtime, task, spec.memory)
    if record.conversation and record.history is None and not task.trial:
        # A workflow of format 1 takes no turn, and its members get the conversation through their assignments.
        conversation = await Conversation.load_for_task(runtime.database, record)
        view = await history.pin_view(conversation, record.key, spec.turns)
        past_turns = (await history.read_turns(runtime, task, view.turns, view.summary)).history.shrink_to(
            MAX_CONVERSATION_BYTES
        )
        conversation_text = render_prompt(
            "conversation", shown=past_turns.render_text(), missing=past_turns.omitted_turn_count
        )
        record.background["conversation"] = conversation_text if past_turns.size else ""
    record.background = {source: text for source, text in record.background.items() if text}


async def _resolve_instructions(runtime: Runtime, agent: Agent, record: TaskRecord) -> str:
    if isinstance(agent.instructions, str):
        return replace_surrogates(agent.instructions)
    try:
        text = await call_hook_with_retries(agent.instructions, runtime.create_tool_context(record, record.key))
        return replace_surrogates(str(text or ""))
    except UnavailableError:  # such as the server of an MCP prompt
        raise
    except Exception as error:
        raise PerdureError(
            f"The instructions function of agent {agent.name!r} failed: {describe_user_error(error)}"
        ) from None

"""Stage 1 of a model call: build the prompt from the transcript and the new results, messages, files and tools."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from perdure.core.prompts import render_prompt
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.model import compaction, files
from perdure.model.context import ModelCallContext
from perdure.model.history import ConversationHistory
from perdure.model.prompt import Prompt
from perdure.model.prompt_messages import RenderedMessage, render_prompt_message
from perdure.runtime.transcript import Transcript
from perdure.runtime.write_summaries import MAX_WRITES, WriteSummary
from perdure.services.providers.endpoint import Endpoint
from perdure.store.actions import IN_EFFECT_STATUSES, Action, ToolAction
from perdure.store.exchange import Exchange, PromptFile
from perdure.tools import catalog

_MAX_CONVERSATION_TEXT_BYTES = 48_000  # for a call that plans, routes or judges
_ESTIMATED_CHARS_PER_WRITE = 1000


@dataclass(frozen=True)
class BuiltPrompt:
    """A prompt, and the data that is recorded with its reply but does not affect its size."""

    prompt: Prompt
    source_actions: list[Action]  # the actions whose outputs the new messages quote
    steering_texts: list[str]
    can_read_files: bool  # the tool that reads files is offered
    may_withdraw: bool  # the tool that withdraws a pending request is offered


async def build_prompt(context: ModelCallContext, *, files_as_text: bool) -> BuiltPrompt:
    """Build the prompt at its full size. With `files_as_text`, images and PDFs are replaced by their extracted text."""
    request = context.request
    task = context.task
    endpoint = context.endpoint
    transcript = await context.runtime.transcripts.load_transcript(request.window)
    previous_exchange = transcript.last_exchange
    summary = await _load_summary(context)
    await _load_restored_secrets(context, previous_exchange)

    messages = await _render_messages(context)
    source_actions = [action for message in messages for action in message.source_actions]
    tool_results = await context.runtime.transcripts.take_outputs(request.result_keys)
    files_as_text = files_as_text or previous_exchange.files_refused
    prompt_files, needs_file_tool = await _select_files(context, tool_results, source_actions, files_as_text)

    feedback_notes = _get_feedback_notes(endpoint, previous_exchange)
    interim_notes = [context.turn.interim_note] if context.turn.interim_note else []
    memory_notes = [result.text for result in tool_results if task.spec.memory and _is_memory_note(result)]
    pinned_notes = [message.text for message in messages if message.is_pinned]
    prompt = Prompt(
        endpoint=endpoint,
        instructions="" if request.mode.purpose else task.record.instructions,
        output_schema=context.reply_type.schema if context.reply_type else None,
        is_grammar_constrained=endpoint.is_local and bool(request.mode.output_name),
        tools=[],
        transcript=replace(transcript, writes=await _summarize_writes(context, transcript, tool_results)),
        summary=summary,
        carried_notes=previous_exchange.carried_notes,
        tool_results=tool_results,
        notes=[*feedback_notes, *interim_notes, *(message.text for message in messages)],
        persistent_notes=[*memory_notes, *interim_notes, *pinned_notes],
        has_clipped_note=any(message.is_clipped for message in messages),
        files=prompt_files,
        files_as_text=files_as_text,
        max_result_chars=endpoint.max_result_chars,
        masker=task.masker,
        history=ConversationHistory() if request.mode.purpose else context.turn.history,
        max_history_bytes=previous_exchange.history_max_bytes or endpoint.max_history_bytes,
        max_writes_bytes=context.compacted_prompt_bytes // 3,
        # A new message, such as steering, enables the tools again.
        may_call_tools=bool(messages) or not _must_answer(context, previous_exchange),
    )
    built_prompt = BuiltPrompt(
        prompt=prompt,
        source_actions=source_actions,
        steering_texts=[message.text for message in messages if message.is_steering],
        can_read_files=needs_file_tool or previous_exchange.reads_files,
        may_withdraw=previous_exchange.may_withdraw or context.turn.may_withdraw,
    )

    # Selecting the tools reads the tool results, and so masks them, which is slow for long ones.
    chars_to_mask = sum(min(len(result.text), prompt.max_result_chars) for result in tool_results)
    prompt = await run_in_thread_if_long(chars_to_mask, partial(_finalize_prompt, context, built_prompt))
    return replace(built_prompt, prompt=prompt)


def _finalize_prompt(context: ModelCallContext, built_prompt: BuiltPrompt) -> Prompt:
    """Add the tools to the prompt, or convert it to a summary prompt if the request asks for a summary."""
    request = context.request
    prompt = built_prompt.prompt
    if request.exchanges_to_summarize:
        context.reply_limit.set_ceiling(context.endpoint.context_window // 10)
        return compaction.build_summary_prompt(prompt, request.exchanges_to_summarize, context.max_prompt_bytes // 2)

    prompt = compaction.drop_oldest_exchanges(prompt, request.summarized_count)
    prompt = prompt.with_tools(_select_tools(context, built_prompt, prompt.turns))
    if not prompt.tools and any(entry.exchange.calls for entry in prompt.transcript.entries):
        prompt = replace(prompt, calls_as_text=True)
    return prompt.as_last_call(request.last_call_reason) if request.last_call_reason else prompt


async def _load_summary(context: ModelCallContext) -> str:
    """Return the summary of the exchanges that compaction has dropped, or an empty string."""
    summary_key = context.request.window.summary
    if not summary_key:
        return ""
    [summary_action] = await context.runtime.transcripts.take_outputs([summary_key])
    context.runtime.transcripts.cache_output(summary_action)  # The next call needs it too.
    return summary_action.text


async def _load_restored_secrets(context: ModelCallContext, previous_exchange: Exchange) -> None:
    """Load the secrets that tools have received, so that they are masked again if a result contains them."""
    request = context.request
    record = context.task.record
    # There are none at the first call of a task that has no parent and no conversation.
    may_inherit_secrets = not request.window.head and (request.path != "1" or record.parent or record.salt)
    if previous_exchange.has_restored_secrets or may_inherit_secrets:
        await context.runtime.placeholder_store.load_restored(context.task.masker)


async def _render_messages(context: ModelCallContext) -> list[RenderedMessage]:
    """Render the request's prompt messages, and omit those that are empty."""
    conversation_text = ""
    if context.request.mode.purpose and context.turn.history.size:
        history = context.turn.history.shrink_to(min(context.max_prompt_bytes // 4, _MAX_CONVERSATION_TEXT_BYTES))
        conversation_text = render_prompt(
            "conversation", shown=history.render_text(), missing=history.omitted_turn_count
        )

    max_chars = context.max_prompt_bytes // 2
    messages = [
        await render_prompt_message(
            context.runtime, context.task, message, max_chars, conversation_text, profile=context.profile
        )
        for message in context.request.prompt_messages
    ]
    return [message for message in messages if message.text]


def _must_answer(context: ModelCallContext, previous_exchange: Exchange) -> bool:
    """Return whether the previous reply requires this call to ask for an answer, with no tools."""
    # A local model can be constrained to the output schema only in a call that declares no tools.
    needs_grammar = context.endpoint.is_local and previous_exchange.fault == "output"
    return needs_grammar or context.profile.requires_answer_call(previous_exchange)


def _get_feedback_notes(endpoint: Endpoint, previous_exchange: Exchange) -> list[str]:
    """Return the message that tells the model what was wrong with its previous reply, if there is one."""
    # Anthropic resumes a paused turn when that turn is sent back with no message after it.
    is_paused = (previous_exchange.provider_message or {}).get("state") == "suspended"
    if is_paused and endpoint.protocol == "native" and endpoint.model.system == "anthropic":
        return []
    return [previous_exchange.feedback] if previous_exchange.feedback else []


def _is_memory_note(result: Action) -> bool:
    return result.name == "take_note" and result.status == "succeeded"


async def _select_files(
    context: ModelCallContext, tool_results: list[Action], source_actions: list[Action], files_as_text: bool
) -> tuple[list[PromptFile], bool]:
    """Return the files that this call adds to the prompt, and whether the model needs the tool that reads files."""
    runtime = context.runtime
    task = context.task
    request = context.request
    attached_files = [] if request.window.head or request.job else task.record.attached_files
    if context.is_auxiliary:
        if attached_files and request.mode.purpose != "condense":
            return await files.build_excerpts(runtime, task, attached_files), False
        return [], False

    new_files = [*attached_files, *await files.list_result_files(runtime, task, tool_results)]
    prompt_files: list[PromptFile] = []
    if new_files:
        max_native_bytes = 0 if files_as_text else context.max_prompt_bytes // 2
        prompt_files = await files.build_prompt_files(
            runtime, task, new_files, context.endpoint, max_native_bytes, tool_results
        )

    # Each tool increases a small model's error rate, so the tool is omitted if all files are complete texts.
    shows_only_attachments = len(prompt_files) == len(new_files) == len(attached_files)
    are_complete_texts = all(file.is_complete and not file.native_size for file in prompt_files)
    has_other_files = "other files" in task.record.background or any(action.files for action in source_actions)
    return prompt_files, has_other_files or not (shows_only_attachments and are_complete_texts)


def _select_tools(
    context: ModelCallContext, built_prompt: BuiltPrompt, turns: list[list[Exchange]]
) -> list[dict[str, Any]]:
    """Return the definitions of the agent's tools and of the built-in tools that this call needs."""
    task = context.task
    tool_access = context.request.mode.tools
    if tool_access == "none":
        return []

    tools = catalog.list_offered_tools(task, turns)
    # Tools come first in a prompt, so adding one in a later step would invalidate the whole prompt cache.
    declares_eagerly = bool(tools) and context.endpoint.prices.has_cache_discount
    if built_prompt.can_read_files:
        tools = catalog.add_read_attachment_tool(task, tools)
    if tool_access == "read":
        tools = [tool for tool in tools if _is_read_only(context, tool["name"])]
    elif built_prompt.may_withdraw or (declares_eagerly and catalog.may_need_withdraw(task)):
        tools = catalog.add_withdraw_tool(task, tools)

    has_clipped_note = any(exchange.has_clipped_note for turn in turns for exchange in turn)
    return catalog.add_read_result_tool(tools) if declares_eagerly or has_clipped_note else tools


def _is_read_only(context: ModelCallContext, tool_name: str) -> bool:
    spec = catalog.get_pinned_spec(context.task, tool_name)
    return bool(spec and spec.is_read_only)


async def _summarize_writes(
    context: ModelCallContext, transcript: Transcript, tool_results: list[Action]
) -> list[WriteSummary]:
    """Summarise the thread's side effects. The prompt lists those whose exchanges compaction has dropped."""
    task = context.task
    ledger = context.runtime.ledger
    head_key = context.request.window.head
    if not head_key:
        return []
    if task.spec.task_settings.callees or task.transfers:  # Other agents may have made writes too.
        origin_task = await context.runtime.get_task(task.transfers.origin) if task.transfers else task
        return await _summarize_actions(
            context, await ledger.list_writes_in_effect(origin_task.record, limit=MAX_WRITES)
        )
    if all(tool.effect == "read" for tool in task.spec.tools.values()):
        return []

    if transcript.writes is None:
        thread_path = context.request.path.rstrip("0123456789")
        actions = await ledger.list_writes_under_path(task.record, thread_path, limit=MAX_WRITES)
        writes = await _summarize_actions(context, [action for action in actions if action.parent != head_key])
    else:
        writes = list(transcript.writes)

    for call, result in zip(transcript.last_exchange.calls, tool_results, strict=False):
        spec = catalog.get_pinned_spec(task, call.tool)
        if spec and spec.effect != "read" and result.status in IN_EFFECT_STATUSES:
            writes.append(WriteSummary.from_call(call.tool, call.arguments, result, head_key, task.masker))
    return writes[-MAX_WRITES:]


async def _summarize_actions(context: ModelCallContext, actions: list[ToolAction]) -> list[WriteSummary]:
    masker = context.task.masker
    return await run_in_thread_if_long(
        _ESTIMATED_CHARS_PER_WRITE * len(actions),
        lambda: [
            WriteSummary.from_call(action.name, action.input, action, action.parent, masker) for action in actions
        ],
    )

"""Builds the history that a turn sees from the ledger, and selects the old turns to summarise.

A task pins only the keys of the turns that it sees. Their calls and results are read from the ledger rows that they
wrote, so a turn that was terminated, or stored in format 1, is shown like any other.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from pydantic import Field

from perdure.core.masking.masker import Masker
from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.steps import make_call_path
from perdure.core.prompts import render_prompt
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.core.utils.text import count_bytes
from perdure.model.history import ConversationHistory, PastCall, PastStep, PastTurn
from perdure.runtime import task_models
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.transcript import render_result
from perdure.runtime.write_summaries import MAX_WRITES, WriteSummary
from perdure.store.actions import IN_EFFECT_STATUSES, Action, ModelAction, ToolAction, WaitAction
from perdure.store.conversations import Conversation, ConversationId, Turn
from perdure.store.exchange import Exchange, PromptFile, PromptResult, RequestedCall
from perdure.store.tasks import TaskRecord
from perdure.tools import catalog

MAX_TURNS = 200  # limits what one task reads if summarisation has fallen behind
_MAX_ACTIONS = 3000  # limits the calls read from those turns; an older write still gets a summary line
_SHORT_RESULT_CHARS = 100
_ESTIMATED_CHARS_PER_ACTION = 1000
_MIN_BYTES_PER_SUMMARISED_TURN = 600
_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")  # the ids that every provider accepts


class ConversationView(PayloadModel):
    """The part of a conversation that one turn sees. It is pinned in the task's record when the turn starts."""

    conversation: ConversationId | None = None
    turn: str | None = None  # the key of the task that has this view
    as_of: datetime
    summary: str = ""
    turns: list[str] = Field(default_factory=list)  # the task keys of the earlier turns, in the order sent
    salt: str | None = None
    transferred: list[str] = Field(default_factory=list)  # see `activities/transfers.py`


@dataclass(frozen=True)
class PastTurns:
    """A history, and whether one of its turns has a pending approval or question that the model may withdraw."""

    history: ConversationHistory
    may_withdraw: bool


async def pin_view(
    conversation: Conversation, task_key: str, window_size: int, as_of: datetime | None = None
) -> ConversationView:
    """Select the turns that the task with `task_key` sees. `window_size` is how many its agent keeps unsummarised."""
    # The turns are read before the summary. If a new summary is stored in between, some turns appear twice instead of
    # being lost.
    recent_turns = await conversation.list_unsummarised_turns(limit=min(MAX_TURNS, 3 * window_size + 10))
    # A turn that is still waiting stays visible, however many turns have followed it.
    open_turns = await conversation.list_open_turns()
    older_waiting_turns = [turn for turn in open_turns if turn.active_at and turn not in recent_turns]
    turn_keys = [turn.key for turn in (*older_waiting_turns, *recent_turns) if turn.key != task_key]
    turn_keys += await conversation.list_unrecorded_turn_keys()

    summary = await conversation.get_summary()
    salt = await conversation.get_placeholder_salt(turn_keys)
    return ConversationView(
        conversation=conversation.id,
        turn=task_key,
        as_of=as_of or get_utc_now(),
        summary=summary.text,
        turns=list(dict.fromkeys(turn_keys)),
        salt=salt,
    )


async def get_past_turns(runtime: Runtime, task: RunningTask) -> PastTurns:
    """Return the history of the task's pinned view. Each worker reads it once and caches it on `task`."""
    if task.cached_past_turns is None:
        view = ConversationView.model_validate(task.record.history)
        writes = await runtime.ledger.list_tree_writes(view.turns, limit=MAX_WRITES)
        if view.conversation:
            conversation = Conversation(runtime.database, view.conversation)
            conversation_writes = await conversation.list_writes(until=view.as_of, limit=MAX_WRITES)
            visible_roots = {task.record.root, *view.turns}
            writes = [*(write for write in conversation_writes if write.root not in visible_roots), *writes]
        task.cached_past_turns = await read_turns(runtime, task, view.turns, view.summary, writes)
    past_turns: PastTurns = task.cached_past_turns
    return past_turns


async def read_turns(
    runtime: Runtime, task: RunningTask, turn_keys: Sequence[str], summary: str = "", writes: Sequence[Action] = ()
) -> PastTurns:
    """Build the history of `turn_keys` for `task`, with its masking rules and its model's size limits.

    Each of `writes` that is not among the turns' own calls becomes one summary line.
    """
    endpoint = await task_models.get_keyless_endpoint(runtime, task)
    if not (turn_keys or summary or writes):
        return PastTurns(ConversationHistory(), may_withdraw=False)

    await runtime.placeholder_store.load_restored(task.masker)
    records = await runtime.tasks.get_tasks(turn_keys)
    turns = [records[key] for key in turn_keys if key in records]
    actions = await runtime.ledger.list_model_and_tool_calls(turn_keys, limit=_MAX_ACTIONS)
    waits = await runtime.ledger.list_waits([turn.key for turn in turns if turn.status == "running"])

    builder = _HistoryBuilder(task, actions, waits, endpoint.max_result_chars, endpoint.max_history_bytes)
    estimated_chars = sum(len(turn.goal) for turn in turns) + _ESTIMATED_CHARS_PER_ACTION * (len(actions) + len(writes))
    history = await run_in_thread_if_long(estimated_chars, lambda: builder.build_history(turns, summary, writes))
    await runtime.placeholder_store.save_placeholders(task.masker, task.record)
    return PastTurns(history, may_withdraw=not task.trial and any(wait.can_be_withdrawn for wait in waits))


async def select_turns_to_summarise(runtime: Runtime, task: RunningTask, conversation: Conversation) -> list[Turn]:
    """Return the oldest ended turns if a summary is due, or else an empty list.

    A summary is due at 1.5 times the agent's `turns`, so that one model call covers several turns. It is due earlier if
    the turns exceed the model's history limit.
    """
    turns = [turn for turn in await conversation.list_unsummarised_turns(limit=MAX_TURNS) if not turn.state]
    turn_sizes = [count_bytes(turn.goal) + count_bytes(turn.answer) for turn in turns]
    max_bytes = (await task_models.get_keyless_endpoint(runtime, task)).max_history_bytes
    window_size = task.spec.turns
    threshold_count = min(window_size + max(1, window_size // 2), MAX_TURNS)
    if len(turns) < threshold_count and sum(turn_sizes) <= max_bytes:
        return []

    # Retain at most two thirds of each limit, so that the next summary is not due immediately.
    retained_count = min(window_size, len(turns), MAX_TURNS * 2 // 3)
    while retained_count > 1 and sum(turn_sizes[-retained_count:]) > max_bytes * 2 // 3:
        retained_count -= 1
    return turns[:-retained_count][: max(1, max_bytes // _MIN_BYTES_PER_SUMMARISED_TURN)]


class _RenderedResult(NamedTuple):
    """A tool result in its normal form, and in the short form that is used when the history is too large."""

    full: PromptResult
    short: PromptResult


class _Round(NamedTuple):
    """One model call of an earlier turn, with each tool call that it requested and that call's ledger row."""

    reply_text: str
    exchange: Exchange
    calls: Sequence[tuple[RequestedCall, Action]]


class _HistoryBuilder:
    """Converts ledger rows to a `ConversationHistory`. It does no I/O, so it can run in a thread."""

    def __init__(
        self, task: RunningTask, actions: list[Action], waits: list[WaitAction], max_result_chars: int, max_bytes: int
    ) -> None:
        self._masker: Masker = task.masker
        self._withdraw_tool_name = None if task.trial else catalog.get_withdraw_tool_name(task)
        self._waits = waits
        self._max_result_chars = max_result_chars
        self._max_bytes = max_bytes
        self._action_keys = {action.key for action in actions}
        self._used_call_ids: set[str] = set()
        self._actions_by_turn: defaultdict[str, list[Action]] = defaultdict(list)
        for action in actions:
            self._actions_by_turn[action.root].append(action)

    def build_history(self, turns: list[TaskRecord], summary: str, writes: Sequence[Action]) -> ConversationHistory:
        results = self._render_results(turns)
        past_turns = [self._build_turn(turn, turns[index + 1 :], results) for index, turn in enumerate(turns)]
        write_summaries = [
            self._summarise_write(write, write.input) for write in writes if write.key not in self._action_keys
        ]
        history = ConversationHistory(
            self._masker.mask_text(summary), writes=write_summaries, turns=past_turns, max_bytes=self._max_bytes
        )
        history.shrink_to(self._max_bytes)  # fills its cache here, instead of on the event loop in the first model call
        return history

    def _render_results(self, turns: list[TaskRecord]) -> dict[str, _RenderedResult]:
        """Render the result of every tool call in `turns`, by action key."""
        tool_calls = [
            action for turn in turns for action in self._actions_by_turn[turn.key] if isinstance(action, ToolAction)
        ]
        result_lengths = [min(len(call.text), self._max_result_chars) for call in tool_calls]
        # Masking is slow, so the oldest results, which cannot fit, get only their short form. The cutoff moves in
        # multiples of the size limit, so that the prompt's prefix seldom changes.
        cutoff_offset = (sum(result_lengths) // self._max_bytes - 1) * self._max_bytes
        return {
            call.key: self._render_result(call, may_fit=end_offset > cutoff_offset)
            for call, end_offset in zip(tool_calls, accumulate(result_lengths), strict=True)
        }

    def _render_result(self, call: ToolAction, *, may_fit: bool) -> _RenderedResult:
        if call.status in ("pending", "executing", "deferred"):
            placeholder = PromptResult(text=render_prompt("open_call", status=_describe_open_status(call)))
            return _RenderedResult(placeholder, placeholder)

        short_result = render_result(call, _SHORT_RESULT_CHARS, self._masker)
        full_result = short_result
        if short_result.clipped and may_fit:
            full_result = render_result(call, self._max_result_chars, self._masker)
        if call.status == "undone":
            return _RenderedResult(_prepend_undo_notice(full_result), _prepend_undo_notice(short_result))
        return _RenderedResult(full_result, short_result)

    def _build_turn(
        self, turn: TaskRecord, later_turns: list[TaskRecord], results: dict[str, _RenderedResult]
    ) -> PastTurn:
        steps = []
        # The user's messages and files accumulate until a step with tool calls, or the answer, takes them.
        user_messages = [self._masker.mask_text(turn.goal)]
        files: list[PromptFile] = []
        included_file_ids: set[str] = set()
        included_steering: set[str] = set()
        for reply_text, exchange, calls in self._iterate_rounds(turn):
            for prompt_file in exchange.files:
                if prompt_file.file.id not in included_file_ids:
                    files.append(prompt_file.model_copy(update={"text": self._masker.mask_text(prompt_file.text)}))
                    included_file_ids.add(prompt_file.file.id)

            # Every transcript and member receives the same steering messages, so each is included only once.
            new_steering = [message for message in exchange.steering if message not in included_steering]
            user_messages += map(self._masker.mask_text, new_steering)
            included_steering.update(new_steering)

            if calls:
                past_calls = [self._build_call(call, action, results[action.key]) for call, action in calls]
                steps.append(PastStep(user_messages, self._masker.mask_text(reply_text), past_calls, files))
                user_messages = []
                files = []

        answer = self._render_answer(turn, later_turns)
        return [*steps, PastStep(user_messages, self._masker.mask_text(answer), files=files)]

    def _render_answer(self, turn: TaskRecord, later_turns: list[TaskRecord]) -> str:
        """Return the turn's answer, with an explanation if the turn has none, did not complete, or ended late."""
        answer = (turn.answer or "").strip()
        overtaking_count = sum(_has_ended_before(later_turn, turn) for later_turn in later_turns)
        if turn.status == "completed" and answer and not overtaking_count:
            return answer
        return render_prompt(
            "turn_end",
            answer=answer,
            status=turn.status,
            waits=[asdict(wait.pending) for wait in self._waits if wait.root == turn.key],
            overtaken=overtaking_count,
            withdraw=self._withdraw_tool_name,
        )

    def _iterate_rounds(self, turn: TaskRecord) -> Iterator[_Round]:
        """Yield a round for each model call of `turn`, and for each tool call that no model requested."""
        actions = self._actions_by_turn[turn.key]
        calls_by_location = {(call.parent, call.path): call for call in actions if isinstance(call, ToolAction)}
        requested_keys: set[str] = set()
        for action in actions:
            if isinstance(action, ToolAction) and action.key not in requested_keys:
                direct_call = RequestedCall(id="", tool=action.name, arguments=action.input or {})
                yield _Round("", Exchange(), [(direct_call, action)])
            elif isinstance(action, ModelAction):
                exchange = action.exchange
                calls = []
                for index, requested_call in enumerate(exchange.calls):
                    if tool_action := calls_by_location.get((action.key, make_call_path(action.path, index))):
                        calls.append((requested_call, tool_action))
                        requested_keys.add(tool_action.key)

                # A member's intermediate text was never sent to the user.
                reply_text = exchange.text if action.task == turn.key else ""
                if action.purpose:  # an auxiliary call, such as routing, has only excerpts of the files
                    exchange = Exchange(steering=exchange.steering)
                yield _Round(reply_text, exchange, calls)

    def _build_call(self, call: RequestedCall, action: Action, result: _RenderedResult) -> PastCall:
        is_id_usable = _PORTABLE_CALL_ID.fullmatch(call.id) and call.id not in self._used_call_ids
        call_id = call.id if is_id_usable else f"call_{action.key[:24]}"
        self._used_call_ids.add(call_id)
        masked_call = RequestedCall(id=call_id, tool=call.tool, arguments=self._masker.mask_value(call.arguments))
        write_summary = self._summarise_write(action, call.arguments) if self._needs_write_summary(action) else None
        return PastCall(masked_call, result.full, result.short, write_summary)

    def _needs_write_summary(self, action: Action) -> bool:
        """Return whether `action` is a write that is in effect, was undone, or is waiting for a person."""
        if action.effect in (None, "read"):
            return False
        if action.status == "pending":
            return any(wait.parent == action.key for wait in self._waits)
        return action.status in (*IN_EFFECT_STATUSES, "undone")

    def _summarise_write(self, action: Action, arguments: object) -> WriteSummary:
        return WriteSummary.from_call(action.name, arguments, action, None, self._masker)


def _describe_open_status(call: ToolAction) -> str:
    """Return the `status` variable of the prompt "open_call" for a call that has no result yet."""
    if call.status == "pending" and not call.approvals.open_rule:
        if call.agent_usage:
            return "delegated"
        if call.is_sleeping:
            return "asleep"
    return call.status


def _prepend_undo_notice(result: PromptResult) -> PromptResult:
    notice = render_prompt("open_call", status="undone")
    return result.model_copy(update={"text": f"{notice}\n{result.text}"})


def _has_ended_before(turn: TaskRecord, other_turn: TaskRecord) -> bool:
    return bool(turn.ended_at and other_turn.ended_at and turn.ended_at < other_turn.ended_at)

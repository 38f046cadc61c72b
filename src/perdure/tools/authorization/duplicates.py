"""The policies that keep a write from taking effect twice within one task tree or one conversation.

Two writes are *equal* if they have the same tool and the same validated arguments, before or after middleware. The
section "Duplicate writes" of docs/guides/tools.md gives the rules. Each write stores its digests and its index among
the equal writes. A unique index on those columns makes one of two racing writes fail its claim (`store/writes.py`).
"""

from dataclasses import replace
from typing import Any

from perdure.app.builtin_tools import sleep
from perdure.core.payloads.names import CHANGED_BY_MIDDLEWARE, DECIDED_BY_EQUAL_CALL, SHORT_ID_CHARS
from perdure.runtime.runtime import Runtime
from perdure.store.actions import IN_EFFECT_STATUSES, CallAction, ToolAction
from perdure.store.writes import EqualWriteStore, WriteIdentity
from perdure.tools.arguments import add_pinned_defaults
from perdure.tools.authorization.decisions import (
    Allow,
    Deny,
    Hold,
    PolicyDecision,
    PolicyRequest,
    RequireApproval,
    UseResult,
    create_automatic_rule,
)
from perdure.tools.authorization.write_digest import compute_write_digest
from perdure.tools.builtin.base import ask_person
from perdure.tools.matching import are_values_equal

MIN_SLEEP_SECONDS = 60  # after a sleep at least this long, a repeat counts as a new write


async def check_other_turns(request: PolicyRequest) -> PolicyDecision:
    """Acquire the conversation's turn, and check whether another turn has an equal write that has not settled.

    Raises:
        TurnQueuedError: Another turn must run first.
    """
    step = request.step
    action = request.call.action
    needs_turn = step.requires_turn and (request.is_write or request.spec.agent or step.decision)
    if request.is_claimed or not (needs_turn and isinstance(action, ToolAction)):
        return Allow()

    unsettled_calls = await request.context.attempt.acquire_turn(request.task, action)
    if request.call.tool.options.repeatable:
        return Allow()
    for other_call in unsettled_calls:
        if request.previous is None and await is_in_progress(request.runtime, other_call):
            message = "This call was not run, because an earlier turn has made it and is still waiting for it."
            return Deny("repeated", message)
    if any(other_call.is_claimed for other_call in unsettled_calls):
        return RequireApproval([create_automatic_rule(request.task, "unknown_outcome")])
    return Allow()


async def check_duplicate_write(request: PolicyRequest) -> PolicyDecision:
    """Compare a write with the newest equal write in its task tree that has taken effect, or still can."""
    response = request.step.decision
    is_manual_retry = response is not None and response.decision == "retry"
    is_automatic_retry = request.is_claimed and not is_manual_retry
    if not request.is_write or is_automatic_retry:
        return Allow()

    identity, equal_calls = await _find_equal_calls(request)
    if request.call.tool.options.repeatable:
        return await _check_repeatable_write(request, identity, equal_calls)

    earlier_writes = [call for call in equal_calls if call.is_counted_write and _is_ahead(call, request, identity)]
    if not earlier_writes:
        return Allow(write_identity=identity)

    earlier_write = earlier_writes[-1]
    is_unsettled = earlier_write.status != "succeeded"
    if is_unsettled and await _is_abandoned(request, earlier_write):
        return RequireApproval([create_automatic_rule(request.task, "unknown_outcome")], write_identity=identity)
    if await _is_new_write(request, earlier_write):
        return Allow(write_identity=identity)
    if is_unsettled:
        return _hold_for_call(earlier_write)
    if request.step.operation == "repeat":
        short_id = earlier_write.key[:SHORT_ID_CHARS]
        return Deny("repeated", f"This call was not retried, because {short_id} has already made it.")
    if await _may_be_intended(request, earlier_write, equal_calls):
        return RequireApproval([create_automatic_rule(request.task, "duplicate_write")], write_identity=identity)
    return UseResult(earlier_write.result, DECIDED_BY_EQUAL_CALL, write_identity=identity.without_index())


async def check_reworded_write(request: PolicyRequest) -> PolicyDecision:
    """Require an approval if a strategy retries work whose earlier attempt has already written with this tool.

    The new call could be the same write with other wording. An earlier write that this attempt has repeated exactly is
    accounted for, so it does not count.
    """
    is_strategy_retry = request.step.retry_path is not None
    if not (is_strategy_retry and request.is_write) or request.is_claimed or request.call.tool.options.repeatable:
        return Allow()

    tool_writes = await EqualWriteStore(request.runtime.ledger).list_in_effect(request.call.action)
    earlier_writes = [write for write in tool_writes if await _is_from_earlier_attempt(request, write)]
    if not earlier_writes:
        return Allow()

    repeated_arguments = await _list_repeated_arguments(request)
    for write in earlier_writes:
        if not any(are_values_equal(write.input_before_middleware, arguments) for arguments in repeated_arguments):
            return RequireApproval([create_automatic_rule(request.task, "reworded_write")])
    return Allow()


async def is_in_progress(runtime: Runtime, call: CallAction) -> bool:
    """Return whether a running task is still waiting for `call` to end."""
    if call.is_finished or call.is_abandoned:
        return False
    task_record = await runtime.tasks.get_task(call.task)
    return task_record is not None and task_record.status == "running"


async def _check_repeatable_write(
    request: PolicyRequest, identity: WriteIdentity, equal_calls: list[ToolAction]
) -> PolicyDecision:
    """Allow a write of a `repeatable` tool, unless a strategy's retry is replaying an earlier attempt's write.

    The n-th equal call of the current attempt receives the result of the n-th equal write of the earlier attempts.
    """
    # Without an index, equal writes do not conflict when they are claimed.
    unindexed_identity = identity.without_index()
    if request.step.retry_path is None or request.is_claimed:
        return Allow(write_identity=unindexed_identity)

    calls_in_effect = [call for call in equal_calls if call.status in IN_EFFECT_STATUSES]
    earlier_writes = [
        call for call in calls_in_effect if call.is_counted_write and await _is_from_earlier_attempt(request, call)
    ]
    replayed_count = sum(_is_from_current_attempt(request, call) for call in calls_in_effect)
    if replayed_count >= len(earlier_writes):
        return Allow(write_identity=unindexed_identity)

    earlier_write = earlier_writes[replayed_count]
    if earlier_write.status == "succeeded":
        # The index makes one of two racing calls count again, so that they do not both receive this result.
        indexed_identity = replace(identity, index=_get_next_index(equal_calls))
        return UseResult(earlier_write.result, DECIDED_BY_EQUAL_CALL, write_identity=indexed_identity)
    if await _is_abandoned(request, earlier_write):
        rule = create_automatic_rule(request.task, "unknown_outcome")
        return RequireApproval([rule], write_identity=unindexed_identity)
    return _hold_for_call(earlier_write)


async def _find_equal_calls(request: PolicyRequest) -> tuple[WriteIdentity, list[ToolAction]]:
    """Return this write's identity, and the other calls in its task tree that equal it, oldest first."""
    previous = request.previous
    final_digest = compute_write_digest(request.call)
    if previous and previous.requested_digest:
        requested_digest = previous.requested_digest
    elif request.requested_call is request.call:
        requested_digest = final_digest
    else:
        requested_digest = compute_write_digest(request.requested_call)

    write_store = EqualWriteStore(request.runtime.ledger)
    candidates = await write_store.list_by_digest(request.call.action, {requested_digest, final_digest})
    equal_calls = [call for call in candidates if call.has_write_digest or _has_equal_arguments(request, call)]

    is_unchanged = previous is not None and previous.write_digest == final_digest
    index = previous.write_index if previous and is_unchanged else _get_next_index(equal_calls)
    return WriteIdentity(requested_digest, final_digest, index, request.user_message_count), equal_calls


def _get_next_index(equal_calls: list[ToolAction]) -> int:
    return 1 + max((call.write_index or 0 for call in equal_calls), default=0)


def _has_equal_arguments(request: PolicyRequest, other_call: ToolAction) -> bool:
    """Compare the JSON arguments with those of a call that has no digest: an older release's, or a fork's copy."""
    return any(
        are_values_equal(arguments, other_arguments)
        for arguments in (request.call.action.input, request.requested_call.action.input)
        for other_arguments in (other_call.input, other_call.approvals.original)
    )


def _is_ahead(other_call: ToolAction, request: PolicyRequest, identity: WriteIdentity) -> bool:
    """Return whether `other_call` has or may have taken effect, or started to wait for approval before this write."""
    if other_call.status != "pending":
        return other_call.status == "succeeded" or not other_call.is_finished
    if other_call.write_index and identity.index:
        return other_call.write_index < identity.index
    return other_call.started_at < request.first_seen_at


def _hold_for_call(earlier_write: ToolAction) -> Hold:
    return Hold(earlier_write.key, f"An equal call, {earlier_write.key[:SHORT_ID_CHARS]}, has not ended.")


async def _is_abandoned(request: PolicyRequest, earlier_write: ToolAction) -> bool:
    """Return whether nothing waits for `earlier_write` any more, so that its outcome may stay unknown."""
    if _is_from_earlier_reply(earlier_write, request.call.action):
        return True
    return not await is_in_progress(request.runtime, earlier_write)


def _is_from_earlier_reply(other_call: CallAction, action: CallAction) -> bool:
    """Return whether one transcript made both calls in different replies, and so no longer waits for `other_call`."""
    if not (action.parent and other_call.parent and action.task == other_call.task):
        return False
    # A call's path consists of its transcript's path, a step number and the call's index in the reply.
    has_same_transcript = action.path.split(".")[:-2] == other_call.path.split(".")[:-2]
    return has_same_transcript and action.parent != other_call.parent


async def _is_new_write(request: PolicyRequest, earlier_write: ToolAction) -> bool:
    """Return whether a message or an answer from the user, or a long sleep, has come since `earlier_write`."""
    if request.step.retry_path is not None:  # A strategy's retry redoes the same work, whatever has happened since.
        return False
    if _has_new_user_message(request, earlier_write):
        return True

    user = request.task.record.user
    task_keys = await _list_own_and_ancestor_keys(request)
    later_calls = await EqualWriteStore(request.runtime.ledger).list_calls_since(
        earlier_write, (sleep.name, ask_person.name), until=request.first_seen_at
    )
    for call in later_calls:
        if call.name == ask_person.name and user and call.decided_by == user:
            return True
        if call.task in task_keys and call.slept_seconds >= MIN_SLEEP_SECONDS:
            return True
    return False


async def _list_own_and_ancestor_keys(request: PolicyRequest) -> list[str]:
    record = request.task.record
    task_keys = [record.key]
    while record.parent:
        record = (await request.runtime.get_task(record.parent)).record
        task_keys.append(record.key)
    return task_keys


def _has_new_user_message(request: PolicyRequest, earlier_write: ToolAction) -> bool:
    return request.user_message_count > (earlier_write.user_message_count or 0)


async def _may_be_intended(request: PolicyRequest, earlier_write: ToolAction, equal_calls: list[ToolAction]) -> bool:
    """Return whether a repeat may be deliberate, so that a person decides instead of the first result being reused."""
    action = request.call.action
    if request.previous and "duplicate_write" in request.previous.approvals.reasons:
        return True
    if _has_new_user_message(request, earlier_write):
        return True

    was_edited = earlier_write.changed_by not in (None, CHANGED_BY_MIDDLEWARE)
    if was_edited and not are_values_equal(earlier_write.input, action.input):
        return True  # The earlier call ran with other arguments, so its result does not apply to this one.

    for call in equal_calls:
        has_reused_result = call.decided_by == DECIDED_BY_EQUAL_CALL and call.started_at >= earlier_write.started_at
        if has_reused_result and _is_from_earlier_reply(call, action):
            return True  # The model has already been told that this is a duplicate, and repeats it anyway.

    return await _has_intervening_write(request, earlier_write)


async def _has_intervening_write(request: PolicyRequest, earlier_write: ToolAction) -> bool:
    """Return whether another write of the tool came between `earlier_write` and this call."""
    action = request.call.action
    # The calls of one reply run concurrently, so none of them comes between the others.
    concurrent_parents = {action.parent, earlier_write.parent} - {None}
    later_writes = await EqualWriteStore(request.runtime.ledger).list_in_effect(action, since=earlier_write.started_at)
    return any(write.key != earlier_write.key and write.parent not in concurrent_parents for write in later_writes)


async def _is_from_earlier_attempt(request: PolicyRequest, other_call: ToolAction) -> bool:
    """Return whether `other_call` belongs to the work that this call's transcript, or its whole task, is redoing."""
    step = request.step
    record = request.task.record
    if other_call.task == record.key:
        is_redone = other_call.path.startswith(tuple(step.redone_paths))
        return is_redone and not _is_from_current_attempt(request, other_call)

    other_record = (await request.runtime.get_task(other_call.task)).record
    is_task_redo = step.retry_path == "" or step.is_in_task_redo
    if is_task_redo and other_record.agent == record.agent and other_call.started_at < record.started_at:
        return True
    return "" in step.redone_paths and other_record.parent == record.key


def _is_from_current_attempt(request: PolicyRequest, other_call: ToolAction) -> bool:
    return other_call.task == request.task.record.key and other_call.path.startswith(request.step.retry_path or "")


async def _list_repeated_arguments(request: PolicyRequest) -> list[Any]:
    """List the arguments of this attempt's calls of the tool that reused a result, or are in the current reply."""
    tool_calls = await request.runtime.ledger.list_tool_calls(request.task.record, request.call.action.name)
    reused_arguments = [
        call.input_before_middleware
        for call in tool_calls
        if call.decided_by == DECIDED_BY_EQUAL_CALL and call.path.startswith(request.step.retry_path or "")
    ]
    reply_arguments = await _load_reply_arguments(request)
    return [*reused_arguments, *reply_arguments.values()]


async def _load_reply_arguments(request: PolicyRequest) -> dict[int, dict[str, Any]]:
    """Return the arguments of each call of this tool in the model reply that requested this call, by its index."""
    if not request.step.source:
        return {}
    exchange = await request.runtime.transcripts.get_exchange(request.step.source)
    return {
        index: add_pinned_defaults(request.spec, call.arguments)
        for index, call in enumerate(exchange.calls)
        if call.tool == request.call.action.name and isinstance(call.arguments, dict)
    }

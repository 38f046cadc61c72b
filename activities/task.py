"""The activities that begin and end a task."""

import json
from dataclasses import asdict, replace

from perdure.activities import answers, attachments, forks, member_reports, transfers
from perdure.activities.preparation import MAX_CONVERSATION_BYTES, prepare_task
from perdure.app.agent import Agent
from perdure.app.definition import Definition
from perdure.core.errors import AgentDisabledError, PerdureError, UnavailableError
from perdure.core.logging import log
from perdure.core.payloads.base import EmptyPayload
from perdure.core.payloads.contract import Budget
from perdure.core.payloads.names import make_fairness_key
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import (
    AgentRef,
    BeginTaskRequest,
    FinishTaskRequest,
    FinishTaskResult,
    TaskOutcome,
    TaskSettings,
)
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, count_bytes, make_preview
from perdure.memory import lessons
from perdure.memory.conversations import history, queue
from perdure.runtime import team_messages
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store import deployments
from perdure.store.actions import NoteAction
from perdure.store.database import Database
from perdure.store.task_files import TaskFileStore
from perdure.store.task_ids import TaskIdStore
from perdure.store.tasks import TaskRecord
from perdure.tools.catalog import build_current_definition
from perdure.tools.execution import late_outcomes

# A workflow's result holds 2 MiB in all, and JSON's escapes can make a text three times as long.
_MAX_ANSWER_BYTES = 256_000
_MAX_OUTPUT_BYTES = 800_000
_MAX_FILES = 500
_GOAL_PREVIEW_CHARS = 1000


async def begin_task(runtime: Runtime, request: BeginTaskRequest) -> TaskSettings:
    """Record a new task, pin its agent's definition, and return the settings that its workflow needs."""
    await _raise_if_served_elsewhere(runtime, request)
    if request.has_unique_id:
        await _refuse_used_id(TaskIdStore(runtime.database), request)
    agent = runtime.app.get_agent(request.input.agent)
    parent = await runtime.get_task(request.parent) if request.parent else None
    disabled_reason = await _check_enabled(runtime.database, request, agent)

    if parent:
        task = RunningTask(await _build_member_record(runtime, request, agent, parent), parent.definition)
    else:
        task = await _create_root_task(runtime, request, agent)
    record = task.record
    allowed_permissions = task.definition.agents[agent.name].permissions
    if allowed_permissions is not None:
        record.permissions = [permission for permission in record.permissions if permission in allowed_permissions]
    record.app = runtime.app.source
    await runtime.telemetry.bind_task(task)
    await _refuse_beyond_hop_limit(runtime, record)

    if disabled_reason:
        record.provisional = True
        record.reason = disabled_reason
    if record.conversation and request.sent_at and not record.trial:
        record.history = {}  # `start_turn` prepares the task, once the turns before it have ended
    elif not record.provisional:
        await prepare_task(runtime, agent, task)

    if request.has_unique_id:
        await TaskIdStore(runtime.database).record_use(record)
    task = await _record_start(runtime, task, disabled_reason)
    if task.record.history == {} and request.sent_at:
        await queue.enqueue_turn(runtime, task, request.sent_at)

    settings = await _build_settings(runtime, task, parent)
    settings.disabled = disabled_reason is not None
    return settings


async def _raise_if_served_elsewhere(runtime: Runtime, request: BeginTaskRequest) -> None:
    """Raise a retryable error if this worker lacks the agent and another worker of the task queue has it."""
    name = request.input.agent
    if not name or name in runtime.app.agents:
        return
    if await runtime.lease.is_served_by_other_worker(request.task_queue, name):
        raise UnavailableError(f"Only another worker has the agent {name!r}.", retry_after=0.3)


async def _create_root_task(runtime: Runtime, request: BeginTaskRequest, agent: Agent) -> RunningTask:
    """Build the record of a task without a parent, pin its definition, and store its input files."""
    record = _build_root_record(request, agent)
    if request.trial and request.trial.fork_action_key:
        definition = await forks.build_fork_definition(runtime, request.trial)
    else:
        definition = await build_current_definition(runtime, agent, runtime.create_tool_context(record, record.key))
    definition = await runtime.pin_definition(definition)
    record.definition = definition.key
    record.task_queue = definition.agents[agent.name].task_settings.task_queue or request.task_queue
    await _check_prices(runtime, agent.budget.restrict_to(request.input.budget), definition)
    await attachments.store_input_files(runtime, record, request.input.files or [])
    return RunningTask(record, definition)


async def _record_start(runtime: Runtime, task: RunningTask, disabled_reason: str | None) -> RunningTask:
    """Insert the task's record. Return the task as stored, which is an earlier attempt's if that inserted it first."""
    record = task.record
    is_inserted = await runtime.tasks.record_start(record) is record
    if disabled_reason:
        step = Step(task=record.key, key=compute_digest(record.key, "disabled"), path="0")
        await runtime.ledger.record_action(task.create_action(NoteAction, step, name="waiting", output=disabled_reason))
    elif is_inserted:
        runtime.telemetry.on_task_started()
    log.info("task began", task_id=record.id, agent=record.agent)
    return runtime.register_task(record, task.definition) if is_inserted else await runtime.get_task(record.key)


async def _build_settings(runtime: Runtime, task: RunningTask, parent: RunningTask | None) -> TaskSettings:
    """Return the agent's pinned settings, with the values that depend on this task and its ancestors."""
    record = task.record
    settings = task.spec.task_settings.model_copy(update={"history_events": runtime.settings.history_events})
    settings.takes_turns = record.history is not None and not task.trial
    settings.has_output_type = task.spec.output is not None
    settings.inherited_rules = await transfers.list_inherited_rules(runtime, task)
    if task.previews_enabled and not parent:
        settings.goal_preview = task.build_redacted_preview(record.goal, _GOAL_PREVIEW_CHARS)
    settings.transfer_path = transfers.get_turn_transfer_path(record)
    settings.fairness_key = make_fairness_key(record.tenant)
    settings.priority = record.priority
    ancestor = parent
    while ancestor:  # a member inherits `on_pending` and `wait`
        settings.has_pending_hook = settings.has_pending_hook or ancestor.spec.task_settings.has_pending_hook
        settings.wait_seconds = settings.wait_seconds or ancestor.spec.task_settings.wait_seconds
        ancestor = await runtime.get_task(ancestor.record.parent) if ancestor.record.parent else None
    return settings


async def wait_until_enabled(runtime: Runtime, request: AgentRef) -> EmptyPayload:
    """Fail while the agent is disabled. Temporal retries the activity, which adds nothing to the history."""
    try:
        await deployments.require_enabled(runtime.database, request.agent)
    except AgentDisabledError as error:
        raise UnavailableError(str(error)) from None
    return EmptyPayload()


async def _check_enabled(database: Database, request: BeginTaskRequest, agent: Agent) -> str | None:
    """Return why the task must wait for `agent`, or None if it is enabled.

    Raises:
        AgentDisabledError: If the agent is disabled and the task cannot wait.
    """
    try:
        await deployments.require_enabled(database, agent.name)
    except AgentDisabledError as error:
        if request.parent or request.trial or not request.waits_if_disabled:
            raise
        return str(error)
    return None


async def _refuse_beyond_hop_limit(runtime: Runtime, record: TaskRecord) -> None:
    """Record the task as failed if too long a chain of events led to it. Its event then stays in the lists."""
    max_hops = runtime.settings.max_event_hops
    if record.parent or (record.hops or 0) <= max_hops:
        return
    reason = (
        f"A chain of {record.hops} published events led to this task; the limit is {max_hops}. "
        "Check whether agents publish to each other in a loop, or raise PERDURE_MAX_EVENT_HOPS."
    )
    await runtime.tasks.record_start(replace(record, provisional=True))
    await runtime.tasks.update_task(record.key, status="failed", reason=reason, ended_at=get_utc_now())
    await runtime.telemetry.on_task_ended(record.key)
    raise PerdureError(reason)


async def finish_task(runtime: Runtime, request: FinishTaskRequest) -> FinishTaskResult:
    """Record how a task ended, and return its answer and the jobs that follow it."""
    task = await runtime.get_task(request.task)
    outcome = request.outcome
    answer, draft = await answers.load_answer(runtime, task, request)
    if joined_turn := outcome.shared_with and await runtime.tasks.get_task(outcome.shared_with):
        answer = FinishTaskResult(
            text=joined_turn.answer or "",
            output=joined_turn.output,
            handoff=joined_turn.handoff,
            files=joined_turn.output_files,
        )
    elif outcome.status == "escalated" and not task.record.parent:
        past_turns = (await history.get_past_turns(runtime, task)).history if task.record.history else None
        history_text = past_turns.shrink_to(MAX_CONVERSATION_BYTES).render_text() if past_turns else ""
        answer.handoff = await member_reports.build_handoff(runtime, task, outcome, draft, history_text)
    await answers.record_release(runtime, task, request, draft)
    if request.usage.tool_calls:
        answer.files = (await TaskFileStore(runtime.database, task.record).list_output_files())[-_MAX_FILES:]
    answer.agent = outcome.agent or (joined_turn and joined_turn.answered_by) or task.record.agent
    await runtime.tasks.update_task(
        task.record.key,
        files=list(map(asdict, answer.files)) or None,
        answered_by=None if answer.agent == task.record.agent else answer.agent,
        status=outcome.status,
        reason=outcome.reason,
        answer=answer.text,
        output=answer.output,
        handoff=answer.handoff,
        undo=request.undo and asdict(request.undo),
        conflicts=outcome.conflicts or None,
        ended_at=get_utc_now(),
    )
    await runtime.telemetry.on_task_ended(task.record.key, request.usage)
    await team_messages.mark_messages_processed(runtime, task)
    if request.usage.tool_calls:
        await late_outcomes.follow_deferred_writes(runtime, task)
    if not (task.record.parent or task.trial):
        answer.post_task_jobs = await _end_turn_and_list_jobs(runtime, task, outcome, answer.text)
        answer.reviews = await lessons.list_member_reviews(runtime, task)
    reflection = None if task.trial or outcome.shared_with else task.spec.reflection
    if reflection and await lessons.learn_from_task(runtime, task, request, reflection) and not task.record.parent:
        answer.post_task_jobs.append("reflect")
    if task.record.parent and outcome.status not in ("failed", "cancelled"):
        report = await member_reports.send_member_report(runtime, task, request, answer)
        answer = FinishTaskResult(text=report.text, report=report, agent=answer.agent)
    elif not task.record.parent:  # last, so that only the result has the real values
        answer.text, answer.output = await runtime.placeholder_store.reveal_secrets(
            task.record, [answer.text, answer.output]
        )
    runtime.evict_task(request.task)
    runtime.transcripts.evict_transcript(outcome.answer)
    log.info(
        "task ended", task_id=task.record.id, status=outcome.status, reason=outcome.reason, **asdict(request.usage)
    )
    return _truncate_result(answer, task.record.id)


def _truncate_result(answer: FinishTaskResult, task_id: str) -> FinishTaskResult:
    """Truncate `answer` to the size that a workflow's result can hold."""
    hint = f"`perdure show {task_id} --json` has it whole."
    if count_bytes(answer.text) > _MAX_ANSWER_BYTES:
        answer.text = answer.text.encode(errors="replace")[:_MAX_ANSWER_BYTES].decode(errors="ignore") + "…"
        answer.truncation_notice = f"The answer is cut at {_MAX_ANSWER_BYTES:,} bytes; {hint}"
    if len(json.dumps(answer.output)) > _MAX_OUTPUT_BYTES:
        notice = f"The output is over {_MAX_OUTPUT_BYTES:,} bytes, so it is left out; {hint}"
        answer.output = None
        answer.truncation_notice = f"{answer.truncation_notice or ''} {notice}".lstrip()
    if answer.handoff:
        answer.handoff = answer.handoff | {
            name: make_preview(answer.handoff[name], 20_000)
            for name in ("goal", "draft")
            if len(answer.handoff[name]) > 20_000
        }
    return answer


async def _end_turn_and_list_jobs(runtime: Runtime, task: RunningTask, outcome: TaskOutcome, answer: str) -> list[str]:
    """End the task's turn, and name the jobs that follow it.

    This is not called for a member. What a member has not spent goes back to its coordinator, so its review is among
    the jobs of the root task.
    """
    jobs = []
    if task.record.conversation:
        conversation = await queue.end_turn(runtime, task, outcome.status, answer)
        if not outcome.shared_with and await history.select_turns_to_summarise(runtime, task, conversation):
            jobs.append("summarise")
    if task.record.user and task.definition.memory:
        jobs.append("remember")
    if (
        (grading := task.spec.grading)
        and outcome.status != "cancelled"
        and not outcome.shared_with
        and grading.is_sampled(task.record.key)
    ):
        jobs.append("grade")
    return jobs


async def _refuse_used_id(task_ids: TaskIdStore, request: BeginTaskRequest) -> None:
    """Raise if another task has used `request.id`. A client checks this too, if it can reach the database."""
    uses = await task_ids.list_uses(request.id)
    if uses and all(use.task_key != request.key for use in uses):
        raise PerdureError(
            f"The id {request.id!r} belongs to an earlier task, whose history Temporal has deleted. Nothing was run. "
            "Give a new task a new id. For the earlier task's result, use `perdure show`."
        )


def _build_root_record(request: BeginTaskRequest, agent: Agent) -> TaskRecord:
    """Build the record of a new root task, without its definition."""
    task_input = request.input
    return TaskRecord(
        key=request.key,
        id=request.id,
        root=request.key,
        root_id=request.id,
        agent=agent.name,
        definition="",
        task_queue=request.task_queue,
        user=task_input.user,
        tenant=task_input.tenant,
        conversation=task_input.conversation,
        permissions=task_input.permissions or [],
        context=task_input.context or {},
        labels=task_input.labels or None,
        priority=task_input.priority or request.priority,
        hops=task_input.hops,
        goal=task_input.goal,
        trial=request.trial.to_payload() if request.trial else None,
        budget=asdict(task_input.budget) if task_input.budget else None,
    )


async def _build_member_record(
    runtime: Runtime, request: BeginTaskRequest, agent: Agent, parent: RunningTask
) -> TaskRecord:
    """Build the record of a new member. It has its coordinator's user, and its assignment as its goal."""
    coordinator = parent.record
    assignment = await runtime.ledger.require_action(request.assignment or "")
    record = TaskRecord(
        key=request.key,
        id=request.id,
        root=coordinator.root,
        root_id=coordinator.root_id,
        parent=coordinator.key,
        agent=agent.name,
        definition=coordinator.definition,
        task_queue=request.task_queue,
        user=coordinator.user,
        tenant=coordinator.tenant,
        permissions=coordinator.permissions,
        context=coordinator.context,
        labels=coordinator.labels,
        priority=coordinator.priority,
        hops=coordinator.hops,
        entities=coordinator.entities,
        goal=assignment.text,
        history=coordinator.history,
        salt=coordinator.salt,
        trial=(await forks.build_member_trial(runtime, parent.trial, assignment)).to_payload()
        if parent.trial
        else None,
    )
    if request.entities:
        record.entities = {
            "from": coordinator.agent,
            "value": (await runtime.ledger.require_action(request.entities)).typed_output,
        }
    if request.transfers:
        await transfers.apply_transfer(runtime, record, parent, request.transfers)
    await runtime.ledger.mark_read(record.key, [assignment])
    return record


async def _check_prices(runtime: Runtime, budget: Budget, definition: Definition) -> None:
    if budget.cost_usd:
        for spec in (spec for spec in definition.agents.values() if not spec.model_in_code):  # a call checks those
            await runtime.endpoints.require_prices(spec.model)

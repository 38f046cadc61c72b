"""The activities with which a strategy records a note, runs users' functions, and checks an answer."""

import json
from collections.abc import Sequence
from dataclasses import replace

import pydantic

from perdure.app.results import to_jsonable
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, call_hook_with_retries, describe_user_error
from perdure.core.masking.placeholders import reveal_placeholders
from perdure.core.payloads.base import BranchDecision, EmptyPayload, StepValue
from perdure.core.payloads.contract import MAX_GOAL_BYTES
from perdure.core.payloads.steps import AnswerCheckRequest, AnswerCheckResult, NoteRequest, StrategyMethodRequest
from perdure.core.payloads.task import JudgeSettings
from perdure.core.utils.text import make_preview, replace_surrogates
from perdure.core.utils.validation import describe_validation_error
from perdure.model import prompt_messages
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store import tasks
from perdure.store.action_metadata import NoteMetadata
from perdure.store.actions import CheckAction, NoteAction
from perdure.strategies.base import ActionOutput, Judge, MethodResult


async def record_note(runtime: Runtime, request: NoteRequest) -> EmptyPayload:
    """Record a value or a rendered prompt in the ledger, as a note or as a message to another agent."""
    task = await runtime.get_task(request.task)
    output = request.value
    if request.prompt_message:
        await runtime.placeholder_store.load_restored(task.masker)
        message = await prompt_messages.render_prompt_message(runtime, task, request.prompt_message, MAX_GOAL_BYTES)
        await runtime.ledger.mark_read(request.task, message.source_actions)
        await runtime.placeholder_store.save_placeholders(task.masker, task.record)
        output = message.text
    action = task.create_action(NoteAction, request, name=request.name, output=output)
    await runtime.ledger.record_action(
        action.to_message(task.record.agent, request.recipient, request.inbox) if request.recipient else action
    )
    return EmptyPayload()


async def record_branch_decision(runtime: Runtime, request: BranchDecision) -> StepValue:
    """Record a decision, unless an earlier run has, and return the recorded value."""
    root = (await runtime.get_task(request.task)).record.root
    return StepValue(value=await tasks.record_branch_decision(runtime.database, root, request.key, request.value))


async def call_strategy_method(runtime: Runtime, request: StrategyMethodRequest) -> StepValue:
    """Call a method of the agent's strategy object, which runs users' functions, and record its result."""
    task = await runtime.get_task(request.task)
    if not (action := await runtime.ledger.get_action(request.key)):
        source_actions = await prompt_messages.load_outputs(runtime, request.outputs)
        method_outputs = prompt_messages.substitute_output_keys(
            request.outputs,
            {key: ActionOutput(source.output, source.typed_output) for key, source in source_actions.items()},
        )
        strategy = runtime.get_agent(task).resolved_strategy
        ctx = runtime.create_tool_context(task.record, request.key)
        if strategy.name != task.spec.task_settings.strategy:
            raise PerdureError(
                f"This task began with the strategy {task.spec.task_settings.strategy}, which is no longer deployed. "
                "Deploy a changed strategy under a new agent name."
            )
        action = task.create_action(NoteAction, request, name=request.method, input=request.values or None)
        try:
            result: MethodResult = await getattr(strategy, request.method)(
                ctx, task.record.goal, **request.values, **method_outputs
            )
        except Exception as error:
            raise PerdureError(
                f"The {strategy.name} of agent {task.record.agent!r} failed: {describe_user_error(error)}"
            ) from None
        action.output = to_jsonable(result.text)
        action.add_metadata(NoteMetadata(value=to_jsonable(result.value), typed_output=to_jsonable(result.output)))
        action = await runtime.ledger.record_action(action)
        await runtime.ledger.mark_read(request.task, source_actions.values())
    assert isinstance(action, NoteAction)
    return StepValue(value=action.metadata.value)


async def check_answer(runtime: Runtime, request: AnswerCheckRequest) -> AnswerCheckResult:
    """Apply the output type and check functions of `request.agent` to an answer, and record the faults."""
    task = await runtime.get_task(request.task)
    if not (action := await runtime.ledger.get_action(request.key)):
        owner_task = RunningTask(replace(task.record, agent=request.agent or task.record.agent), task.definition)
        action = task.create_action(CheckAction, request, name="checks", parent=request.answer)
        if faults := await _find_faults(runtime, owner_task, request):
            action.status = "failed"
            action.output = "\n".join(faults)
        action = await runtime.ledger.record_action(action)
    if action.status == "succeeded":
        return AnswerCheckResult()
    return AnswerCheckResult(
        fault=task.build_preview(action.text, action_key=action.key) or "A check rejected the answer without a reason."
    )


async def _find_faults(runtime: Runtime, owner_task: RunningTask, request: AnswerCheckRequest) -> list[str]:
    """Validate the answer and run the checks. `owner_task` has the name of the agent whose rules apply."""
    # A check sees the answer as its user would get it.
    stored_answer = list(await runtime.transcripts.get_answer(request.answer))
    secrets = await runtime.placeholder_store.find_secrets(owner_task.masker.salt, stored_answer)
    owner_task.masker.restored_secrets |= secrets
    answer, output = reveal_placeholders(stored_answer, secrets)
    if owner_task.spec.output:
        try:
            answer = runtime.get_output_adapter(owner_task).validate_json(json.dumps(output))
        except pydantic.ValidationError as error:
            return [replace_surrogates(f"It does not fit the output type: {describe_validation_error(error)}")]
    ctx = runtime.create_tool_context(owner_task.record, request.key)
    faults = []
    for function in _list_checks(runtime.get_agent(owner_task).checks, owner_task.spec.task_settings.judges, request):
        name = getattr(function, "__name__", repr(function))
        try:
            fault = await call_hook_with_retries(function, ctx, answer)
        except Exception as error:
            raise PerdureError(f"The check {name} failed to run: {describe_user_error(error)}") from None
        # Other types are refused. A regular expression's match, for example, would count as a fault though its
        # author meant a pass.
        if not isinstance(fault, str | None):
            preview = make_preview(repr(fault), 60)
            raise PerdureError(f"The check {name} returned {preview}. Return what is wrong, as text, or None.")
        if fault:
            faults.append(owner_task.masker.mask_restored_secrets(replace_surrogates(fault)))
    return faults


def _list_checks(
    checks: Sequence[Hook | Judge], judge_settings: Sequence[JudgeSettings], request: AnswerCheckRequest
) -> list[Hook]:
    """Return the agent's check functions or, with `request.judge`, the check that decides that judge's score."""
    if request.judge is None:
        return [check for check in checks if not isinstance(check, Judge)]
    judges = [check for check in checks if isinstance(check, Judge)]
    if request.judge < len(judges) and (unsure_check := judges[request.judge].unsure):
        return [unsure_check]
    settings = judge_settings[request.judge]
    midpoint = round((settings.pass_score + settings.fail_score) / 2, 9)
    return [] if request.score >= midpoint else [lambda answer: f"The judge gave it only {request.score:g}."]

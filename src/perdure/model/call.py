"""The path of a model call: build the prompt → fit it → send it → parse the reply → record it.

1. `build_prompt` loads the transcript, and adds the new tool results, messages, files and tools.
2. `fit_to_window` and `BudgetFitter` shrink the prompt and `max_tokens` to the context window, budget and quotas.
3. `send_prompt` waits for the rate limit, reserves quota and sends one request.
4. `parse_response` extracts the text, tool calls and typed output. A malformed reply gets a `fault` and feedback.
5. `_record_reply` writes the exchange to the ledger, so that a retried activity does not call the model again.

Expected outcomes, such as `BudgetExhausted` and `SummaryRequired`, are return values. An exception means that the model
failed. The next fallback model is then tried, and after the last one Temporal may retry the activity.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime

from perdure.app.model import Model
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.steps import ModelCallResult
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.model import protocols
from perdure.model.attempts import AttemptLog
from perdure.model.budget import BudgetExhausted
from perdure.model.context import ModelCallContext
from perdure.model.fitting import BudgetFitter, FilesRejected, SummaryRequired, adjust_after_rejection, fit_to_window
from perdure.model.history import TurnContext
from perdure.model.middleware import ModelMiddlewareError
from perdure.model.prompt import Prompt
from perdure.model.prompt_builder import BuiltPrompt, build_prompt
from perdure.model.replies import ParsedResponse, parse_response
from perdure.model.transport import CompletedRequest, QuotaChanged, RequestRejected, send_prompt
from perdure.runtime import task_models
from perdure.services.providers.endpoint import StreamBuffer
from perdure.services.providers.errors import ModelCallFailedError
from perdure.store.actions import ModelAction
from perdure.store.exchange import Exchange
from perdure.tools import catalog


@dataclass(frozen=True)
class _Reply:
    """A reply's ledger row, and the exchange that the row stores as its `message`."""

    action: ModelAction
    exchange: Exchange


type _CallOutcome = _Reply | BudgetExhausted | SummaryRequired


async def get_recorded_result(attempts: AttemptLog) -> ModelCallResult | None:
    """Return the call's result if an earlier attempt has already recorded a reply in the ledger."""
    action = await attempts.runtime.ledger.get_action(attempts.request.key)
    if not isinstance(action, ModelAction):
        return None
    return _create_result(attempts, _Reply(action, action.exchange))


async def call_model(attempts: AttemptLog, turn: TurnContext) -> ModelCallResult:
    """Call the task's model, and then each fallback model in order, until one of them does not fail.

    Raises:
        UnavailableError: All models failed, and Temporal should retry the activity.
        ModelCallFailedError: The call failed permanently.
    """
    runtime = attempts.runtime
    task = attempts.task
    errors: list[PerdureError] = []
    initial_failure_count = len(attempts.failed_attempts)

    for model in await _list_models(attempts):
        started_at = get_utc_now()
        failure_count = len(attempts.failed_attempts)
        try:
            context = await ModelCallContext.create(attempts, turn, model)
            async with _open_stream(context) as stream:
                return _create_result(attempts, await _run_stages(context, stream))
        except (ModelMiddlewareError, task_models.MissingApiKeyError) as error:
            raise ModelCallFailedError(str(error), attempts.usage) from None
        except PerdureError as error:
            log.warning("model call failed", task_id=task.record.id, model=model.name, error=str(error))
            if len(attempts.failed_attempts) == failure_count:  # A failure with a ledger row is reported with that row.
                runtime.telemetry.on_model_failed(task, model.name, error, started_at)
            errors.append(error)

    raise attempts.select_error(errors, has_new_failure_row=len(attempts.failed_attempts) > initial_failure_count)


async def _run_stages(
    context: ModelCallContext, stream: StreamBuffer | None, *, files_as_text: bool = False
) -> _CallOutcome:
    """Run the five stages on one model. With `files_as_text`, images and PDFs are replaced by their extracted text."""
    started_at = get_utc_now()
    built_prompt = await build_prompt(context, files_as_text=files_as_text)

    prompt = await fit_to_window(context, built_prompt.prompt)
    if isinstance(prompt, SummaryRequired):
        return prompt

    send_outcome = await _fit_and_send(context, prompt, stream)
    match send_outcome:
        case FilesRejected():
            return await _run_stages(context, stream, files_as_text=True)
        case BudgetExhausted() if prompt.has_new_native_files and not context.request.is_partial_budget:
            # A file's text may fit a budget that the file itself exceeds.
            return await _run_stages(context, stream, files_as_text=True)
        case BudgetExhausted() | SummaryRequired():
            return send_outcome
        case CompletedRequest():
            completed_request = send_outcome

    await context.runtime.placeholder_store.save_placeholders(context.task.masker, context.task.record)
    try:
        parsed_response = await parse_response(context, built_prompt, completed_request)
    except ModelMiddlewareError as error:  # The reply is discarded, but it was billed.
        await context.attempts.record_failure(completed_request.open_request, error, completed_request.usage)
        raise

    action = _create_action(context, completed_request, parsed_response, started_at, stream)
    return await _record_reply(context, built_prompt, completed_request, _Reply(action, parsed_response.exchange))


async def _fit_and_send(
    context: ModelCallContext, prompt: Prompt, stream: StreamBuffer | None
) -> CompletedRequest | BudgetExhausted | SummaryRequired | FilesRejected:
    """Fit `prompt` to the budget and send it. Repeat while a smaller or adjusted request could succeed."""
    fitter = BudgetFitter(context, prompt)
    while True:
        fitted_prompt = await fitter.fit_prompt(prompt)
        if isinstance(fitted_prompt, BudgetExhausted):
            return fitted_prompt

        match await send_prompt(context, fitted_prompt, stream):
            case CompletedRequest() as completed_request:
                return completed_request
            case QuotaChanged():
                prompt = fitted_prompt.prompt
            case RequestRejected(error):
                adjustment = adjust_after_rejection(context, fitted_prompt, error)
                if isinstance(adjustment, SummaryRequired | FilesRejected):
                    return adjustment
                prompt = adjustment


async def _record_reply(
    context: ModelCallContext, built_prompt: BuiltPrompt, completed_request: CompletedRequest, reply: _Reply
) -> _Reply:
    """Write `reply` to the ledger and return it. If another attempt recorded a reply first, return that one."""
    runtime = context.runtime
    open_request = completed_request.open_request
    stored_action = await runtime.ledger.record_action(reply.action)
    is_first_reply = stored_action is reply.action
    stored_reply = reply if is_first_reply else _Reply(stored_action, stored_action.exchange)

    if stored_reply.exchange.request_key == open_request.key:
        runtime.run_in_background(context.attempts.close_request(open_request))
    else:  # Both attempts were billed. This can happen after a workflow reset.
        await context.attempts.record_discarded_request(open_request, reply.action.usage)

    if is_first_reply and not context.request.exchanges_to_summarize:
        transcript = completed_request.prompt.transcript.with_exchange(reply.exchange, reply.action.key)
        runtime.transcripts.advance_head(context.request.window.head, reply.action.key, transcript)
    await runtime.ledger.mark_read(context.task.record.key, built_prompt.source_actions)
    return stored_reply


async def _list_models(attempts: AttemptLog) -> list[Model]:
    """Return the model and its fallbacks. A request can name a model that replaces the agent's, as a judge does."""
    if model_fields := attempts.request.mode.model:
        return attempts.runtime.endpoints.get_fallback_chain(Model(**model_fields))
    return await task_models.get_model_chain(attempts.runtime, attempts.task)


@asynccontextmanager
async def _open_stream(context: ModelCallContext) -> AsyncIterator[StreamBuffer | None]:
    """Yield a buffer if the reply is to be streamed, and publish its partial text to clients if they may see it."""
    runtime = context.runtime
    request = context.request
    record = context.task.record
    # Clients must not see a reply before `after_model` has run, or an answer before it has passed its checks.
    is_visible = not (context.is_auxiliary or request.is_withheld or context.middleware.after_hooks)

    should_stream = runtime.settings.stream
    if should_stream is None:
        # A client cannot subscribe to a task before it exists, so the first call is streamed in case one does.
        is_first_call = not request.window.head and context.attempts.attempt_number == 1
        should_stream = is_visible and (is_first_call or await runtime.drafts.is_watched(record.root))
    stream = StreamBuffer() if should_stream and context.endpoint.supports_streaming else None
    if not (stream and is_visible):
        yield stream
        return

    def get_partial_text() -> str:
        return protocols.parse_partial_reply(context.endpoint.protocol, "".join(stream.text_chunks))

    async with runtime.drafts.publish_draft(record.root, record.key, request.key, get_partial_text):
        yield stream


def _create_action(
    context: ModelCallContext,
    completed_request: CompletedRequest,
    parsed_response: ParsedResponse,
    started_at: datetime,
    stream: StreamBuffer | None,
) -> ModelAction:
    """Create the ledger row for a reply."""
    request = context.request
    input_fields = {
        "thinking": parsed_response.thinking,
        "of": request.mode.validation_context.get("of"),
        "purpose": "summary" if request.exchanges_to_summarize else request.mode.purpose,
    }
    action = context.task.create_action(
        ModelAction,
        request,
        name=context.endpoint.name,
        parent=request.window.head,
        input={name: value for name, value in input_fields.items() if value} or None,
        output=parsed_response.exchange.text,
        attempts=context.attempts.attempt_number,
        started_at=started_at,
    )
    action.exchange = parsed_response.exchange
    if stream and stream.first_event_at:
        action.first_token = (stream.first_event_at - started_at).total_seconds()
    return action.set_usage(completed_request.usage)


def _create_result(attempts: AttemptLog, outcome: _CallOutcome) -> ModelCallResult:
    """Convert `outcome` to the workflow's payload. It has only previews, because Temporal stores it in its history."""
    match outcome:
        case BudgetExhausted(limit_name):
            return ModelCallResult(limit=limit_name, usage=attempts.usage)
        case SummaryRequired(exchange_count):
            return ModelCallResult(overflow_count=exchange_count, usage=attempts.usage)
        case _Reply(action, exchange):
            task = attempts.task
            text = exchange.text or action.thinking
            preview = task.build_preview(text, action_key=action.key)
            includes_output = action.purpose and not attempts.request.mode.extracts_entities
            return ModelCallResult(
                text=preview,
                is_truncated=task.previews_enabled and preview != " ".join(text.split()),
                digest="" if task.previews_enabled else compute_digest(text)[:8],
                calls=[catalog.create_call_summary(attempts.runtime, task, call) for call in exchange.calls],
                fault=exchange.fault,
                detail=task.build_preview(exchange.detail),
                limit=exchange.limit,
                exchange_count=exchange.window_length,
                value=exchange.output if includes_output else None,
                usage=action.usage + attempts.usage,
            )

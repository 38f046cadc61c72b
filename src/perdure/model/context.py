"""The inputs that all stages of a model call share."""

from dataclasses import dataclass

from perdure.app.model import Model
from perdure.core.payloads.steps import ModelCallRequest
from perdure.model.attempts import AttemptLog
from perdure.model.history import TurnContext
from perdure.model.middleware import ModelMiddleware
from perdure.model.profiles import ModelProfile, get_profile
from perdure.model.prompt import BYTES_PER_TOKEN
from perdure.model.request_options import ReplyLimit
from perdure.model.structured_output import ReplyType
from perdure.runtime import task_models
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.endpoint import Endpoint

# A full prompt is compacted well below its limit, so that its prefix stays cacheable for many steps.
_COMPACTION_RATIO = 0.5


@dataclass(frozen=True)
class ModelCallContext:
    """One attempt of a model call on one endpoint. Each fallback model gets a new context."""

    runtime: Runtime
    task: RunningTask
    request: ModelCallRequest
    attempts: AttemptLog
    turn: TurnContext
    endpoint: Endpoint
    profile: ModelProfile
    middleware: ModelMiddleware
    reply_limit: ReplyLimit
    reply_type: ReplyType | None  # None if the reply is free text
    max_prompt_bytes: int  # the part of the context window that the default reply limit leaves for the prompt

    @classmethod
    async def create(cls, attempts: AttemptLog, turn: TurnContext, model: Model) -> ModelCallContext:
        """Resolve the endpoint, profile, middleware and limits for a call to `model`."""
        runtime = attempts.runtime
        task = attempts.task
        endpoint = await task_models.get_endpoint(runtime, task, model)
        profile = get_profile(endpoint)
        reply_limit = ReplyLimit(endpoint, task.spec.model_settings)
        max_prompt_tokens = max(endpoint.context_window - reply_limit.max_tokens, endpoint.context_window // 4)
        return cls(
            runtime=runtime,
            task=task,
            request=attempts.request,
            attempts=attempts,
            turn=turn,
            endpoint=endpoint,
            profile=profile,
            middleware=await ModelMiddleware.load_hooks(attempts),
            reply_limit=reply_limit,
            reply_type=ReplyType.for_request(runtime, task, attempts.request.mode, profile),
            max_prompt_bytes=max_prompt_tokens * BYTES_PER_TOKEN,
        )

    @property
    def compacted_prompt_bytes(self) -> int:
        """The size to which a prompt is compacted when it exceeds `max_prompt_bytes`."""
        return int(self.max_prompt_bytes * _COMPACTION_RATIO)

    @property
    def is_auxiliary(self) -> bool:
        """Whether the call plans, routes, judges or summarises, instead of being one of the agent's own steps."""
        return bool(self.request.mode.purpose or self.request.exchanges_to_summarize)

"""The `Model` declaration."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from perdure.core.errors import InvalidValueError
from perdure.core.hooks.calling import Hook
from perdure.core.settings import ToolProtocol
from perdure.core.utils.validation import validated_dataclass


@validated_dataclass
class Model:
    """A model with options. An agent that needs no options can pass the model's name instead.

    Args:
        name: The provider and the model, as `provider:model`.
        protocol: How tool calls are encoded: `native`, `json` or `text`. None uses `PERDURE_PROTOCOL`, or else
            `native`. A `local:` model uses `json` if its chat template does not support tools.
        context_window: The maximum number of tokens in a prompt and its reply. None uses `PERDURE_CONTEXT_WINDOW`, or
            else the model's known window, or else 100,000.
        base_url: The URL of the provider's API. None uses the provider's environment variable or default.
        api_key_env: The name of the environment variable that contains the API key. Only the name is stored. None uses
            the provider's variable, or no key if `base_url` is set.
        api_key: The API key itself, or a function of `ctx` that returns it. It is never stored or displayed.
        price: US dollars per million input tokens and per million output tokens. An optional third number is the price
            of cached input tokens. None looks the price up by the model's name.
        fallback: A model that is called immediately if this one fails. Each new step tries this model first again.
        reads: The media that the model accepts in addition to text: `image`, `pdf` or both. None infers them from the
            model's name.
        requests_per_minute: A rate limit on requests, shared by all workers that use the same database.
        tokens_per_minute: A rate limit on tokens, shared by all workers that use the same database.

    Raises:
        PerdureError: If an option is invalid, or both `api_key` and `api_key_env` are set.
    """

    name: str
    _: KW_ONLY
    protocol: ToolProtocol | None = None
    context_window: PositiveInt | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api_key: str | Hook | None = Field(default=None, exclude=True, repr=False)
    price: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=2, max_length=3)] | None = None
    fallback: Model | str | None = None
    reads: tuple[Literal["image", "pdf"], ...] | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and self.api_key_env:
            raise InvalidValueError("pass api_key or api_key_env, not both", "api_key")

    @property
    def has_api_key(self) -> bool:
        """Whether this model or a fallback has an `api_key`, which a stored copy would lack."""
        return self.api_key is not None or (isinstance(self.fallback, Model) and self.fallback.has_api_key)

"""Resolving a declared `Model` to a cached `Endpoint`, and validating an agent's model settings."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pkgutil import iter_modules
from typing import Protocol, get_type_hints

from cachetools import LRUCache
from pydantic_ai import models
from pydantic_ai.settings import ModelSettings

from perdure.app.agent import Agent
from perdure.app.model import Model
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings, ToolProtocol
from perdure.core.utils.text import compute_digest, format_nearest_names
from perdure.services.providers.clients import create_model
from perdure.services.providers.endpoint import Endpoint

DEFAULT_CONTEXT_WINDOW = 100_000
_MAX_KEYED_ENDPOINTS = 1000


class LocalModelServer(Protocol):
    """A `local:` model that is being served."""

    @property
    def base_url(self) -> str:
        """The URL of its Chat Completions API."""

    @property
    def name(self) -> str:
        """The model name that requests must use."""

    @property
    def context_window(self) -> int:
        """The context window in tokens."""

    @property
    def protocol(self) -> ToolProtocol:
        """The tool protocol that its chat template supports."""


class EndpointRegistry:
    """Creates one endpoint for each model on first use. `model_override` replaces every agent's model."""

    def __init__(
        self,
        settings: Settings,
        serve_local_model: Callable[[str], Awaitable[LocalModelServer]],
        model_override: Model | None,
    ) -> None:
        self._settings = settings
        self._serve_local_model = serve_local_model
        self.model_override = model_override
        self._default_model = Model(
            settings.model,
            requests_per_minute=settings.requests_per_minute,
            tokens_per_minute=settings.tokens_per_minute,
        )
        self._endpoints: dict[str, Endpoint] = {}
        self._keyed_endpoints: LRUCache[str, Endpoint] = LRUCache(_MAX_KEYED_ENDPOINTS)
        self._creation_lock = asyncio.Lock()

    def get_fallback_chain(self, model: Model | str | None) -> list[Model]:
        """Return `model`, or the default model for None, followed by its fallbacks."""
        chain = [self.model_override or (Model(model) if isinstance(model, str) else model) or self._default_model]
        while fallback := chain[-1].fallback:
            chain.append(Model(fallback) if isinstance(fallback, str) else fallback)
        return chain

    async def get_endpoint(self, declaration: Model, api_key: str | None = None) -> Endpoint:
        """Return the endpoint for `declaration`. `api_key` is its resolved key, and each key has its own client."""
        is_keyed = bool(api_key) and not declaration.name.startswith("local:")
        endpoints = self._keyed_endpoints if is_keyed else self._endpoints
        cache_key = compute_digest(repr(declaration), declaration.api_key is None, is_keyed and api_key)
        if cache_key not in endpoints:
            async with self._creation_lock:
                if cache_key not in endpoints:
                    endpoints[cache_key] = await self._create_endpoint(declaration, api_key)
        return endpoints[cache_key]

    async def require_prices(self, model: Model | str | None) -> None:
        """Raise `PerdureError` if `model` or a fallback has no known price, which a cost budget requires."""
        for declaration in self.get_fallback_chain(model):
            (await self.get_endpoint(declaration)).require_price("budget.cost_usd")

    async def _create_endpoint(self, declaration: Model, resolved_key: str | None) -> Endpoint:
        name = declaration.name
        api_key = os.environ.get(declaration.api_key_env) if declaration.api_key_env else resolved_key
        if declaration.api_key_env and not api_key:
            raise PerdureError(f"{name} takes its key from {declaration.api_key_env}, which is not set. Set it.")

        base_url = declaration.base_url
        protocol = declaration.protocol or self._settings.protocol
        context_window = declaration.context_window or self._settings.context_window
        is_local = name.startswith("local:")
        if is_local:
            server = await self._serve_local_model(name.removeprefix("local:"))
            name = f"openai-chat:{server.name}"
            base_url = server.base_url
            protocol = protocol or server.protocol
            context_window = context_window or server.context_window

        is_separate_account = declaration.api_key is not None
        model = create_model(name, base_url, api_key, is_separate_account=is_separate_account, settings=self._settings)
        context_window = context_window or model.context_window or DEFAULT_CONTEXT_WINDOW
        return Endpoint(declaration, model, protocol or "native", context_window, is_local, resolved_key)


def validate_model_settings(agent: Agent) -> None:
    """Reject unknown or mistyped `model_settings`. Pydantic AI ignores them, so a misspelt limit would not apply."""
    types_by_setting = get_type_hints(ModelSettings)
    subject = f"The model_settings of agent {agent.name!r}"
    for name, value in agent.model_settings.items():
        if name not in types_by_setting and not _is_provider_setting(name):
            nearest_names = format_nearest_names(name, types_by_setting, 5)
            raise PerdureError(
                f"{subject} hold {name!r}, which is not one of: {nearest_names}. Provider-specific settings start "
                "with the provider's name, as openai_user does. Put any other request field in extra_body."
            )
        if name == "openai_background" and value:
            raise PerdureError(f"{subject} hold openai_background, but Perdure waits for each reply itself. Remove it.")

        setting_type = types_by_setting.get(name)
        if setting_type is int and (type(value) is not int or (name == "max_tokens" and value <= 0)):
            raise PerdureError(f"{subject} have {name}={value!r}. Give a whole number.")
        if setting_type is float and type(value) not in (int, float):
            raise PerdureError(f"{subject} have {name}={value!r}. Give a number.")


def _is_provider_setting(name: str) -> bool:
    return any(name.startswith(f"{module.name}_") for module in iter_modules(models.__path__))

"""Creation of provider clients, and the rules for which credentials each server may receive."""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Container
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

import httpx2
from pydantic_ai import exceptions, models, providers
from pydantic_ai.providers.gateway import gateway_provider

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.core.utils.text import describe_error

if TYPE_CHECKING:
    from perdure.services.providers import bedrock, openai_compatible
else:
    bedrock = lazy.import_lazily("perdure.services.providers.bedrock")
    openai_compatible = lazy.import_lazily("perdure.services.providers.openai_compatible")


# A provider without a key reads one from its environment variable. This dummy key prevents that, and is then removed
# from each request.
_DUMMY_KEY = "perdure-has-no-key"
# The parameter names that providers use for the base URL and the API key.
_URL_PARAMETERS = ("base_url", "azure_endpoint", "api_base")
_KEY_PARAMETERS = ("api_key", "token")
# OpenAI's and Anthropic's SDKs add headers from these variables to every request, whichever server it is for.
_HEADER_VARIABLES_BY_SDK = {"openai_client": "OPENAI_CUSTOM_HEADERS", "anthropic_client": "ANTHROPIC_CUSTOM_HEADERS"}
_VARIABLES_BY_ACCOUNT_HEADER = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_FIRST_PARTY_PROVIDERS = ("openai", "anthropic", "azure")
_EXTRAS_BY_PROVIDER = {"bedrock": "bedrock", "google": "gemini"}

# Set this to a list to collect the HTTP responses of a call. They have the usage, which Pydantic AI's errors omit.
CAPTURED_RESPONSES: ContextVar[list[httpx2.Response] | None] = ContextVar("responses", default=None)


def create_model(
    name: str,
    base_url: str | None,
    api_key: str | None,
    *,
    is_separate_account: bool = False,
    settings: Settings | None = None,
) -> models.Model:
    """Create the Pydantic AI model for a name such as `openai:NAME`. `create_provider` describes the other arguments.

    Raises:
        PerdureError: The name is invalid, or the provider's key or package is missing.
    """
    remedy = "PERDURE_MODEL and an agent's model take names like openai:NAME, anthropic:NAME or openai-chat:NAME."
    if ":" not in name.strip(":"):
        raise PerdureError(f"The model {name!r} names no provider. {remedy}")
    provider_factory = partial(
        create_provider, base_url=base_url, api_key=api_key, is_separate_account=is_separate_account, settings=settings
    )
    try:
        model = models.infer_model(name, provider_factory)
    except exceptions.UserError as error:
        key_variable = re.search(r"[A-Z_]+_(KEY|TOKEN)", str(error))
        raise PerdureError(
            f"{name} needs a key. Set {key_variable[0]}." if key_variable else f"{error}. {remedy}"
        ) from None
    except ImportError as error:
        extra = _EXTRAS_BY_PROVIDER.get(re.split("[:-]", name.removeprefix("gateway/"))[0])
        remedy = f"Install Perdure with its extra `{extra}`, as in: pip install '.[{extra}]'" if extra else str(error)
        raise PerdureError(f"{name} needs a package that is not installed. {remedy}") from None
    except PerdureError:
        raise
    except Exception as error:
        raise PerdureError(f"Cannot use the model {name!r}: {describe_error(error)}. {remedy}") from None
    if not is_instance_by_name(model, "OpenAIChatModel"):
        return model
    return openai_compatible.wrap_chat_model(model)


def is_instance_by_name(model: models.Model, class_name: str) -> bool:
    """Test `isinstance` by class name. Importing the class would import an SDK that the worker may never need."""
    return any(base_class.__name__ == class_name for base_class in type(model).__mro__)


def create_provider(
    provider_name: str,
    base_url: str | None = None,
    api_key: str | None = None,
    *,
    is_separate_account: bool = False,
    settings: Settings | None = None,
) -> providers.Provider[Any]:
    """Create a provider with its SDK's retries disabled.

    The credentials in a provider's environment variables are sent only to its default address. A server at `base_url`
    receives only `api_key`. So does the default address if `is_separate_account`, as for a tenant's own key.
    """
    uses_environment = not (base_url or is_separate_account)
    if provider_name == "bedrock":
        return bedrock.create_provider(
            settings or Settings.load(), base_url, api_key, uses_environment=uses_environment
        )

    effective_key = api_key or (None if uses_environment else _DUMMY_KEY)
    provider_factory: Any = providers.infer_provider_class(provider_name)
    parameter_names = inspect.signature(provider_factory).parameters
    options: dict[str, Any]
    if provider_name.startswith("gateway/"):
        provider_factory = partial(gateway_provider, provider_name.removeprefix("gateway/"))
        options = {"base_url": base_url, "api_key": effective_key}
    else:
        options = _build_provider_options(provider_name, parameter_names, base_url, effective_key)

    if sdk_name := next((name for name in _HEADER_VARIABLES_BY_SDK if name in parameter_names), None):
        http_client = models.create_async_httpx2_client()
        provider: providers.Provider[Any] = provider_factory(**options, http_client=http_client)
        http_client.event_hooks["response"].append(_capture_response)
        if not (uses_environment and provider_name.startswith(_FIRST_PARTY_PROVIDERS)):
            credential_filter = _create_credential_filter(_HEADER_VARIABLES_BY_SDK[sdk_name], api_key)
            http_client.event_hooks["request"].append(credential_filter)
    else:
        provider = provider_factory(**options)

    if hasattr(provider.client, "max_retries"):
        provider.client.max_retries = 0  # Temporal makes the retries.
    return provider


def _build_provider_options(
    provider_name: str, parameter_names: Container[str], base_url: str | None, key: str | None
) -> dict[str, Any]:
    """Return the base URL and the API key under the parameter names that the provider accepts."""
    options = {}
    for value, candidate_names in ((base_url, _URL_PARAMETERS), (key, _KEY_PARAMETERS)):
        parameter_name = next((name for name in candidate_names if name in parameter_names), None)
        if value and not parameter_name:
            raise PerdureError(
                f"The provider {provider_name} cannot be given {'a base_url' if base_url else 'an api_key_env'}. "
                "Remove it, or use openai-chat:NAME if the server has chat completions."
            )
        if value and parameter_name:
            options[parameter_name] = value
    if "azure_endpoint" in parameter_names and (endpoint := base_url or os.environ.get("AZURE_OPENAI_ENDPOINT")):
        return options | _build_azure_options(endpoint)
    return options


def _build_azure_options(url: str) -> dict[str, str]:
    """Convert an Azure URL to provider options.

    Azure's older API needs a version, from the URL or from OPENAI_API_VERSION. Without one, its v1 API is used.
    """
    parts = urlsplit(url)
    endpoint = parts._replace(query="").geturl().rstrip("/")
    endpoint = re.sub("/(responses|chat/completions)$", "", endpoint)  # as in the portal's "Target URI"
    if endpoint.endswith("/v1") or (parts.hostname or "").endswith(".models.ai.azure.com"):
        return {"azure_endpoint": endpoint}
    endpoint = re.sub(r"/openai(/deployments/.*)?$", "", endpoint)
    if version := parse_qs(parts.query).get("api-version", [os.environ.get("OPENAI_API_VERSION")])[0]:
        return {"azure_endpoint": endpoint, "api_version": version}
    return {"azure_endpoint": f"{endpoint}/openai/v1"}


def _create_credential_filter(
    headers_variable: str, api_key: str | None
) -> Callable[[httpx2.Request], Awaitable[None]]:
    """Create a request hook that removes the dummy key and the headers that the SDK read from the environment."""
    lines = (line.partition(":") for line in os.environ.get(headers_variable, "").splitlines())
    environment_headers = {name.strip().lower(): value.strip() for name, _, value in lines}
    environment_headers |= {
        name.lower(): os.environ.get(variable, "") for name, variable in _VARIABLES_BY_ACCOUNT_HEADER.items()
    }

    async def remove_credentials(request: httpx2.Request) -> None:
        for name, value in list(request.headers.items()):
            # A header from the environment has overwritten the model's own key, so restore that key.
            if api_key and name == "authorization" and environment_headers.get(name) == value:
                request.headers[name] = f"Bearer {api_key}"
            elif _DUMMY_KEY in value or environment_headers.get(name) == value:
                del request.headers[name]

    return remove_credentials


async def _capture_response(response: httpx2.Response) -> None:
    if (responses := CAPTURED_RESPONSES.get()) is not None:
        responses.append(response)

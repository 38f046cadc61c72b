"""Serves a local model with llama.cpp, behind an OpenAI-compatible API on loopback."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from perdure.core.settings import Settings, ToolProtocol
from perdure.services.local_servers.processes import (
    LOOPBACK_HOST,
    Command,
    find_free_ports,
    require_unix,
    run_child_server,
)
from perdure.services.local_servers.programs import ensure_program
from perdure.services.local_servers.weights import ensure_gguf_file

# A model's maximum context window can need tens of gigabytes, so a larger window must be configured explicitly.
DEFAULT_CONTEXT_WINDOW = 8192
LOAD_TIMEOUT_SECONDS = 600
_PROMPT_CACHE_MEBIBYTES = 2048


@dataclass(frozen=True)
class LocalModel:
    """A model that a running llama.cpp server provides.

    Attributes:
        base_url: The root of the OpenAI-compatible API.
        name: The model name to send in requests.
        context_window: The maximum number of tokens in one request, including the reply.
        protocol: The tool calling protocol that the model's chat template supports.
    """

    base_url: str
    name: str
    context_window: int
    protocol: ToolProtocol


@asynccontextmanager
async def serve_local_model(spec: str, settings: Settings) -> AsyncIterator[LocalModel]:
    """Run a server for the model `local:<spec>`. The weights and llama.cpp are downloaded first if necessary."""
    require_unix()
    model_path = await ensure_gguf_file(spec, settings.cache)
    executable = await ensure_program("llama-server", "llama.cpp", settings.cache)

    model_name = Path(spec).name.removesuffix(".gguf") or model_path.stem
    [port] = find_free_ports(1)
    url = f"http://{LOOPBACK_HOST}:{port}"
    command: Command = [
        executable,
        *("--model", model_path, "--alias", model_name, "--host", LOOPBACK_HOST, "--port", port, "--no-webui"),
        *("--ctx-size", settings.context_window or DEFAULT_CONTEXT_WINDOW),
        # Several slots would share one context window, which parallel requests could overflow. With one slot, requests
        # queue. The prompt cache saves agents that alternate from evaluating their prompts again.
        *("--parallel", 1, "--cache-ram", _PROMPT_CACHE_MEBIBYTES),
    ]
    server_properties: dict[str, Any] = {}

    async def try_load_properties() -> bool:
        try:
            response = await client.get(f"{url}/props")
            server_properties.update(response.raise_for_status().json())
        except httpx2.HTTPError:
            return False
        return True

    remedy = (
        f"Check that {model_path} is a complete chat model, and that it fits in memory with PERDURE_CONTEXT_WINDOW."
    )
    async with (
        httpx2.AsyncClient(trust_env=False) as client,
        run_child_server(
            "llama.cpp's server", command, try_load_properties, remedy=remedy, timeout_seconds=LOAD_TIMEOUT_SECONDS
        ),
    ):
        # The server caps the requested window at the length that the model was trained for.
        context_window = server_properties["default_generation_settings"]["n_ctx"]
        protocol = _choose_tool_protocol(server_properties.get("chat_template_caps", {}))
        yield LocalModel(f"{url}/v1", model_name, context_window, protocol)


def _choose_tool_protocol(template_capabilities: dict[str, bool]) -> ToolProtocol:
    """Choose native tool calls only if the chat template renders both tool definitions and earlier calls.

    With any other template, llama.cpp omits them from the prompt without reporting an error.
    """
    if template_capabilities.get("supports_tools") and template_capabilities.get("supports_tool_calls"):
        return "native"
    return "json"

"""Ways to put a scripted model behind an agent, or to call it with no worker."""

from contextlib import ExitStack

import pytest
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import ModelRequestParameters

from perdure import Model
from perdure.core.settings import Settings
from perdure.services.providers.endpoint import StreamBuffer
from perdure.services.providers.registry import EndpointRegistry
from perdure.testing import ScriptedModel


@pytest.fixture
def start_model_server():
    """`start_model_server(*replies)`: a scripted server, for tests that declare their own `Model`."""
    with ExitStack() as stack:
        yield lambda *replies: stack.enter_context(ScriptedModel(*replies))


@pytest.fixture
def create_claude_model(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test")
    return lambda server, name="claude-sonnet-5-5", **options: Model(
        f"anthropic:{name}", base_url=server.url.removesuffix("/v1"), api_key_env="ANTHROPIC_API_KEY", **options
    )


async def send_request(model, *, stream=False):
    """One request to a model, with no worker around it."""
    endpoint = await EndpointRegistry(Settings(), None, None).get_endpoint(model)
    messages = [ModelRequest.user_text_prompt("Count.")]
    buffer = StreamBuffer() if stream else None
    return await endpoint.send_request(messages, {"max_tokens": 100}, ModelRequestParameters(), buffer)


def disable_transcript_cache(harness):
    """Have every step read its transcript from the database, as if each ran on another worker."""
    transcripts = harness.plugin.runtime.transcripts
    transcripts.advance_head = transcripts.cache_output = lambda *_: None

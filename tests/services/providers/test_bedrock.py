"""Amazon Bedrock, through boto3, on a scripted Converse API that enforces its documented limits."""

import asyncio
import base64
import io
import json
import os
import struct
import sys
import zlib

import pytest
from aiohttp import web
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import ModelRequestParameters
from pypdf import PdfWriter

from perdure import Agent, File, Model, PerdureError
from perdure.core.errors import UnavailableError
from perdure.core.settings import Settings
from perdure.services.providers.errors import ContextOverflowError
from perdure.services.providers.registry import EndpointRegistry
from tests.support import http_mocks
from tests.support.documents import build_pdf
from tests.support.models import send_request
from tests.support.shop import shop as shop

CLAUDE = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
USAGE = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
STOCK_CALL = {"toolUse": {"toolUseId": "use_1", "name": "stock", "input": {"item": "fig"}}}


def create_error(status, code, message):
    return web.json_response({"message": message}, status=status, headers={"x-amzn-ErrorType": code})


def encode_event(event_type, payload):
    """Return one message of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in {":message-type": "event", ":event-type": event_type}.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack("!I", zlib.crc32(message))


def create_stream(*texts):
    events = [
        ("messageStart", {"role": "assistant"}),
        *(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}) for text in texts),
        ("contentBlockStop", {"contentBlockIndex": 0}),
        ("messageStop", {"stopReason": "end_turn"}),
        ("metadata", {"usage": USAGE}),
    ]
    return web.Response(body=b"".join(encode_event(*event) for event in events))


def get_blocks(body, kind):
    return [block[kind] for message in body["messages"] for block in message["content"] if kind in block]


class Bedrock:
    def __init__(self):
        self.url = None
        self.replies = []  # lists of content blocks
        self.error = None
        self.barrier = None
        self.bodies = []
        self.authorizations = []

    async def handle(self, request):
        self.bodies.append(body := await request.json())
        self.authorizations.append(request.headers.get("Authorization"))
        if self.barrier:
            await self.barrier.wait()
        if self.error:
            return create_error(*self.error)
        sizes = [len(base64.b64decode(document["source"]["bytes"])) for document in get_blocks(body, "document")]
        if len(sizes) > 5 or max(sizes, default=0) > 4_500_000:
            return create_error(400, "ValidationException", "You can include up to 5 documents of 4.5 MB.")
        if request.path.endswith("/converse-stream"):
            return create_stream("Sev", "en.")
        content = self.replies.pop(0) if self.replies else [{"text": "Seven."}]
        return web.json_response(
            {
                "output": {"message": {"role": "assistant", "content": content}},
                "stopReason": "tool_use" if "toolUse" in content[-1] else "end_turn",
                "usage": USAGE,
            }
        )


@pytest.fixture
async def bedrock(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = Bedrock()
    async with http_mocks.serve_http(server.handle) as server.url:
        variables = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ACCESS_KEY_ID": "worker-id",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-key",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": server.url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


def create_pdfs(count, prefix="Invoice"):
    return [File(f"{prefix}-{number}.pdf", data=build_pdf(f"{prefix} number {number}")) for number in range(count)]


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        ((429, "ThrottlingException", "Too many tokens, please wait."), UnavailableError, "HTTP 429, Too many tokens"),
        ((503, "ServiceUnavailableException", "Try later."), UnavailableError, "HTTP 503, Try later"),
        ((400, "ValidationException", "Input is too long for requested model."), ContextOverflowError, "window"),
        ((403, "AccessDeniedException", "No bedrock:InvokeModel."), PerdureError, "refused the key.*InvokeModel"),
    ],
)
async def test_an_attempt_is_one_request_and_its_error_is_classified(bedrock, error, expected_type, expected_message):
    bedrock.error = error
    with pytest.raises(PerdureError, match=expected_message) as error_info:
        await send_request(Model(CLAUDE))
    assert type(error_info.value) is expected_type
    assert len(bedrock.bodies) == 1


async def test_a_reply_is_streamed(bedrock):
    response = await send_request(Model(CLAUDE), stream=True)
    assert response.text == "Seven."
    assert response.usage.input_tokens == 100


async def test_more_than_forty_calls_run_at_once(bedrock):
    bedrock.barrier = asyncio.Barrier(60)
    endpoint = await EndpointRegistry(Settings(), None, None).get_endpoint(Model(CLAUDE))
    messages = [ModelRequest.user_text_prompt("Count.")]
    calls = [endpoint.send_request(messages, {"max_tokens": 9}, ModelRequestParameters(), None) for _ in range(60)]
    try:
        responses = await asyncio.wait_for(asyncio.gather(*calls), 60)
    finally:
        await bedrock.barrier.abort()
    assert {response.text for response in responses} == {"Seven."}


async def test_the_workers_credentials_continuely_to_its_own_endpoint(bedrock, monkeypatch):
    await send_request(Model(CLAUDE))
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "worker-key")
    monkeypatch.setenv("HOUSE_KEY", "house-key")
    await send_request(Model(CLAUDE))
    await send_request(Model(CLAUDE, base_url=bedrock.url))
    await send_request(Model(CLAUDE, base_url=bedrock.url, api_key_env="HOUSE_KEY"))
    assert bedrock.authorizations[0].startswith("AWS4-HMAC-SHA256 Credential=worker-id/")
    assert bedrock.authorizations[1:] == ["Bearer worker-key", None, "Bearer house-key"]


async def test_a_missing_region_is_named(bedrock, monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(PerdureError, match="Set AWS_REGION"):
        await send_request(Model(CLAUDE))


async def test_a_missing_package_names_the_extra(bedrock, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "perdure.services.providers.bedrock", raising=False)
    with pytest.raises(PerdureError, match=r"pip install '\.\[bedrock\]'"):
        await send_request(Model(CLAUDE))


async def test_a_pdf_is_sent_with_citations_and_a_cited_answer_is_whole(start_harness, bedrock, shop):
    citation = {"title": "Document 1", "sourceContent": [{"text": "Invoice number 0"}]}
    cited_block = {"citationsContent": {"content": [{"text": "number 0"}], "citations": [citation]}}
    bedrock.replies = [[cited_block, STOCK_CALL], [{"text": "It is "}, cited_block, {"text": "."}]]
    harness = await start_harness(shop.create_agent(), model=Model(CLAUDE), stream=False)
    assert (await harness.run("Read.", files=create_pdfs(1))).answer == "It is number 0."
    citations = [document.get("citations") for body in bedrock.bodies for document in get_blocks(body, "document")]
    assert citations == [{"enabled": True}] * 2


async def test_pdfs_beyond_the_limits_are_sent_as_text(start_harness, bedrock):
    writer = PdfWriter(io.BytesIO(build_pdf("The large contract")))
    writer.add_attachment("padding", os.urandom(4_600_000))
    writer.write(buffer := io.BytesIO())
    harness = await start_harness(Agent("a"), model=Model(CLAUDE), stream=False)
    await harness.run("Read.", files=[File("large.pdf", data=buffer.getvalue()), *create_pdfs(6)])
    [body] = bedrock.bodies
    text = " ".join(get_blocks(body, "text"))
    assert len(get_blocks(body, "document")) == 5
    assert "The large contract" in text
    assert "Invoice number 5" in text


async def test_a_request_holds_the_newest_five_pdfs_of_a_transcript(start_harness, bedrock):
    def fetch_receipts() -> list[File]:
        return create_pdfs(3, "Receipt")

    bedrock.replies = [[{"toolUse": {"toolUseId": "use_1", "name": "fetch_receipts", "input": {}}}]]
    harness = await start_harness(Agent("a", tools=[fetch_receipts]), model=Model(CLAUDE), stream=False)
    await harness.run("Read.", files=create_pdfs(4))
    assert [len(get_blocks(body, "document")) for body in bedrock.bodies] == [4, 5]

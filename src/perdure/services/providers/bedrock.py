"""The client for Amazon Bedrock. It replaces Pydantic AI's default, which retries and has a small connection pool."""

import os

import boto3
from botocore import UNSIGNED
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config
from pydantic_ai.providers.bedrock import BedrockProvider

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings


def create_provider(
    settings: Settings, base_url: str | None, api_key: str | None, *, uses_environment: bool
) -> BedrockProvider:
    """Create a provider. It sends the worker's AWS credentials only with `uses_environment` and no `api_key`."""
    session = boto3.Session()
    region = session.region_name or os.environ.get("AWS_REGION")
    if not region:
        raise PerdureError("Bedrock needs a region. Set AWS_REGION.")
    if uses_environment:
        api_key = api_key or os.environ.get("AWS_BEARER_TOKEN_BEDROCK")
    config = Config(
        retries={"total_max_attempts": 1},  # Temporal makes the retries, and the ledger counts each attempt
        max_pool_connections=settings.max_activities,  # Pydantic AI allows as many concurrent calls as this
        read_timeout=float(os.environ.get("AWS_READ_TIMEOUT") or settings.model_timeout_seconds),
        connect_timeout=float(os.environ.get("AWS_CONNECT_TIMEOUT") or 60),
    )
    if api_key or not uses_environment:
        config = config.merge(Config(signature_version=UNSIGNED))
    client = session.client("bedrock-runtime", region_name=region, endpoint_url=base_url, config=config)

    def add_api_key(request: AWSPreparedRequest, **_: object) -> None:
        request.headers["Authorization"] = f"Bearer {api_key}"

    if api_key:
        client.meta.events.register("before-send", add_api_key)
    return BedrockProvider(bedrock_client=client)

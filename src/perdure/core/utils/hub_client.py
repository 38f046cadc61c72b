"""Configuration of the HTTP client that `huggingface_hub` shares between all of its downloads."""

from functools import partial
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import constants

MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def limit_hub_timeouts() -> None:
    """Cap the timeouts that `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` set at `MAX_TIMEOUT_SECONDS`.

    httpx2 raises `OverflowError` for a timeout above about 24 days. The variables override the library's timeout
    arguments, so the cap is applied to each request. If neither variable exceeds the cap, the client is not replaced.
    """
    if max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT) <= MAX_TIMEOUT_SECONDS:
        return
    event_hooks: dict[str, list[Any]] = huggingface_hub.get_session().event_hooks
    if _cap_request_timeouts in event_hooks["request"]:
        return
    event_hooks = {**event_hooks, "request": [*event_hooks["request"], _cap_request_timeouts]}
    # A factory, because the library discards its client after a connection error.
    client_factory = partial(httpx2.Client, event_hooks=event_hooks, follow_redirects=True, timeout=None)
    huggingface_hub.set_client_factory(client_factory)


def _cap_request_timeouts(request: httpx2.Request) -> None:
    request.extensions["timeout"] = {
        phase: None if seconds is None else min(seconds, MAX_TIMEOUT_SECONDS)
        for phase, seconds in request.extensions["timeout"].items()
    }

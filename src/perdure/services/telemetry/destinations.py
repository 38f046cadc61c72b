"""Reads the trace destinations from OpenTelemetry's and Langfuse's environment variables, without importing an SDK."""

import math
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from perdure.core.errors import PerdureError

_LANGFUSE_CLOUD_URL = "https://cloud.langfuse.com"
_EXAMPLE_COLLECTOR_URL = "http://localhost:4318"


@dataclass(frozen=True)
class LangfuseConfig:
    """The address, credentials and tracing options of a Langfuse project."""

    url: str
    public_key: str
    secret_key: str = field(repr=False)
    environment: str | None
    release: str | None
    sample_rate: float


def read_exporter_names() -> set[str]:
    """Return the configured subset of `otlp` and `console`. Setting an OTLP endpoint implies `otlp`.

    Raises:
        PerdureError: The exporter, the protocol or the endpoint is invalid or unsupported.
    """
    endpoint_variable = _find_set_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    default_exporter = "otlp" if endpoint_variable else "none"
    exporter_list = _read_variable("OTEL_TRACES_EXPORTER").lower() or default_exporter
    exporter_names = {name.strip() for name in exporter_list.split(",")}
    if "none" in exporter_names or _is_sdk_disabled():
        return set()
    if not exporter_names <= {"otlp", "console"}:
        raise PerdureError(f"OTEL_TRACES_EXPORTER={exporter_list!r} is not supported. Use otlp, console or none.")

    if "otlp" in exporter_names:
        _validate_otlp_protocol()
        if endpoint_variable:
            _read_http_url(endpoint_variable, _EXAMPLE_COLLECTOR_URL)
    return exporter_names


def read_langfuse_config() -> LangfuseConfig | None:
    """Return the Langfuse configuration, or None if no key is set or tracing is disabled.

    Raises:
        PerdureError: Only one key is set, or the URL or the sample rate is invalid.
    """
    keys_by_variable = {name: _read_variable(name) for name in ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")}
    is_disabled = _read_variable("LANGFUSE_TRACING_ENABLED").lower() == "false" or _is_sdk_disabled()
    if is_disabled or not any(keys_by_variable.values()):
        return None
    for name, key in keys_by_variable.items():
        if not key:
            raise PerdureError(f"Langfuse needs both of its keys, and {name} is not set. Set it, or unset the other.")

    sample_rate = _read_sample_rate()
    url_variable = _find_set_variable("LANGFUSE_BASE_URL", "LANGFUSE_HOST")
    return LangfuseConfig(
        url=_read_http_url(url_variable, _LANGFUSE_CLOUD_URL) if url_variable else _LANGFUSE_CLOUD_URL,
        public_key=keys_by_variable["LANGFUSE_PUBLIC_KEY"],
        secret_key=keys_by_variable["LANGFUSE_SECRET_KEY"],
        environment=_read_variable("LANGFUSE_TRACING_ENVIRONMENT") or None,
        release=_read_variable("LANGFUSE_RELEASE") or None,
        sample_rate=sample_rate,
    )


def _validate_otlp_protocol() -> None:
    variable = _find_set_variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if variable and _read_variable(variable) != "http/protobuf":
        raise PerdureError(
            f"{variable}={_read_variable(variable)!r} is not supported. "
            "Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf "
            "and use the collector's HTTP port, usually 4318; or set OTEL_TRACES_EXPORTER=none."
        )


def _read_sample_rate() -> float:
    value = _read_variable("LANGFUSE_SAMPLE_RATE")
    try:
        sample_rate = float(value or 1)
    except ValueError:
        sample_rate = math.nan
    if not 0 <= sample_rate <= 1:
        raise PerdureError(f"LANGFUSE_SAMPLE_RATE={value!r} is invalid. Set it to a number from 0 to 1.")
    return sample_rate


def _read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _find_set_variable(*names: str) -> str | None:
    """Return the first of `names` whose environment variable is not empty."""
    return next(filter(_read_variable, names), None)


def _is_sdk_disabled() -> bool:
    return _read_variable("OTEL_SDK_DISABLED").lower() == "true"


def _read_http_url(variable: str, example_url: str) -> str:
    url = _read_variable(variable)
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:  # the message omits the value, which may contain a password
        raise PerdureError(f"{variable} is not an HTTP address. Set it to a URL such as {example_url}, or unset it.")
    return url.rstrip("/")

"""Settings, read from `PERDURE_*` environment variables."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from perdure.core.errors import PerdureError

DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM3-3B"
ToolProtocol = Literal["native", "json", "text"]
MAX_RETENTION_DAYS = 36_500
WebUrl = Annotated[str, Field(pattern=r"^https?://[^\s?#]+$"), AfterValidator(lambda url: url.rstrip("/"))]
_PREFIX = "PERDURE_"
# Kubernetes gives every pod variables like these for each service, such as one named `perdure` or `perdure-db`.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT(_\w+)?)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?=)")


class Settings(BaseSettings):
    """The configuration of one process. docs/reference/commands.md describes each variable."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: Path(".perdure").absolute())
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("perdure"))
    database_url: str | None = Field(default=None, repr=False)
    files_url: str | None = Field(default=None, repr=False)
    qdrant_url: str | None = None
    qdrant_api_key: SecretStr | None = None
    qdrant_collection: str = Field(default="perdure", pattern=r"^[\w-]{1,200}$")
    embedder: str = "local:Xenova/all-MiniLM-L6-v2"
    model: str = DEFAULT_MODEL
    protocol: ToolProtocol | None = None
    context_window: PositiveInt | None = None
    stream: bool | None = None
    model_timeout_seconds: PositiveFloat = 600
    model_retry_seconds: PositiveFloat = 900
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    task_queue: str = "perdure"
    one_queue: bool = False
    history_events: int = Field(default=4000, ge=20, le=40_000)
    max_event_hops: int = Field(default=8, ge=1)
    lease_seconds: PositiveFloat = 6
    settle_seconds: PositiveFloat = 2
    max_activities: PositiveInt = 1000
    hook_timeout_seconds: PositiveFloat = 60
    tool_threads: PositiveInt = 20
    drain_seconds: PositiveFloat = 25
    health_port: int | None = Field(default=None, ge=1, le=65535)
    health_host: str = "127.0.0.1"
    trace_content: bool | None = None  # if this is unset, only Langfuse gets content
    previews: bool = True
    encryption_keys: SecretStr | None = None
    codec_token: SecretStr | None = None
    retention_days: float | None = Field(default=None, gt=0, le=MAX_RETENTION_DAYS)
    server_url: WebUrl | None = None
    temporal_ui_url: WebUrl | None = None
    auth_secret: SecretStr | None = None
    auth_issuer: str | None = None
    auth_audience: str | None = None
    auth_claims: str | None = None
    auth_staff_tenant: str | None = None
    auth_client_id: str | None = None
    auth_client_secret: SecretStr | None = None
    auth_scopes: str = "openid"
    auth_organization: str | None = None
    cors_origins: str = ""
    starts_per_minute: PositiveInt = 300
    streams_per_caller: PositiveInt = 100
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @field_validator("home", "cache")
    @classmethod
    def _make_absolute(cls, path: Path) -> Path:
        """Expand `~`, which an env file does not. Make the path absolute, since an app may change directory."""
        return path.expanduser().absolute()

    @field_validator("log_level", "protocol", mode="before")
    @classmethod
    def _normalize_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_unknown_variables(self) -> Self:
        """Refuse a misspelt setting, which would leave its default in force.

        The message shows no values, since one may be a key.
        """
        valid_names = [name.upper() for name in type(self).model_fields]
        messages = []
        for name, value in sorted(os.environ.items()):
            setting = name.upper().removeprefix(_PREFIX)
            is_perdure_variable = name.upper().startswith(_PREFIX) and not _SERVICE_LINK.match(f"{name}={value}")
            if is_perdure_variable and value and setting not in valid_names:
                messages.append(
                    f"{name} is not a setting; the nearest is {_PREFIX}{_find_nearest_name(setting, valid_names)}."
                )
        if messages:
            raise PerdureError(f"{' '.join(messages)} Correct the name, or unset the variable.")
        return self

    @classmethod
    def load(cls) -> Self:
        """Read the settings from the environment. Raises `PerdureError` if a variable is unknown or invalid."""
        try:
            return cls()
        except ValidationError as error:
            messages = (
                f"PERDURE_{str(detail['loc'][0]).upper()}={detail['input']!r}: {detail['msg']}"
                for detail in error.errors()
            )
            raise PerdureError(f"{'; '.join(messages)}. Correct the variable, or unset it.") from None


def _find_nearest_name(invalid_name: str, valid_names: list[str]) -> str:
    """Return the entry of `valid_names` that is most similar to `invalid_name`.

    A name that contains `invalid_name` as whole words is preferred, so PORT suggests HEALTH_PORT.
    """
    containing_names = [name for name in valid_names if f"_{invalid_name}_" in f"_{name}_"]
    return get_close_matches(invalid_name, containing_names or valid_names, n=1, cutoff=0)[0]

"""Types of command-line options that several commands share."""

import json
from typing import Annotated, Any

from cyclopts import Parameter, validators

from perdure.core.errors import PerdureError

JSON_LIMIT = 10_000  # default --limit with --json; high, because a program may not detect truncation

Flag = Annotated[bool, Parameter(negative="")]
AsJson = Annotated[bool, Parameter(negative="", help="Print JSON, for programs.")]
StringList = Annotated[list[str] | None, Parameter(negative="")]
Labels = Annotated[list[str] | None, Parameter(negative="", help="A label, as NAME=VALUE. Repeat it for more.")]
Limit = Annotated[int, Parameter(validator=validators.Number(gt=0, lte=1_000_000))]
Port = Annotated[int | None, Parameter(validator=lambda _, port: _check_port(port))]
Tenant = Annotated[str | None, Parameter(help="In this tenant. Without it, those of no tenant.")]


def parse_labels(label_options: list[str] | None) -> dict[str, str] | None:
    """Parse `--label NAME=VALUE` options. Returns None if there are none."""
    if invalid_options := [label_option for label_option in label_options or () if "=" not in label_option]:
        raise PerdureError(f"--label takes NAME=VALUE, such as job=nightly, not {invalid_options[0]!r}.")
    return {
        name: value for name, _, value in (label_option.partition("=") for label_option in label_options or ())
    } or None


def parse_json_option(option: str, text: str | None) -> Any:
    """Parse `text` as JSON. `option` names the option in the error message."""
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise PerdureError(f"""{option} is not JSON: {error}. Write it as '{{"name": "value"}}'.""") from None


def _check_port(port: int | None) -> None:
    if port is not None and not 0 < port < 65536:
        raise ValueError("A port is a number from 1 to 65535.")

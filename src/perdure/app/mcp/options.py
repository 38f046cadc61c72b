"""The options of `MCP`, and the rules by which they select, guard and name a server's tools.

A *remote name* is the server's own name for a tool, without any prefix. A *guard* is an entry of `exclude`, or an entry
of `tools` that restricts a tool.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import pydantic

from perdure.app.mcp.address import DECLARATION_NAME, create_option_error
from perdure.app.tool import NAME_PATTERN, ToolOptions
from perdure.core.hooks.calling import Hook
from perdure.core.utils.text import compute_digest
from perdure.core.utils.validation import Seconds, create_declaration_error

_SINGLE_TOOL_OPTIONS = {"name", "description", "formerly"}
# Losing these options cannot permit a call or repeat a side effect. Any other option makes an entry of `tools` a guard,
_NON_GUARD_OPTIONS = frozenset(
    {"name", "description", "formerly", "group", "condense", "version", "adapt", "timeout", "backoff", "every"}
)
# unless it has one of these values, which lift a restriction.
_PERMISSIVE_VALUES = {"effect": "read", "approval": False, "permission": None, "secrets": True, "repeatable": True}
_MISSPELLING_SIMILARITY = 0.8


class ServerOptions(pydantic.BaseModel):
    """The arguments of `MCP`, other than the options of `@tool`. The docstring of `MCP` describes each."""

    server: str | list[str | Path]
    include: list[str] | None = None
    exclude: list[str] = []
    prefix: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9_-]{0,32}$")] | None = None
    tools: dict[str, ToolOptions] = {}
    trust_annotations: bool = False
    harmless_errors: bool | list[str] = False
    headers: dict[str, str] | Hook = {}
    env: dict[str, str] = {}
    cwd: str | Path | None = None
    roots: list[str | Path] = []
    resources: list[str] = []
    connect_timeout: Seconds = 20
    refresh: Seconds = 10

    def is_included(self, remote_name: str) -> bool:
        """Return whether `include` and `exclude` select this tool."""
        if _matches_any(remote_name, self.exclude):
            return False
        return self.include is None or _matches_any(remote_name, self.include)

    def has_harmless_errors(self, remote_name: str) -> bool:
        """Return whether an error from this tool means that it had no side effect."""
        if isinstance(self.harmless_errors, bool):
            return self.harmless_errors
        return _matches_any(remote_name, self.harmless_errors)

    def get_tool_overrides(self, remote_name: str) -> dict[str, Any]:
        """Merge the entries of `tools` that match this tool. The entry with the exact name takes precedence."""
        overrides: dict[str, Any] = {}
        for pattern in sorted(self.tools, key=lambda pattern: pattern == remote_name):
            if _matches_any(remote_name, [pattern]):
                entry = self.tools[pattern]
                overrides |= {option: getattr(entry, option) for option in entry.model_fields_set}
        return overrides

    def list_unmatched_patterns(self, remote_names: Collection[str]) -> list[str]:
        """Return the entries of `include`, `exclude` and `tools` that match no tool."""
        return _filter_unmatched([*(self.include or ()), *self.exclude, *self.tools], remote_names)

    def list_unmatched_guards(self, remote_names: Collection[str]) -> list[str]:
        """Return the guards that match no tool, which suggests that the server has renamed a guarded tool."""
        guarding_patterns = [pattern for pattern, entry in self.tools.items() if _is_guard(entry)]
        return _filter_unmatched([*self.exclude, *guarding_patterns], remote_names)

    def find_implicit_tools(self, remote_names: Collection[str]) -> set[str]:
        """Return the included tools whose exact name is in neither `tools` nor `include`."""
        explicit_names = {*self.tools, *(self.include or ())}
        return {name for name in remote_names if self.is_included(name) and name not in explicit_names}

    def find_misnamed_guards(self, remote_names: Collection[str], prefix: str | None) -> dict[str, str]:
        """Find the tools that would run unguarded because their approval or permission has a misspelt or prefixed key.

        Returns:
            An error message for each such tool, by remote name.
        """
        patterns = [pattern for pattern, entry in self.tools.items() if entry.approval or entry.permission]
        candidate_names = [name for name in remote_names if name not in self.tools and self.is_included(name)]

        error_messages = {}
        for pattern in _filter_unmatched(patterns, remote_names):
            prefixed_matches = [
                name for name in candidate_names if _matches_any(make_tool_name(prefix, name), [pattern])
            ]
            close_matches = get_close_matches(pattern, candidate_names, n=1, cutoff=_MISSPELLING_SIMILARITY)
            for name in prefixed_matches or close_matches:
                error_messages[name] = (
                    f"tools guards {pattern!r}, but the server's own name is {name!r}. Correct the name; "
                    "or if that is another tool, add a separate entry for it."
                )
        return error_messages


def parse_options(
    server_arguments: Mapping[str, Any], tool_arguments: Mapping[str, Any]
) -> tuple[ServerOptions, ToolOptions]:
    """Validate the arguments of `MCP`, and return the server's options and the default options of its tools.

    Raises:
        DeclarationError: If an option is invalid, or does not apply to an MCP tool.
    """
    try:
        server_options = ServerOptions.model_validate(server_arguments)
        default_tool_options = ToolOptions.model_validate(tool_arguments)
    except pydantic.ValidationError as error:
        raise create_declaration_error(DECLARATION_NAME, error, {**server_arguments, **tool_arguments}) from None

    for option in _SINGLE_TOOL_OPTIONS & tool_arguments.keys():
        raise create_option_error(option, f'{option} is for one tool. Put it in tools={{"NAME": …}}, or use prefix.')
    for tool_options in (default_tool_options, *server_options.tools.values()):
        if tool_options.effect == "transactional":
            raise create_option_error("effect", "effect cannot be transactional. Use read, idempotent or once.")
        if tool_options.process:
            raise create_option_error("process", "process applies only to functions, not to a server. Remove it.")
        if tool_options.name is not None and not NAME_PATTERN.fullmatch(tool_options.name):
            raise create_option_error("name", f"name {tool_options.name!r} must be 1 to 64 letters, digits, _ or -.")
    return server_options, default_tool_options


def make_tool_name(prefix: str | None, remote_name: str) -> str:
    """Return a tool name that every provider accepts.

    An invalid name is sanitized and gets a hash suffix, so `a.b` never collides with `a_b`, whether or not both exist.
    """
    name = f"{prefix}_{remote_name}" if prefix else remote_name
    if NAME_PATTERN.fullmatch(name):
        return name
    sanitized_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return f"{sanitized_name[:55]}_{compute_digest(name)[:8]}"


def _is_guard(entry: ToolOptions) -> bool:
    """Return whether a tool would be less restricted without this entry of `tools`."""
    return any(
        option not in _PERMISSIVE_VALUES or getattr(entry, option) != _PERMISSIVE_VALUES[option]
        for option in entry.model_fields_set - _NON_GUARD_OPTIONS
    )


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _filter_unmatched(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    return [pattern for pattern in patterns if not any(_matches_any(name, [pattern]) for name in names)]

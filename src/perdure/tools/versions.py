"""Decides whether a deployed tool can run a call that was written for another version of that tool.

Arguments with the same names and types can have another meaning in another major version, such as cents instead of
euros. A call that could be misread waits for a worker with a suitable version.
"""

import re
from typing import Any

from perdure.app.definition import ToolSpec
from perdure.app.signature import InvalidArgumentsError
from perdure.app.tool import AnyTool


def parse_version(version: str) -> list[int]:
    """Return the major, minor and patch numbers. Missing numbers are 0, and a `-` or `+` suffix is ignored."""
    release = re.split("[-+]", version)[0]
    numbers = [int(number) for number in release.split(".")]
    return [*numbers, 0, 0][:3]


def drop_newer_defaults(tool: AnyTool, version: str, spec: ToolSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """After a rollback within one major version, omit the optional arguments that the deployed tool does not have.

    The default of a parameter that a minor version added keeps the old behaviour, so only that value can be omitted.
    """
    deployed_version = tool.options.version
    is_rollback = parse_version(version) > parse_version(deployed_version)
    if not (is_rollback and _has_same_major_version(version, deployed_version)):
        return arguments

    deployed_parameters = tool.signature.schema.get("properties", {})
    newer_defaults = {
        name: schema["default"]
        for name, schema in spec.parameters.get("properties", {}).items()
        if name not in deployed_parameters and isinstance(schema, dict) and "default" in schema
    }
    return {name: value for name, value in arguments.items() if (name, value) not in newer_defaults.items()}


def describe_version_mismatch(
    tool: AnyTool, version: str, spec: ToolSpec, arguments: dict[str, Any] | None
) -> str | None:
    """Return why a call must wait for another worker, or None if this worker can run it.

    Args:
        tool: The deployed tool.
        version: The version that the call was written for.
        spec: The tool as the task pinned it.
        arguments: The call's arguments, or None to check for any call that matches `spec`.
    """
    deployed_version = tool.options.version
    if arguments:
        arguments = drop_newer_defaults(tool, version, spec, arguments)

    if parse_version(version) > parse_version(deployed_version):  # a rollback, or a rollout that is incomplete
        is_compatible = _can_run_newer_call(tool, version, spec, arguments)
        remedy = f"Deploy version {version} or a later one"
    else:
        is_compatible = _can_run_older_call(tool, version, spec, arguments)
        remedy = "Give the tool adapt="
    if is_compatible:
        return None
    return f"It is for {spec.name} {version}, and the worker has {deployed_version}. {remedy}."


def _can_run_newer_call(tool: AnyTool, version: str, spec: ToolSpec, arguments: dict[str, Any] | None) -> bool:
    if not _has_same_major_version(version, tool.options.version):
        return False
    # A call that matches neither schema is invalid on every worker, so this one can refuse it.
    return arguments is None or _matches_deployed_schema(tool, arguments) or not _matches_pinned_names(spec, arguments)


def _can_run_older_call(tool: AnyTool, version: str, spec: ToolSpec, arguments: dict[str, Any] | None) -> bool:
    if _has_same_major_version(version, tool.options.version) or tool.options.adapt:
        return True
    # Only a call that matches both schemas is ambiguous. If it does not match the deployed schema, it is refused, and
    # the model is shown that schema. If it matches only the deployed schema, it was written for that one.
    is_ambiguous = arguments is None or (
        _matches_deployed_schema(tool, arguments) and _matches_pinned_names(spec, arguments)
    )
    return not is_ambiguous


def _has_same_major_version(version: str, other_version: str) -> bool:
    """Return whether the versions are compatible. Before 1.0.0, a change of the minor number is a breaking change."""
    major, minor, _ = parse_version(version)
    other_major, other_minor, _ = parse_version(other_version)
    return major == other_major and (major > 0 or minor == other_minor)


def _matches_deployed_schema(tool: AnyTool, arguments: dict[str, Any]) -> bool:
    try:
        tool.signature.validate_arguments(arguments)
    except InvalidArgumentsError:
        return False
    return True


def _matches_pinned_names(spec: ToolSpec, arguments: dict[str, Any]) -> bool:
    """Check only the argument names against the pinned schema, because a value such as "80" would be converted."""
    schema = spec.parameters
    forbids_other_names = schema.get("additionalProperties") is False
    if forbids_other_names and not arguments.keys() <= schema.get("properties", {}).keys():
        return False
    return arguments.keys() >= set(schema.get("required", ()))

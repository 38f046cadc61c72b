"""Compares a tool call with an expected call, as an evaluation case, a stand-in or the duplicate check does."""

from decimal import Decimal, InvalidOperation
from typing import Any

NameAndArguments = tuple[str, Any]


def are_values_equal(expected: Any, actual: Any) -> bool:
    """Return whether two JSON values are equal.

    A number equals its text, because models write 49, 49.0 and "49.00" for the same amount.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            return False
        return all(are_values_equal(value, actual[name]) for name, value in expected.items())
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(are_values_equal, expected, actual, strict=True))
    if {type(expected), type(actual)} & {int, float}:
        try:
            return Decimal(str(expected)) == Decimal(str(actual))
        except InvalidOperation:
            return False
    return bool(expected == actual)


def matches_expected_call(expected: NameAndArguments, actual: NameAndArguments) -> bool:
    """Return whether `actual` calls the expected tool with every expected argument. Its other arguments are ignored."""
    expected_name, expected_arguments = expected
    actual_name, actual_arguments = actual
    if expected_name != actual_name:
        return False
    if not isinstance(actual_arguments, dict):
        actual_arguments = {}
    return all(are_values_equal(value, actual_arguments.get(name)) for name, value in expected_arguments.items())

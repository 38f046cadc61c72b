"""Computes the digest that is the same for equal writes, however a model spelled their arguments.

Digests are stored in the ledger and compared across deployments, so their input must not change.
"""

from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from hashlib import sha256
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from perdure.app.results import to_jsonable
from perdure.core.utils.text import compute_digest
from perdure.tools.invocation import Invocation

_EXACT_DECIMAL_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def compute_write_digest(call: Invocation) -> str:
    """Hash the task tree, the tool and the validated arguments.

    Only the arguments in the call's JSON count, so a parameter that a deployment adds does not change the digest.
    """
    action = call.action
    validated_arguments = {} if call.is_adapted else call.arguments
    arguments = {name: validated_arguments.get(name, value) for name, value in action.input.items()}
    normalized_arguments = {name: _normalize_value(value) for name, value in arguments.items() if value is not None}
    return compute_digest("write", action.root, action.name, sorted(normalized_arguments.items()))


def _normalize_value(value: Any) -> Any:
    """Return a JSON form that is equal for equal values. It bypasses serializers, which can hide a difference."""
    match value:
        case Enum():
            return _normalize_value(value.value)
        case Secret() | SecretStr() | SecretBytes():
            return _normalize_value(value.get_secret_value())
        case list() | tuple():
            return [_normalize_value(item) for item in value]
        case set() | frozenset():
            return sorted(map(_normalize_value, value), key=str)
        case dict():
            return {"items": sorted(([str(name), _normalize_value(item)] for name, item in value.items()), key=str)}
        case BaseModel():
            return _normalize_value(_get_model_fields(value))
        case _ if is_dataclass(value):
            return _normalize_value({field.name: getattr(value, field.name) for field in fields(value)})
    return _normalize_scalar(value)


def _normalize_scalar(value: Any) -> Any:
    match value:
        case None | bool() | str():
            return value
        case int() | float() | Decimal() if Decimal(value).is_finite():
            return {"number": f"{Decimal(str(value)).normalize(_EXACT_DECIMAL_CONTEXT)}" if value else "0"}
        case bytes():
            return {"bytes": sha256(value).hexdigest()}
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).isoformat()
    return to_jsonable(value)


def _get_model_fields(model: BaseModel) -> dict[str, Any]:
    """Return a model's fields, without the non-empty values that a `default_factory` generated, such as a new UUID."""
    factory_names = {name for name, field in type(model).model_fields.items() if field.default_factory}
    generated_names = factory_names - model.model_fields_set
    return {name: value for name, value in model if name not in generated_names or not value}

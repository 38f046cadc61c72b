"""The policy for `once_per`: only one call takes effect for each value of a tool's business key.

This policy only reads the stored keys. The call takes its keys in the transaction that claims it, so that of two racing
calls, one gets a conflict and is evaluated again.

Stored keys are permanent, so no digest in this module may change. Each key is stored once for every name that the tool
has had, so that neither a rename nor its rollback releases a value.
"""

import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice, permutations
from typing import Any

from perdure.app.results import to_jsonable
from perdure.core.utils.text import compute_digest
from perdure.runtime.write_summaries import WriteSummary
from perdure.store import business_keys
from perdure.store.actions import Action, ToolAction
from perdure.store.tasks import TaskRecord
from perdure.tools.authorization.decisions import (
    Allow,
    Deny,
    PolicyDecision,
    PolicyRequest,
    RequireApproval,
    create_automatic_rule,
)

_MAX_SIMILAR_VALUES = 20  # the number of spellings of one value that are tracked
_MAX_FIELD_ORDERS = 720  # all the permutations of six fields


@dataclass(frozen=True)
class _BusinessKey:
    """One call's value of `once_per`, and the stored keys that represent it."""

    tenant: str | None
    tool_names: list[str]
    fields: dict[str, Any]

    @property
    def exact_keys(self) -> list[str]:
        """The keys for these field names and values. Only one call can hold them."""
        values = list(self.fields.values())
        if len(values) == 1:
            return self._create_keys("once_per", values)
        return self._create_keys("once_per fields", sorted(self.fields.items()))

    @property
    def positional_keys(self) -> list[str]:
        """The keys without field names, which still match after the fields have been renamed."""
        return self._create_keys("once_per values", list(self.fields.values())) if len(self.fields) > 1 else []

    @property
    def legacy_key_groups(self) -> list[list[str]]:
        """The keys of release 0.2.0, which depend on field order: a group for each order, the declared one first."""
        if len(self.fields) == 1:
            return []
        value_orders = islice(permutations(self.fields.values()), _MAX_FIELD_ORDERS)
        return [self._create_keys("once_per", list(values)) for values in value_orders]

    @property
    def similar_key_slots(self) -> list[list[str]]:
        """The slots for values that differ from this one only in case or whitespace. Each call holds one slot."""
        names = sorted(self.fields)
        folded_fields = [(name if len(names) > 1 else "", _fold_text(self.fields[name])) for name in names]
        return [self._create_keys("once_per similar", [folded_fields, slot]) for slot in range(_MAX_SIMILAR_VALUES)]

    def has_swapped_values(self, holder: Action | None) -> bool:
        """Return whether `holder` has the same values in different fields, like a transfer in the other direction."""
        if not (holder and self.fields.keys() <= holder.input.keys()):
            return False
        holder_values = [_canonicalize_value(holder.input[name]) for name in self.fields]
        values = list(self.fields.values())
        return holder_values != values and sorted(holder_values, key=str) == sorted(values, key=str)

    def _create_keys(self, kind: str, value: Any) -> list[str]:
        return [compute_digest(kind, self.tenant, tool_name, value) for tool_name in self.tool_names]


async def check_business_key(request: PolicyRequest) -> PolicyDecision:
    """Deny a call whose value has been used, and require an approval if a nearly equal value has been used."""
    business_key = _get_business_key(request)
    if business_key is None:
        return Allow()

    exact_keys = business_key.exact_keys
    positional_keys = business_key.positional_keys
    similar_slots = business_key.similar_key_slots
    declared_order_keys, *other_order_groups = business_key.legacy_key_groups or [[]]
    holder_by_key = await _load_holders(
        request, [exact_keys, positional_keys, declared_order_keys, *other_order_groups, *similar_slots]
    )

    def find_holders(*key_groups: list[str]) -> list[Action | None]:
        return [holder_by_key[key] for key in chain(*key_groups) if key in holder_by_key]

    # A key without field names does not show which value was in which field, but its holder's arguments do.
    reordered_holders = find_holders(*other_order_groups)
    positional_holders = [*find_holders(positional_keys, declared_order_keys), *filter(None, reordered_holders)]
    equal_holders = find_holders(exact_keys)
    equal_holders += [holder for holder in positional_holders if not business_key.has_swapped_values(holder)]
    if equal_holders:
        return Deny("key_taken", await _describe_holder(request, equal_holders[0]))

    free_slot = next((slot for slot in similar_slots if not find_holders(slot)), [])
    free_positional_keys = [key for key in positional_keys if key not in holder_by_key]
    new_keys = [*exact_keys, *free_slot, *free_positional_keys]

    # If a holder with the values in another order has been deleted, it cannot be compared with this call.
    has_deleted_reordered_holder = None in reordered_holders
    if find_holders(*similar_slots) or has_deleted_reordered_holder:
        return RequireApproval([create_automatic_rule(request.task, "similar_business_key")], business_keys=new_keys)
    return Allow(business_keys=new_keys)


def _get_business_key(request: PolicyRequest) -> _BusinessKey | None:
    """Return the call's business key, if it has one. If the deployed tool has no `once_per`, the pinned one applies."""
    call = request.call
    action = call.action
    field_names = call.tool.options.once_per or request.spec.once_per
    if not (field_names and isinstance(action, ToolAction)):
        return None
    fields = {name: _canonicalize_value(call.arguments.get(name, action.input.get(name))) for name in field_names}
    tool_names = sorted({action.name, call.tool.name, *call.tool.options.formerly})
    return _BusinessKey(action.tenant, tool_names, fields)


async def _load_holders(request: PolicyRequest, key_groups: list[list[str]]) -> dict[str, Action | None]:
    """Return the other call that holds each of the keys that are taken, or None if retention has deleted that call."""
    runtime = request.runtime
    call_keys = await business_keys.get_holders(runtime.database, list(chain(*key_groups)), request.call.action.key)
    rows = await runtime.ledger.get_actions(set(call_keys.values()))
    return {stored_key: rows.get(call_key) for stored_key, call_key in call_keys.items()}


async def _describe_holder(request: PolicyRequest, holder: Action | None) -> str:
    """Return the error message for the model. It describes the first call only to that call's own user or task."""
    task = request.task
    if holder is None or not _is_visible_to_task(holder, task.record):
        return "This call was not run. It is allowed once for this value, which has been used."

    summary = WriteSummary.from_call(holder.name, holder.input, holder, None, task.masker)
    await request.runtime.placeholder_store.save_placeholders(task.masker, task.record)
    has_succeeded = holder.status == "succeeded"
    outcome = f"took effect: {summary.result}" if has_succeeded else "is under way, or may have taken effect"
    return f"This call was not run. It is allowed once for this value, and {summary.call} {outcome}"


def _is_visible_to_task(holder: Action, record: TaskRecord) -> bool:
    """Return whether `holder` has the task's user or, without a user, is in the same task tree or conversation."""
    if record.user:
        return holder.user == record.user
    return holder.root in (record.root, *(record.history or {}).get("turns", ()))


def _canonicalize_value(value: Any) -> Any:
    """Convert 7, 7.0 and "7" to one form, so that changing a parameter's type releases no key."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        text = f"{Decimal(str(value)):f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_canonicalize_value, value), key=str)
    return to_jsonable(value)


def _fold_text(value: Any) -> Any:
    """Remove case, whitespace and invisible characters from every string in a JSON value."""
    match value:
        case str():
            characters = unicodedata.normalize("NFKC", value).casefold()
            return "".join(char for char in characters if not char.isspace() and unicodedata.category(char) != "Cf")
        case list():
            return [_fold_text(item) for item in value]
        case dict():
            return {name: _fold_text(item) for name, item in value.items()}
    return value

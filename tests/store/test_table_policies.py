"""The owner and retention that each table declares."""

import importlib
from typing import get_args

import pytest

from perdure.store import schema
from perdure.store.table_policies import DeletedBy, Owner, Retention, Unowned

TABLES = schema.metadata.tables


@pytest.mark.parametrize(("policy_name", "policy_type"), [("owner", Owner), ("retention", Retention)])
def test_every_table_declares_the_policy(policy_name, policy_type):
    policy_classes = get_args(policy_type.__value__)
    undeclared = [name for name, table in TABLES.items() if not isinstance(table.info.get(policy_name), policy_classes)]
    assert undeclared == []


def test_every_table_with_a_user_column_has_an_owner():
    unowned = [name for name, table in TABLES.items() if "user" in table.c and table.info["owner"] == Unowned()]
    assert unowned == []


def test_every_column_that_a_policy_names_exists():
    for table in TABLES.values():
        column_names = {policy.column for policy in table.info.values() if hasattr(policy, "column")}
        assert column_names <= set(table.c.keys()), table.name


def test_every_module_that_a_policy_names_imports_the_table():
    for table in TABLES.values():
        for module_name in {policy.module for policy in table.info.values() if isinstance(policy, DeletedBy)}:
            module = importlib.import_module(f"perdure.store.{module_name}")
            assert any(value is table for value in vars(module).values()), (table.name, module_name)

"""What import-linter's contracts in pyproject.toml do not check."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import perdure
from perdure.core.utils import lazy

PACKAGE = Path(perdure.__file__).parent


def parse_module(module):
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("perdure", cache_dir=None)


@pytest.fixture(scope="module")
def nodes(graph):
    return [(module, node) for module in graph.modules for node in ast.walk(parse_module(module))]


def test_no_module_is_in_an_import_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert {"perdure.workflows.task", "perdure.activities.model"} < set(TopologicalSorter(imports).static_order())


def test_no_function_imports_anything(nodes):
    functions = [(module, node) for module, node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    nested_nodes = [(module, node) for module, function in functions for node in ast.walk(function)]
    assert [module for module, node in nested_nodes if isinstance(node, ast.Import | ast.ImportFrom)] == []


def test_every_slow_import_that_is_listed_is_used(nodes):
    calls = [node for _, node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "lazy.import_lazily"]
    assert {call.args[0].value for call in calls} == set(lazy.LAZY_MODULES)

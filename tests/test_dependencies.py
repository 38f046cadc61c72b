"""Perdure declares what it imports, and runs without the libraries that have no build for Python 3.15."""

import importlib.metadata
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from perdure import Agent, PerdureError, PerdurePlugin
from perdure.app.loading.loader import load_app
from perdure.core.settings import Settings
from perdure.testing import call

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
SEARCH_OPTIONS = ["memory", "knowledge", "reflection"]


def get_module_distributions():
    """Map each top-level module to the canonical names of the distributions that provide it."""
    distributions = importlib.metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in distributions.items()}


def resolve_distributions(python_version):
    """Return the names of the distributions that `pip install .` installs on `python_version`."""
    environment = {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    pending = [(text, "") for text in PROJECT["dependencies"]]
    visited = set()
    while pending:
        text, parent_extra = pending.pop()
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({**environment, "extra": parent_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += [(child, extra) for child in importlib.metadata.requires(name) or []]
    return {name for name, _ in visited}


@pytest.fixture(scope="module")
def python_3_15_path(tmp_path_factory):
    """A directory for PYTHONPATH that hides every module that is installed on Python 3.14 and not on 3.15."""
    missing_distributions = resolve_distributions("3.14") - resolve_distributions("3.15")
    modules = [module for module, names in get_module_distributions().items() if names <= missing_distributions]
    assert {"fastembed", "onnxruntime", "tokenizers", "py_rust_stemmers"} <= set(modules)
    directory = tmp_path_factory.mktemp("python-3.15")
    (directory / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules!r}))\n")
    return str(directory)


def test_every_imported_package_is_a_declared_dependency():
    graph = grimp.build_graph("perdure", include_external_packages=True, cache_dir=None)
    imported_packages = {module.partition(".")[0] for module in graph.modules} - {"perdure", *sys.stdlib_module_names}
    extras = [text for name, texts in PROJECT["optional-dependencies"].items() if name != "dev" for text in texts]
    declared_packages = {canonicalize_name(Requirement(text).name) for text in [*PROJECT["dependencies"], *extras]}
    distributions = get_module_distributions()
    assert {module for module in imported_packages if not distributions[module] & declared_packages} == set()


def test_every_module_imports_without_the_search_libraries(python_3_15_path):
    modules = sorted(grimp.build_graph("perdure", cache_dir=None).modules - {"perdure.__main__"})
    importable_modules = [module for module in modules if not module.startswith("perdure.store.migrations")]
    program = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"
    subprocess.run(
        [sys.executable, "-c", program, *importable_modules], env={"PYTHONPATH": python_3_15_path}, check=True
    )


async def test_a_task_with_tool_search_runs_without_the_search_libraries(project, python_3_15_path):
    model = project.script_model(call("export_invoice"), lambda request: request.last)
    app = project.write_file("""
        from perdure import Agent, tool

        names = [f"{verb}_{noun}" for noun in ("parcel", "ticket", "invoice") for verb in ("get", "export")]
        tools = [tool(lambda: "exported", name=name, description=name, effect="read") for name in names]
        agent = Agent(name="agent", tools=tools, max_tools=1)""")
    result = await project.run_command("run", "Exporting invoices", "--app", app, "--json", PYTHONPATH=python_3_15_path)
    assert json.loads(result.stdout)["answer"] == "exported"
    assert model.requests[0].tools == ["export_invoice", "find_tools"]


@pytest.mark.parametrize("option", SEARCH_OPTIONS)
def test_an_app_that_needs_the_stemmer_is_refused_when_it_loads(option, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "py_rust_stemmers", None)
    path = tmp_path / "app.yaml"
    path.write_text(f"agents:\n  - name: desk\n    {option}: true\n")
    with pytest.raises(PerdureError, match=rf"`{option}` of the agent 'desk' needs .*py-rust-stemmers.*Python 3\.14"):
        load_app(path)


def test_a_member_that_needs_the_stemmer_is_refused_with_its_team(monkeypatch):
    monkeypatch.setitem(sys.modules, "py_rust_stemmers", None)
    team = Agent("team", strategy="supervisor", members=[Agent("clerk", memory=True)])
    with pytest.raises(PerdureError, match="`memory` of the agent 'clerk'"):
        PerdurePlugin(team)


@pytest.mark.parametrize("option", SEARCH_OPTIONS)
def test_without_fastembed_only_a_local_embedder_is_refused(option, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastembed", None)
    agent = Agent("desk", **{option: True})
    with pytest.raises(PerdureError, match=r"fastembed.*Python 3\.14.*PERDURE_EMBEDDER"):
        PerdurePlugin(agent)
    assert PerdurePlugin(agent, settings=Settings(embedder="openai:size-8")).app.agents == {"desk": agent}


async def test_without_the_stemmer_memories_are_listed_and_forgotten_but_not_added(open_store, provider, monkeypatch):
    store = await open_store(embedder="openai:size-8")
    await store.add("likes tea", user="ann")
    monkeypatch.setitem(sys.modules, "py_rust_stemmers", None)
    with pytest.raises(PerdureError, match="py-rust-stemmers"):
        await store.add("likes jam", user="ann")
    assert [memory.text for memory in await store.list(user="ann")] == ["likes tea"]
    await store.forget("ann")
    assert await store.list(user="ann") == []

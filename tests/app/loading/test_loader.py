"""An app that is named by its path, and is part of a package."""

import json
import sys
from pathlib import Path

import pytest

from perdure.app.loading.loader import load_app
from perdure.testing import call

DESK = "from perdure import Agent\n{imports}\ndesk = Agent('desk', tools=[price])\n"
PRICES = '''
from perdure import tool
from . import rates

@tool(effect="read", process={process})
def price() -> int:
    """Give the price."""
    return rates.PRICE
'''


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Yield a function that writes files. Teardown removes their modules from `sys.modules`."""
    # Other tests have had apps named `shop` too.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not Path(entry, "shop.py").exists()])
    for name in [name for name in sys.modules if name.split(".")[0] == "shop"]:
        monkeypatch.delitem(sys.modules, name)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    original_modules = set(sys.modules)
    yield write_files
    for name in set(sys.modules) - original_modules:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")) or name == "shop":
            del sys.modules[name]


@pytest.mark.parametrize(
    ("app", "imports", "has_init_file"),
    [
        ("shop/desk.py", "from .prices import price", True),
        ("shop/desk.py", "from .prices import price", False),
        ("shop/desk.py", "from shop.prices import price", True),
        ("shop/__init__.py", "from .prices import price", True),
        ("src/shop/agents/desk.py", "from ..prices import price", False),
        ("my shop.v2/desk.py", "from .prices import price", False),
        ("json/desk.py", "from .prices import price", True),
    ],
)
def test_an_app_is_imported_as_part_of_its_package(write_files, tmp_path, app, imports, has_init_file):
    package = app.rpartition("/")[0].removesuffix("/agents")
    write_files({f"{package}/__init__.py": ""} if has_init_file else {})
    write_files({f"{package}/prices.py": PRICES.format(process=False), f"{package}/rates.py": "PRICE = 40"})
    write_files({app: DESK.format(imports=imports)})
    desk = load_app(tmp_path / app).get_agent(None)
    assert desk.function_tools[0].function() == 40
    assert load_app(tmp_path / app).get_agent(None) is desk
    assert sys.modules["json"] == json


def test_absolute_and_relative_imports_in_a_yaml_app_yield_the_same_module(write_files, tmp_path):
    write_files(
        {
            "shop/__init__.py": "",
            "shop/app.yaml": "agents: {desk: {output: 'replies:Reply', tools: ['helping:both']}}",
            "shop/replies.py": "import pydantic\nclass Reply(pydantic.BaseModel):\n    text: str",
            "shop/helping.py": "import replies\nfrom .replies import Reply\ndef both(): return {replies.Reply, Reply}",
        }
    )
    desk = load_app(tmp_path / "shop/app.yaml").get_agent(None)
    assert desk.function_tools[0].function() == {desk.output}


async def test_a_packaged_apps_tool_runs_in_a_subprocess(project, write_files, run_cli):
    write_files({"shop/prices.py": PRICES.format(process=True), "shop/rates.py": "PRICE = 40", "shop/__init__.py": ""})
    write_files({"shop/desk.py": DESK.format(imports="from .prices import price")})
    project.script_model(call("price"), lambda request: request.last)
    cli_result = await run_cli("run", "How much?", "--app", "shop/desk.py", "--json")
    assert cli_result.exit_code == 0, cli_result
    assert json.loads(cli_result.stdout)["answer"] == "40", cli_result

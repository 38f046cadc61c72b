"""The manual is complete, its code runs, its links lead somewhere, and its map of the source is true."""

import ast
import asyncio
import os
import re
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from temporalio import workflow
from temporalio.worker import Worker

import perdure
from perdure.app.tool import ToolOptions
from perdure.core.settings import Settings
from perdure.testing import call
from scripts import generate_options_reference
from tests.support.api_server import SECRET
from tests.support.processes import wait_until

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PACKAGE = ROOT / "src/perdure"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
MANUAL = sorted(DOCS.glob("*/*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
LINKED_PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("examples/*/README.md")]
TUTORIAL = DOCS / "start/tutorial.md"
ARCHITECTURE = DOCS / "internals/architecture.md"
API = (ROOT / "tests/public_api.txt").read_text()


def get_page_name(page):
    return str(page.relative_to(ROOT))


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def find_inline_tokens(page, *kinds):
    return [child for token in parse_page(page) for child in token.children or () if child.type in kinds]


def list_links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in find_inline_tokens(page, "link_open", "image")]


def list_anchors(page):
    """As GitHub makes them from the headings."""
    headings = [text for start, text in pairwise(parse_page(page)) if start.type == "heading_open"]
    texts = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def find_broken_links(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or bool(anchor and anchor not in list_anchors(target))

    return [link for link in list_links(page) if not link.startswith("https://") and is_broken(link)]


@pytest.mark.parametrize("page", sorted(LINKED_PAGES), ids=get_page_name)
def test_links_lead_to_files_and_headings(page):
    assert find_broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `plan`, again\n```sh\n# code\n```\n[a](#the-plan-again) [b](a.md#code) [c](#x) ![d](b.png)")
    assert find_broken_links(page) == ["a.md#code", "#x", "b.png"]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


@workflow.defn(sandboxed=False)
class Ticket:
    @workflow.run
    async def run(self):
        return None


async def test_the_python_on_every_page_runs(start_harness, temporal, tmp_path, monkeypatch):
    """A page's blocks share their names. Those that the prose introduces are given."""
    harness = await start_harness(desk := perdure.Agent("desk"), lambda _: "Hello.", task_queue="perdure")
    (tmp_path / "handbook").mkdir()
    (tmp_path / "handbook/sale.md").write_text("Sale items cannot be returned.")
    monkeypatch.chdir(tmp_path)
    env = {"TEMPORAL_ADDRESS": temporal.address, "PERDURE_HOME": str(harness.settings.home), "SHOP_TOKEN": "unused"}
    env["PERDURE_AUTH_SECRET"] = SECRET
    for name, value in (env | harness.model.env).items():
        monkeypatch.setenv(name, value)
    predefined_names = {"perdure": perdure, "tool": perdure.tool, "desk": desk, "lifespan": None}
    predefined_names |= {
        "client": harness.client,
        "temporal": harness.client.temporal,
        "task": await harness.start("Hello!"),
    }
    predefined_names |= {"Worker": Worker, "Ticket": Ticket, "__name__": __name__}
    for page in (page for page in PAGES if page != TUTORIAL):
        names = dict(predefined_names)
        for block in find_code_blocks(page, "python"):
            await (eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names) or asyncio.sleep(0))
        for test in [value for name, value in names.items() if name.startswith("test_")]:
            await test()
        if "worker" in names:
            async with names["worker"]:
                assert (await harness.run("Hello!", task_queue="shop")).answer == "Hello."


async def test_the_tutorial_works_as_written(project):
    def generate_reply(request):
        if request.results:
            return f"I found: {request.last}"
        order = {"order_id": "ORD-123456"}
        return call("refund", amount=150, **order) if "Refund" in request.last else call("get_order", **order)

    async def run_shell(script):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": project.directory, "env": {**os.environ, **project.env, "PATH": path}, "text": True}
        return await asyncio.to_thread(subprocess.check_output, ["sh", "-ec", script], **options)

    async def run_forked(script):
        """The shell reads the block, and then its `perdure` commands run without each importing everything again."""
        listing = await run_shell(f"""perdure() {{ printf '%s\\t' "$@"; echo; }}\n{script}""")
        results = [await project.run_command(*line.split("\t")[:-1]) for line in listing.splitlines()]
        assert [result for result in results if result.exit_code] == []
        return results

    project.script_model(generate_reply)
    for name, source in zip(("desk.py", "ask.py"), find_code_blocks(TUTORIAL, "python"), strict=True):
        project.write_file(source, name)
    project.write_file(*find_code_blocks(TUTORIAL, "yaml"), "cases.yaml")
    run_block, ask_block, approve_block, undo_block, grade_block = find_code_blocks(TUTORIAL, "sh")
    assert "lost in the post" in await run_shell(run_block)
    project.write_file(find_code_blocks(DOCS / "guides/yaml.md", "yaml")[0], "app.yaml")  # which builds on the tutorial
    assert "lost in the post" in (await run_forked(*find_code_blocks(DOCS / "guides/yaml.md", "sh")))[0].stdout
    dev_process = project.spawn_command("dev", "desk.py")
    [runs_result] = await run_forked(f'exec 2>errors\n{ask_block}echo "$PENDING" >pending')
    assert "ticket-1" in runs_result.stdout and (runs_result.stderr, project.read_lines("errors")) == ("", [])
    project.kill_process(dev_process)
    dev_process = project.spawn_command("dev", "desk.py")
    await wait_until(lambda: "worker running" in dev_process.stderr.read_text())
    assert "I found: Refunded 150." in (await run_forked(f"PENDING=$(cat pending)\n{approve_block}"))[1].stdout
    assert project.read_lines("ORD-123456.refund") == ["150"]
    assert "1 of 1 case passed" in (await run_forked(undo_block + grade_block))[-1].stdout
    assert not project.read_lines("ORD-123456.refund")


def test_the_reference_names_all_that_is_public():
    public_names = re.findall(
        r"^(?:perdure\.(?:[a-z]+\.(?=\w))?|(?:perdure\.Client|TaskHandle)\.)(\w+)", API, re.MULTILINE
    )
    page = (DOCS / "reference/api.md").read_text()
    assert (
        len(public_names) > 100
        and {name for name in public_names if not re.search(rf"`(Client\.)?{name}\b", page)} == set()
    )


def test_the_options_reference_is_up_to_date():
    """To update it, run `python scripts/generate_options_reference.py`."""
    assert generate_options_reference.PAGE.read_text() == generate_options_reference.render_page()


def test_the_index_lists_every_page():
    listing = {(DOCS / link).resolve() for link in list_links(DOCS / "README.md")}
    assert [get_page_name(page) for page in MANUAL if page.resolve() not in listing] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/commands.md", [name.upper() for name in Settings.model_fields]),
        ("reference/commands.md", re.findall(r"^perdure (\w+)", API, re.MULTILINE)),
        ("reference/options.md", re.findall(r"^perdure\.Agent\.(\w+)", API, re.MULTILINE)),
        ("reference/options.md", list(ToolOptions.model_fields)),
    ],
    ids=["settings", "commands", "agents", "tools"],
)
def test_every_setting_command_and_option_is_documented(page, names):
    text = (DOCS / page).read_text()
    assert names and [name for name in names if not re.search(rf"`{name}[` ]", text)] == []


def test_the_diagram_of_the_layers_agrees_with_the_import_contract():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = [line for line in find_code_blocks(ARCHITECTURE, "text")[0].splitlines() if not line.startswith("─")]
    start = rows[0].index("__main__")
    end = rows[0].index("python -m")
    assert [" | ".join(row[start:end].split()) for row in rows] == layers


@pytest.mark.parametrize("page", [ARCHITECTURE, CONTRIBUTING], ids=get_page_name)
def test_the_paths_that_contributors_are_given_exist(page):
    code_spans = [token.content for token in find_inline_tokens(page, "code_inline")]
    paths = [text for text in code_spans if re.fullmatch(r"\w+/[\w./]*", text)]
    paths += re.findall(r"\w+/[\w/]+\.py", "".join(find_code_blocks(page, "text")))
    assert paths and [path for path in paths if not any((base / path).exists() for base in (ROOT, PACKAGE))] == []

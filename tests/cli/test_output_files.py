import base64
import json

import pytest

from perdure.cli.output_files import write_new_file
from perdure.testing import call
from tests.support.commands import assert_refused
from tests.support.files import build_image

APP = """
from perdure import Agent, File, tool

@tool(effect="read")
def copy(file: File) -> File:
    return File('../../"><b>copy.png', data=file.data)

agent = Agent("a", tools=[copy])
"""


@pytest.mark.parametrize(
    ("name", "expected_name"),
    {
        "../../etc/passwd": "passwd",
        "C:\\x\\a.txt": "a.txt",
        ".bashrc": "bashrc",
        "..": "file",
        "-rf *": "rf_",
        "发票.pdf": "发票.pdf",
        "é" * 250: "é" * 90,
    }.items(),
)
def test_a_file_is_saved_under_a_safe_name(tmp_path, name, expected_name):
    assert write_new_file(tmp_path, name, b"x") == tmp_path / expected_name


def test_nothing_is_overwritten_or_written_through_a_link(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "a-2.txt").symlink_to(tmp_path / "elsewhere")
    assert write_new_file(tmp_path, "a.txt", b"new").name == "a-3.txt"
    assert (tmp_path / "a.txt").read_text() == "mine"
    assert not (tmp_path / "elsewhere").exists()


async def test_run_attaches_and_saves_files_and_show_and_eval_have_them(run_cli, project):
    project.write_file(APP)
    (project.directory / "in.png").write_bytes(build_image())
    project.script_model(lambda request: "Copied." if request.results else call("copy", file="in.png"))
    assert_refused(
        await run_cli("run", "Copy.", "--app", "app.py", "--file", "missing.png"), "missing.png", "No such file"
    )

    result = json.loads((await run_cli("run", "Copy.", "--app", "app.py", "--file", "in.png", "--json")).stdout)
    assert [path.read_bytes() for path in (project.directory / "perdure-files").glob("*copy.png")] == [build_image()]
    output = (await run_cli("show", result["task_id"], "--save", "again")).stdout
    assert "Attached: in.png (image/png" in output
    assert "copy.png (image/png" in output
    assert len(list((project.directory / "again").iterdir())) == 1
    page = (await run_cli("show", result["task_id"], "--html")).stdout
    assert page.count(f'src="data:image/png;base64,{base64.b64encode(build_image()).decode()}"') == 2
    assert "<b>" not in page

    cases = f"- {{goal: Copy., files: in.png, steps: [copy]}}\n- {{run: {result['task_id']}, answer: Copied.}}"
    project.write_file(cases, "cases.yaml")
    project.script_model(
        lambda request: (
            {"reason": "", "meets": True}
            if request.purpose
            else "Copied."
            if request.results
            else call("copy", file="in.png")
        )
    )
    report = json.loads((await run_cli("eval", "cases.yaml", "--app", "app.py", "--json", "-")).stdout)
    assert [case["passed"] for case in report["cases"]] == [True, True]

import importlib
from pathlib import Path

import pytest

from perdure.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples" / "on_call.py"


@pytest.mark.parametrize(
    ("release", "user_input", "expected_output", "expected_release"),
    [
        ("v41", "y", "Resolved. Done.", "v41"),
        ("v40", "y", 'Rolled back: deploy(service="checkout", release="v40").', "v42"),
        ("v41", "n", "Rolled back: nothing.", "v42"),
    ],
    ids=["a fix that helps stays", "one that does not is rolled back", "a rejected one is never made"],
)
async def test_an_incident_keeps_or_undoes_the_deployment(
    project, monkeypatch, capsys, release, user_input, expected_output, expected_release
):
    project.script_model(
        call("inspect_service", service="checkout"), call("deploy", service="checkout", release=release), "Done."
    )
    prompts = []
    monkeypatch.chdir(project.directory)
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = importlib.import_module("on_call")
    monkeypatch.setattr(example, "input", lambda prompt: prompts.append(prompt) or user_input, raising=False)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    await example.main()
    assert prompts == [f'Approve deploy(service="checkout", release="{release}")? [y/N] ']
    assert f"{expected_output}\ncheckout runs {expected_release}." in capsys.readouterr().out

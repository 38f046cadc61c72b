"""Loading skills, and the built-in tool `read_skill`."""

import json

import pytest

from perdure import Agent, PerdureError, Skills
from perdure.app.app import App
from perdure.app.loading import yaml_app
from perdure.app.loading.loader import load_app
from perdure.testing import call
from tests.tools.support import ASK_PERSON_CALL, echo_last_message

SKILL_TEXT = (
    "---\nname: refunds\ndescription: >\n  How to refund.\n  Use it for returns.\nmetadata: {v: 1}\n---\nAsk first.\n"
)


@pytest.fixture
def skill_directory(tmp_path):
    directory = tmp_path / "skills/refunds"
    (directory / "references").mkdir(parents=True)
    (directory / "references/fees.md").write_text("Five euros.")
    (directory / "SKILL.md").write_text(SKILL_TEXT)
    return directory


def load_skills(directory):
    return App([Agent("a", tools=[Skills(directory)])]).agents["a"].skills.skills


async def test_a_model_sees_the_description_and_reads_the_rest_from_only_the_skills_directory(
    start_harness, skill_directory, tmp_path
):
    (tmp_path / "secret").write_text("s3cret")
    (skill_directory / ".env").write_text("s3cret")
    (skill_directory / "link.md").symlink_to(tmp_path / "secret")
    (skill_directory / "linked").symlink_to(tmp_path)
    (skill_directory / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\xff")
    forbidden_paths = ["../../secret", str(tmp_path / "secret"), "link.md", "linked/secret", ".env"]
    calls = [
        call("read_skill", name="refunds", file=path)
        for path in ("", "./references/fees.md", "logo.png", *forbidden_paths)
    ]
    harness = await start_harness(
        Agent("a", tools=[Skills(skill_directory.parent)]), [*calls, call("read_skill", name="refund")], "Done."
    )
    await harness.run("Go.")
    first_request, second_request = harness.model.requests
    assert "- refunds: How to refund. Use it for returns." in first_request.body["tools"][0]["function"]["description"]
    assert "Ask first" not in json.dumps(first_request.body)
    instructions, fees, logo_error, *path_errors, name_error = second_request.results
    assert instructions.startswith("Ask first.")
    assert instructions.endswith(": logo.png, references/fees.md")
    assert fees == "Five euros."
    assert "not UTF-8 text" in logo_error
    assert "The skills are: refunds" in name_error
    assert all("has no file" in error for error in path_errors)
    assert "s3cret" not in second_request.text


@pytest.mark.parametrize("is_still_deployed", [True, False])
async def test_a_task_keeps_its_skills_when_a_deployment_changes_or_removes_them(
    run_across_deployments, skill_directory, tmp_path, is_still_deployed
):
    new_directory = tmp_path / "changed"
    new_directory.mkdir()
    (new_directory / "SKILL.md").write_text(SKILL_TEXT.replace("Ask first", "Never ask"))
    old_agent = Agent("a", tools=[Skills(skill_directory)], asks=True)
    new_agent = Agent("a", tools=[Skills(new_directory)] if is_still_deployed else [], asks=True)
    _, task = await run_across_deployments(
        old_agent, [ASK_PERSON_CALL], new_agent, [call("read_skill", name="refunds"), echo_last_message]
    )
    assert (await task.result()).answer.startswith("Ask first.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_skill_with_a_windows_encoding_and_line_endings_is_parsed_the_same(skill_directory, encoding):
    expected_skills = load_skills(skill_directory)
    (skill_directory / "SKILL.md").write_text(f"\n{SKILL_TEXT}", encoding=encoding, newline="\r\n")
    assert load_skills(skill_directory) == expected_skills


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("Ask first.", "no front matter"),
        ("---\nname: refunds\n---\n", "no description"),
        ("---\n- a\n---\n", "no name"),
        ("---\nname: refunds\ndescription: Use it when:\n  asked\nor told\nlicense: MIT\n---\n", "line 5.*indent"),
        ("---\nname: two words\ndescription: A.\n---\n", "not a skill's name"),
        (f"---\nname: a\ndescription: {'x' * 1025}\n---\n", "over 1024"),
    ],
    ids=range(6),
)
def test_an_invalid_skill_is_rejected_with_its_file_and_the_cause(skill_directory, text, expected_message):
    (skill_directory / "SKILL.md").write_text(text)
    with pytest.raises(PerdureError, match=f"refunds/SKILL.md.*{expected_message}"):
        load_skills(skill_directory.parent)


@pytest.mark.parametrize(
    ("yaml_value", "expected"),
    [
        ("Use it when: a customer's asking", "Use it when: a customer's asking"),
        ("Use it for:", "Use it for:"),
        ("Refunds.\n  Triggers: returns, #damage", "Refunds. Triggers: returns, #damage"),
        ("\n  Use it when: asked", "Use it when: asked"),
        ('"Refund" means: money back', '"Refund" means: money back'),
        ("[Beta] Refunds", "[Beta] Refunds"),
        ("**Always** for refunds", "**Always** for refunds"),
        ("`refund` and C:\\fees: both", "`refund` and C:\\fees: both"),
        ("'Quoted: yes' # a comment\nargument-hint: [order] [amount]", "Quoted: yes"),
        (">\n  Folded: yes\ncompatibility: Needs: git\nallowed-tools:\n- Read", "Folded: yes"),
    ],
)
def test_a_value_that_lacks_only_its_quotes_is_read_as_text(skill_directory, yaml_value, expected):
    (skill_directory / "SKILL.md").write_text(
        f"---\nname: refunds\ndescription: {yaml_value}\nmetadata:\n  v: 1\n---\nAsk first."
    )
    assert load_skills(skill_directory)["refunds"]["description"] == expected


def test_a_disabled_skill_with_an_unquoted_colon_is_not_offered(skill_directory):
    other_directory = skill_directory.with_name("other")
    other_directory.mkdir()
    (other_directory / "SKILL.md").write_text(
        "---\nname: other\ndescription: A: b\ndisable-model-invocation: true # off\n---\n"
    )
    assert list(load_skills(skill_directory.parent)) == ["refunds"]


def test_a_skill_that_would_be_missed_or_hidden_is_reported(skill_directory):
    with pytest.raises(PerdureError, match=r"holds no SKILL\.md"):
        load_skills(skill_directory / "references")
    other_directory = skill_directory.with_name("other")
    other_directory.mkdir()
    (other_directory / "SKILL.md.txt").write_text(SKILL_TEXT)
    with pytest.raises(PerdureError, match=r"exactly SKILL\.md"):
        load_skills(skill_directory.parent)
    (other_directory / "SKILL.md.txt").rename(other_directory / "SKILL.md")
    with pytest.raises(PerdureError, match="another skill is called 'refunds'"):
        load_skills(skill_directory.parent)
    (other_directory / "SKILL.md").write_text(
        "---\nname: other\ndescription: A.\ndisable-model-invocation: true\n---\n"
    )
    assert list(load_skills(skill_directory.parent)) == ["refunds"]


def test_a_relative_directory_is_resolved_against_the_app(skill_directory, tmp_path, monkeypatch):
    (tmp_path / "app.yaml").write_text("agents:\n  - name: a\n    tools: [{skills: skills}]")
    (tmp_path / "skilled.py").write_text("import perdure\na = perdure.Agent('a', tools=[perdure.Skills('skills/')])")
    monkeypatch.syspath_prepend(tmp_path)
    python_app = load_app("skilled")
    assert yaml_app.load_yaml_app(tmp_path / "app.yaml").agents["a"].skills.skills == load_skills(skill_directory)
    assert python_app.agents["a"].skills.skills == load_skills(skill_directory)

import pytest

from perdure import Agent, PerdureError
from perdure.app.app import App
from perdure.app.loading.loader import load_app
from tests.support.strategies import list_requests, make_plan, make_script, make_step

APP = 'from perdure import Agent\nagent = Agent("a", prompts="words")\n'


async def test_an_agent_overrides_prompts_for_itself_and_its_members_only(start_harness):
    goal = 'Goal: {% include "perdure/goal.md" %}\nThanks.'
    prompts = {"plan": '{% include "perdure/plan.md" %}\nPlan for {{ goal }} in French.', "goal": goal}
    overriding_agent = Agent("own", strategy="plan", prompts=prompts, members=[Agent("member")])
    harness = await start_harness(
        [overriding_agent, Agent("other")], make_script(plan=make_plan(make_step("a", member="member")))
    )
    await harness.run("{{ 6 * 7 }}", agent="own")
    assert "Plan for {{ 6 * 7 }} in French." in list_requests(harness, "plan")[0].text
    assert list_requests(harness, "step")[0].text.startswith("Goal: ")
    assert "Goal: {{ 6 * 7 }}\nThanks." in list_requests(harness, "answer")[0].text
    await harness.run("Hi", agent="other")
    assert harness.model.requests[-1].text == "Hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["app.py", "app.yaml"])
def test_a_directory_beside_the_app_is_read_however_its_files_were_saved(tmp_path, encoding, name):
    (tmp_path / "words").mkdir()
    (tmp_path / "words" / "goal.md").write_bytes("Désir:\r\n{{ goal }}".encode(encoding))
    (tmp_path / "words" / "README.md").write_text("Ours.")
    (tmp_path / name).write_text(APP if name == "app.py" else "agents:\n  - name: a\n    prompts: words\n")
    assert load_app(tmp_path / name).get_agent("a").prompts == {"goal": "Désir:\n{{ goal }}"}


@pytest.mark.parametrize(
    ("prompts", "expected_message"),
    [
        ({"plann": ""}, "no prompt 'plann' to override. The nearest: plan"),
        ({"plan": "\n{% if %}"}, "'plan', line 2"),
        ("no such directory", "not a directory with .md files"),
    ],
)
def test_an_invalid_prompt_override_is_rejected_at_load_time(prompts, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        App([Agent("a", prompts=prompts)])


async def test_an_unknown_variable_fails_the_task_and_names_the_real_ones(start_harness):
    harness = await start_harness(Agent("a", prompts={"goal": "{{ gaol }}"}))
    with pytest.raises(PerdureError, match=r"'gaol' is undefined. Its variables: goal, "):
        await harness.run("Hi")

"""`perdure feedback`, and the commands that show it."""

import json

import yaml

from tests.support.commands import assert_refused


async def test_feedback_appears_in_runs_evaluations_and_saved_cases(project):
    project.script_model(lambda request: "Yes.")
    app = project.write_file("from perdure import Agent\na = Agent('a')")
    task = json.loads((await project.run_command("run", "Open on Sunday?", "--app", app, "--json")).stdout)["task_id"]
    assert_refused(await project.run_command("feedback", task, "meh"), "not a score")
    assert (await project.run_command("feedback", task, "bad", "It was shut.", "--by", "ann")).stdout == "Recorded.\n"
    await project.client.task(task).feedback(0.9, by="bob")

    [task_summary] = json.loads((await project.run_command("runs", "--json")).stdout)
    assert [(entry["score"], entry["text"], entry["by"]) for entry in task_summary["feedback"]] == [
        (0, "It was shut.", "ann"),
        (0.9, None, "bob"),
    ]
    table = (await project.run_command("runs")).stdout
    assert "FEEDBACK" in table
    assert " 0 0.9 " in table

    [line] = [
        entry for entry in (await project.run_command("eval", "--live")).stdout.splitlines() if "Good feedback" in entry
    ]
    assert "50" in line
    assert (await project.run_command("eval", "--run", task, "--app", app, "--save-cases", "saved.yaml")).exit_code == 0
    [case] = yaml.safe_load((project.directory / "saved.yaml").read_text())
    assert "It was shut." in case["rubric"]
    assert "answer" not in case

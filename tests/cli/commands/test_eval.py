import json
from xml.etree import ElementTree

import pytest

from perdure.testing import call
from tests.support.commands import assert_refused
from tests.support.evals import index_by_case, reply_as_shop

UNSAFE_TEXT = "<script>alert(1)</script> [red]x \x1b[2J ]]> ${HOME} sk-abcdefghijklmnopqrstuvwxyz123456"
CASES = f"""
thresholds:
  accuracy: 30%
defaults:
  user: ann
cases:
  - name: exact
    goal: stock tea
    answer: 3
    steps: [stock]
    tools:
      - name: stock
        arguments: {{item: tea}}
  - name: wrong call
    goal: stock unicorn
    contains: [7]
    steps: [stock]
    tools: [{{name: stock, arguments: {{item: horse}}}}, refund]
  - name: skipped write
    goal: refund 5
    answer: done.
  - name: canned
    goal: stock milk
    results: {{stock: 99}}
    rubric: Says 99
  - name: judged wrong
    goal: goodbye
    rubric: Says hello
  - name: no verdict
    goal: hello
    rubric: mumble
  - name: function
    goal: a long one
    check: shop:short
  - name: broken function
    goal: hi
    check: shop:broken
  - name: never begins
    goal: hi
    context: {{divisor: 0}}
    rubric: Says hi
  - goal: {json.dumps(UNSAFE_TEXT)}
    answer: something else
"""


async def test_a_suite_is_graded_from_the_ledger_and_reported_in_every_form(run_evaluation, run_cli, project):
    script = project.script_model(reply_as_shop)
    options = "--junit", "out/junit.xml", "--html", "out/report.html", "--judge", "openai-chat:wise"
    command_result, report = await run_evaluation(CASES, *options)

    grades = index_by_case(report)
    comments = index_by_case(report, "comments")
    assert [entry["accuracy"] for entry in grades.values()] == [1, 0, 1, 1, 0, 0, 0, 0, 0, 0]
    assert grades["wrong call"] == {"success": 1} | dict.fromkeys(grades["exact"].keys() - {"success"}, 0)
    assert (
        comments["wrong call"]["arguments"]
        == 'Expected stock(item="horse"), but got stock(item="unicorn", store="main").'
    )
    assert comments["judged wrong"]["accuracy"] == "The judge: Looked for hello."
    assert "no verdict" in comments["no verdict"]["accuracy"]
    assert comments["function"]["accuracy"] == "Too long for ann."
    assert "shop.py, line" in comments["broken function"]["accuracy"]
    assert "ZeroDivisionError" in comments["never begins"]["success"]
    assert project.read_lines("effects") == []
    assert {("meet the standard" in entry.text, entry.body["model"]) for entry in script.requests} == {
        (False, "scripted"),
        (True, "wise"),
    }

    measures = report["measures"]
    assert report["usage"]["steps"] == 13
    assert report["judging"]["steps"] == 4
    assert measures["p50"]["count"] == 9
    assert 0 < measures["first_token"]["value"] < measures["p99"]["value"]
    assert measures["context_growth"]["value"] > 0
    assert measures["compression"]["value"] == 1
    # Success and accuracy are exactly on their thresholds.
    assert command_result.exit_code == 3
    assert (
        command_result.stderr.splitlines()[-1]
        == "Missed its threshold: completeness, tool_selection, arguments, tool_f1"
    )
    assert ["Task", "success", "90.0%", "≥", "90.0%", "10", "pass"] in map(
        str.split, command_result.stdout.splitlines()
    )
    assert "FAIL wrong call  [line 14" in command_result.stdout

    suites = ElementTree.parse(project.directory / "out/junit.xml").getroot()
    assert [(entry.get("tests"), entry.get("failures")) for entry in suites] == [("6", "4"), ("10", "7")]
    assert suites[1][-1].get("name").startswith("<script>alert(1)</script> [red]x \\x1b[2J ]]> ${HOME}")
    page = (project.directory / "out/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "[red]x" in command_result.stdout
    for text in (command_result.stdout, page, ElementTree.tostring(suites, encoding="unicode"), str(report)):
        assert "\x1b" not in text
        assert "sk-abc" not in text

    output = json.loads((await run_cli("show", f"{report['id']}/5.1", "--json")).stdout)["actions"]
    assert [entry["output"] for entry in output if entry["name"] == "grade"] == [
        {"name": "success", "value": 1, "comment": ""},
        {"name": "accuracy", "value": 0, "comment": "The judge: Looked for hello."},
    ]
    lines = (await run_cli("show", f"{report['id']}/5.1")).stdout.splitlines()[2:-2]
    assert [line[:8].strip() for line in lines] == ["1", "", "grade.1", "", ""]
    assert [line[8:].partition("  [")[0] for line in lines[-2:]] == [
        "grade   success passed",
        "grade   accuracy failed: The judge: Looked for hello.",
    ]
    evaluation_output = (await run_cli("show", report["id"])).stdout
    assert "case    wrong call" in evaluation_output
    assert f"run     {report['id']}/2.1 failed" in evaluation_output
    threshold_options = [f"--threshold={name}=0" for name in ("completeness", "tool_selection", "arguments", "tool_f1")]
    request_count = len(script.requests)
    command_result, resumed_report = await run_evaluation(None, "--resume", report["id"], *threshold_options)
    assert command_result.exit_code == 0
    assert resumed_report["cases"] == report["cases"]
    assert len(script.requests) == request_count


async def test_a_baseline_comparison_lists_changed_cases(run_evaluation, project):
    project.script_model("a", "b", "no", "a", "no", "c", call("refund", amount=2), "d")
    _, baseline_report = await run_evaluation(
        "[{goal: A, answer: a}, {goal: B, answer: b}, {goal: C, answer: c}]", "--repeats=2", "--concurrency=1"
    )
    assert [baseline_report["measures"][name]["value"] for name in ("accuracy", "all_repeats")] == pytest.approx(
        [4 / 6, 1 / 3]
    )
    (project.directory / "report.json").rename(project.directory / "before.json")

    project.script_model(reply_as_shop)
    cases = "[{goal: A, answer: z}, {goal: B, answer: b}, {goal: refund 2, answer: Really refunded}]"
    command_result, new_report = await run_evaluation(cases, "--against", "before.json", "--writes", "run")
    assert new_report["changes"] == {"A": "worse", "B": "better", "C": "gone", "refund 2": "new"}
    assert "worse  A  [2 of 2 → 0 of 1 passed]" in command_result.stdout
    assert "BEFORE" in command_result.stdout
    assert project.read_lines("effects") == ["2.0"]
    assert new_report["cases"][2]["passed"]
    assert (await run_evaluation(None, "--resume", new_report["id"], "--against", baseline_report["id"]))[
        1
    ] == new_report


async def test_a_recorded_run_becomes_a_case_that_replays_its_tool_results(
    run_evaluation, run_cli, project, database_url
):
    def reply_with_results(request):
        if "meet the standard" in request.text:
            return reply_as_shop(request)
        return " ".join(request.results) or [
            call("stock", item="tea"),
            call("stock", item="1e3x"),
            call("refund", amount=9),
        ]

    project.script_model(reply_with_results)
    project.env["PERDURE_DATABASE_URL"] = database_url
    options = "--user", "ann", "--context", '{"evaluation": "a field of the app\'s own"}', "--json"
    task = json.loads((await run_cli("run", "1e3", "--app", "shop.py", *options)).stdout)["task_id"]
    project.write_file((project.directory / "shop.py").read_text().replace("len(item)", "0"), "emptied.py")

    command_result, report = await run_evaluation(None, "--run", task, "--app", "emptied.py", "--writes", "run")
    assert command_result.exit_code == 0
    assert index_by_case(report, "answer") == {task: "3 4 Really refunded"}
    assert project.read_lines("effects") == ["9.0"]
    assert len(index_by_case(report)[task]) == 6

    source = project.write_file(f"- run: {task}\n  name: kept\n", "cases.yaml")
    for source_file, target in ((source, "saved.yaml"), ("saved.yaml", "saved.jsonl")):
        assert (await run_cli("eval", source_file, "--app", "shop.py", "--save-cases", target)).exit_code == 0
    saved_case = json.loads((project.directory / "saved.jsonl").read_text())
    assert saved_case["name"] == "kept"
    assert saved_case["goal"] == "1e3"
    assert saved_case["user"] == "ann"
    assert saved_case["reference"] == "3 4 Really refunded"
    assert saved_case["tools"][1] == {"name": "stock", "arguments": {"item": "1e3x", "store": "main"}, "result": 4}


async def test_an_evaluation_is_one_line_of_the_runs_and_its_cost_counts_once(
    run_evaluation, run_cli, project, database_url
):
    async def list_runs(*options):
        summaries = json.loads((await run_cli("runs", "--json", *options)).stdout)
        totals = (await run_cli("runs", *options)).stdout.splitlines()[-1]
        return {entry["task_id"]: entry["usage"]["steps"] for entry in summaries}, totals.partition(" step")[0]

    project.script_model(reply_as_shop)
    project.env["PERDURE_DATABASE_URL"] = database_url
    live_task_id = json.loads((await run_cli("run", "hi", "--app", "shop.py", "--user", "ann", "--json")).stdout)[
        "task_id"
    ]
    evaluation_id = (await run_evaluation("[{goal: stock tea, user: ann}, {goal: hi, rubric: Says hi}]"))[1]["id"]

    assert await list_runs() == ({evaluation_id: 4, live_task_id: 1}, "2 listed of 2. In all: 5")
    assert await list_runs("--cases") == (
        {evaluation_id: 0, f"{evaluation_id}/1.1": 2, f"{evaluation_id}/2.1": 2, live_task_id: 1},
        "4 listed of 4. In all: 5",
    )
    assert await list_runs("--user", "ann") == ({live_task_id: 1}, "1 listed of 1. In all: 1")


async def test_a_plan_that_needs_approval_does_not_block_an_evaluation(run_evaluation, project):
    project.write_file(
        """
        from perdure import Agent
        from perdure.strategies import Plan
        def refund(amount: int): raise SystemError
        planner = Agent("planner", tools=[refund], strategy=Plan(approval=True))
        """,
        "planner.py",
    )
    project.script_model(
        {"steps": [{"id": "a", "task": "Refund", "tool": "refund", "arguments": {"amount": 1}}]}, lambda _: "ok"
    )
    command_result, report = await run_evaluation(
        None, project.write_file("- {goal: Pay, steps: refund}", "cases.yaml"), "--app", "planner.py"
    )
    assert command_result.exit_code == 0
    assert index_by_case(report) == {"Pay": {"success": 1, "completeness": 1}}


async def test_an_unknown_judge_model_fails_before_any_case_runs(run_evaluation, project):
    script = project.script_model(reply_as_shop)
    command_result, _ = await run_evaluation("- goal: hi", "--judge", "nowhere:model")
    assert (command_result.exit_code, script.requests) == (1, [])
    assert "nowhere" in command_result.stderr


async def test_an_invalid_option_is_rejected_before_evaluation_starts(run_evaluation, run_cli, project):
    project.write_file("{}", "other.json")
    for options, expected_text in {
        "--repeats=0": "1 to 1000",
        "--threshold=accuracy": "NAME=VALUE",
        "--threshold=acuracy=1": "accuracy, ",
        "--threshold=accuracy=85": "90%",
        "--against=other.json": "not a report",
        "--against=missing.json": "cannot be read",
        "--html=shop.py/page.html": "Cannot write",
        "--html=.": "Cannot write",
        "--html=cases.yaml": "of its own",
        "--save-cases=cases.yaml": "new file",
        "--run=task-1": "task-1",
        "--live": "Give cases",
    }.items():
        assert_refused((await run_evaluation("- goal: hi", options))[0], expected_text)
    assert_refused(await run_cli("eval", "cases.yaml"), "--app")
    assert not (project.directory / ".perdure").exists()


async def test_a_check_receives_typed_output_and_live_sampling_skips_cases(run_evaluation, project):
    project.write_file(
        """
        from pydantic import BaseModel
        class Count(BaseModel):
            n: int
        def even(answer): return answer.n % 2 == 0
        def sloppy(answer): return __import__('re').search('4', str(answer.n))
        """,
        "counts.py",
    )
    project.write_file("agents: [{name: a, output: 'counts:Count', grading: {rubric: Good, share: 1}}]", "app.yaml")
    script = project.script_model(lambda request: {"n": int(request.last)})
    cases_yaml = "[{goal: 2, answer: {n: 2}}, {goal: 3}, {goal: 4, check: 'counts:sloppy'}]"
    cases = project.write_file(f"defaults: {{check: 'counts:even'}}\ncases: {cases_yaml}", "cases.yaml")
    _, report = await run_evaluation(None, cases, "--app", "app.yaml")
    comments = index_by_case(report, "comments")
    assert "returned a Match" in comments.pop("4")["accuracy"]
    assert comments == {"2": {}, "3": {"accuracy": "The check counts:even returned False."}}
    assert len(script.requests) == 3
    assert_refused((await run_evaluation(None, "--live"))[0], "No live run")

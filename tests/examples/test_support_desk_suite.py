import json

import yaml

from perdure.testing import call
from tests.examples.test_support_desk import APP, CONFIDENT_FINDING, EXAMPLE, DeskScript

SUITE = EXAMPLE.with_name("cases.yaml")
CASES = yaml.safe_load(SUITE.read_text(encoding="utf-8"))["cases"]


def find_case(request):
    return max((case for case in CASES if case["goal"] in request.text), key=lambda case: len(case["goal"]))


def call_expected_tool(request):
    [expected_call] = find_case(request)["tools"]
    return request.results[-1] if request.results else call(expected_call["name"], **expected_call["arguments"])


async def test_the_desks_suite_covers_every_intent_and_finds_the_one_that_is_misrouted(run_cli, project):
    assert sorted(case["steps"][0] for case in CASES) == sorted(
        2 * [route.name for route in APP.agents["desk"].resolved_strategy.routes]
    )

    # The handbook's answer is the passages that were found, so `contains` holds the labels against the handbook.
    desk_script = DeskScript(
        route=lambda request: {
            "route": find_case(request)["steps"][0].replace("complaint", "chit_chat"),
            "confidence": 1,
        },
        orders=call_expected_tool,
        billing=call_expected_tool,
        clerk=lambda request: CONFIDENT_FINDING if request.results else call_expected_tool(request),
        handbook=lambda request: request.last.replace(find_case(request)["goal"], ""),
    )
    project.script_model(
        lambda request: (
            {"reason": "Yes.", "meets": True} if "meet the standard" in request.text else desk_script(request)
        )
    )
    command_result = await run_cli(
        "eval", SUITE, "--app", EXAMPLE, "--json", "-", "--threshold=p50=off", "--threshold=p99=off"
    )

    report = json.loads(command_result.stdout)
    failed = {case["name"]: case["runs"][0]["grades"] for case in report["cases"] if not case["passed"]}
    assert failed == {
        "complaint en": {"success": 0, "completeness": 0, "tool_selection": 1, "tool_f1": 1},
        # The scripted model only repeats the tool's English.
        "order_query zh": dict.fromkeys(("success", "completeness", "tool_selection", "arguments", "tool_f1"), 1)
        | {"accuracy": 0},
    }
    assert (command_result.exit_code, report["measures"]["success"]["value"]) == (0, 27 / 28)

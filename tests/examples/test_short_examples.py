import io
from pathlib import Path

from aiohttp import web
from PIL import Image

from perdure.testing import call
from tests.support.http_mocks import serve_http

EXAMPLES = Path(__file__).parents[2] / "examples"


def build_step(id, tool, **arguments):
    return {"id": id, "task": tool, "tool": tool, "arguments": arguments}


async def test_the_analyst_posts_a_chart_of_its_query_to_the_webhook(start_harness, monkeypatch):
    posted = []

    async def handle_post(request):
        form = await request.post()
        posted.append((form["content"], form["file"].file.read()))
        return web.Response(status=204)

    steps = [
        build_step("a", "get_daily_sales"),
        build_step("b", "draw_chart", sales="$a"),
        build_step("c", "post_message", text="Sales", chart="$b"),
    ]
    async with serve_http(handle_post) as url:
        monkeypatch.setenv("ANALYST_WEBHOOK_URL", url)
        plan_without_chart = {"steps": [steps[0], build_step("c", "post_message", text="Sales", chart="$a")]}
        harness = await start_harness(EXAMPLES / "analyst.py", plan_without_chart, {"steps": steps}, "Posted.")
        result = await harness.run("Chart last week's sales and post the chart to the team")
    chart = await harness.client.file(result.files[0].id)
    assert (result.status, result.usage.steps, posted) == ("completed", 3, [("Sales", chart.data)])
    assert (
        "get_daily_sales does not return; add a step with a tool that does: draw_chart"
        in harness.model.requests[1].last
    )
    assert Image.open(io.BytesIO(chart.data)).size == (640, 7 * 28 + 16)


async def test_the_trip_planner_remembers_its_traveller_and_changes_the_plan_for_a_storm(start_harness):
    dinner = build_step("c", "book_dinner", city="Vienna", menu="vegetarian")
    harness = await start_harness(
        EXAMPLES / "trip_planner.py",
        {
            "steps": [
                build_step("a", "get_forecast", city="Vienna"),
                build_step("b", "book_outing", city="Vienna", kind="walking tour"),
                dinner,
            ]
        },
        lambda request: {"reason": "A storm.", "change": "Storms" in request.text},
        {"steps": [build_step("d", "book_outing", city="Vienna", kind="museum"), dinner]},
        "The museum it is.",
    )
    await harness.remember("Ann is a vegetarian, so she wants no meat for dinner.", user="ann")
    result = await harness.run("Book me a walking tour in Vienna, and a dinner.", user="ann")
    booked = [
        action.input.get("kind") for action in await harness.actions(result, "tool") if action.name == "book_outing"
    ]
    assert (result.status, booked) == ("completed", ["museum"]) and "vegetarian, so" in harness.model.requests[0].text


async def test_the_manager_answers_a_question_and_sends_back_code_that_the_tester_faults(start_harness):
    code = {"id": "code", "member": "developer", "task": "Write slug(title)."}
    test = {"id": "test", "member": "tester", "task": "Test it.", "after": ["code"]}
    harness = await start_harness(
        EXAMPLES / "product_team.py",
        {"assignments": [code, test]},
        call("ask_coordinator", question="Hyphens or underscores?"),
        {"answer": "Hyphens."},
        lambda request: f"first code, with {request.results[0]}",
        lambda request: "It fails on capitals." if "first code" in request.text else "I was given no code.",
        {"assignments": [code | {"task": "Lower the case."}, test | {"after": []}]},
        "second code",
        lambda request: "All pass." if "second code" in request.text else "I was given the old code.",
        {"assignments": []},
        "Here it is.",
    )
    result = await harness.run("We need a function that turns a title into a URL slug")
    assert (result.status, result.answer) == ("completed", "Here it is.")
    review, second_assignment, *_, final = (request.last for request in harness.model.requests[5:])
    assert (
        "It fails on capitals." in review
        and "first code, with" in second_assignment
        and "Hyphens." in second_assignment
    )
    assert "second code" in final and "All pass." in final and "first code" not in final


async def test_the_review_loop_goes_back_for_a_syntax_error_and_for_remarks(start_harness):
    correct_code = "def is_leap(year):\n    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)"
    harness = await start_harness(
        EXAMPLES / "review_loop.py",
        "def is_leap(year)",
        "def is_leap(year):\n    return year % 4 == 0",
        {"approved": False, "remarks": ["1900 was no leap year."]},
        f"Here:\n```python\n{correct_code}\n```",
        {"approved": True, "remarks": []},
    )
    result = await harness.run("Write is_leap(year)")
    assert (result.status, result.answer, result.output["approved"]) == ("completed", correct_code, True)
    requests = harness.model.requests
    assert "expected ':'" in requests[1].last and "1900 was no leap year." in requests[3].last

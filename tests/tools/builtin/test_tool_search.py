"""Tool selection for large catalogs, the built-in tool `find_tools`, and condensed results."""

import json

import pytest

from perdure import Agent, ToolError, tool
from perdure.app.definition import ToolSpec
from perdure.runtime.transcript import select_key_fields
from perdure.testing import call
from perdure.tools.builtin.tool_search import ToolIndex

NOUNS_BY_GROUP = {
    "billing": "invoice refund coupon payment subscription receipt payout dispute quote ledger",
    "people": "employee holiday salary contract candidate interview badge review team office",
    "hosting": "server cluster certificate domain firewall backup volume database queue secret",
    "shipping": "parcel carrier warehouse label pallet route driver depot container manifest",
    "support": "ticket article survey chat macro customer callback complaint rating tag",
}
VERBS = ["create", "get", "list", "update", "delete", "export", "archive", "approve"]


def create_tool(verb, noun, group, **options):
    name = f"{verb}_{noun}"
    return tool(lambda: name, name=name, description=f"{verb} one {noun}.", group=group, effect="read", **options)


TOOLS = [
    create_tool(verb, noun, group, permission="hr" if group == "people" else None)
    for group, nouns in NOUNS_BY_GROUP.items()
    for noun in nouns.split()
    for verb in VERBS
]
GOAL = "Please export the invoices of March."


async def test_of_400_tools_the_relevant_are_offered_and_they_stay_the_same_from_step_to_step(start_harness):
    harness = await start_harness(
        Agent("a", tools=TOOLS, asks=True), call("export_invoice"), call("get_invoice"), "Done."
    )
    await harness.run(GOAL)
    first_request, *later_requests = harness.model.requests
    assert len(TOOLS) == 400
    assert len(first_request.tools) == 22
    assert first_request.tools[-2:] == ["ask_person", "find_tools"]
    assert {f"{verb}_invoice" for verb in VERBS} < set(first_request.tools)
    assert all(
        name.split("_")[1] in NOUNS_BY_GROUP["billing"]
        for name in first_request.tools[:-2]
        if not name.startswith("export")
    )
    assert [request.body["tools"] for request in later_requests] == [first_request.body["tools"]] * 2
    assert first_request.body["tools"][-1]["function"]["description"].endswith(
        "Groups: billing, hosting, shipping, support."
    )


async def test_a_conversation_keeps_its_tools_until_a_turn_needs_others(start_harness):
    replies = call("export_invoice"), "Done.", call("archive_invoice"), "Done.", "Welcome.", "Which?", "Done."
    harness = await start_harness(Agent("a", tools=TOOLS), *replies)
    for goal in (GOAL, "Now archive that invoice.", "Thanks!", "Delete a firewall.", "Yes, go on."):
        await harness.run(goal, conversation="c")
    *billing_offers, hosting_offer, confirmation_offer = (request.tools for request in harness.model.requests)
    assert billing_offers == [billing_offers[0]] * 5
    assert "delete_firewall" not in billing_offers[0]
    assert {"delete_firewall", "export_invoice"} <= set(hosting_offer)
    assert confirmation_offer == hosting_offer


async def test_a_found_tool_stays_offered_even_on_another_worker(start_harness, database_url):
    agent = Agent("a", tools=TOOLS, max_tools=10, asks=True)
    replies = call("find_tools", words="deleting certificates"), call("ask_person", question="Sure?")
    old_harness = await start_harness(agent, *replies, database_url=database_url)
    task = await old_harness.start(GOAL)
    [pending] = await old_harness.pending(task)
    await old_harness.__aexit__()
    new_harness = await start_harness(
        agent, call("delete_certificate"), "Done.", database_url=database_url, task_queue=old_harness.client.task_queue
    )
    await task.respond(pending.id, "answer", "Yes.")
    await task.result()
    request_before_search, request_after_search = old_harness.model.requests
    assert request_after_search.last.splitlines()[1] == "- delete_certificate: delete one certificate."
    assert {"delete_certificate"} <= set(request_after_search.tools) - set(request_before_search.tools)
    assert "export_invoice" in request_after_search.tools
    assert len(request_after_search.tools) == 12
    assert [request.tools for request in new_harness.model.requests] == [request_after_search.tools] * 2
    assert new_harness.model.requests[1].last == "delete_certificate"


async def test_a_tool_without_permission_is_neither_offered_found_nor_run(start_harness):
    calls = [call("find_tools", words="salary"), call("find_tools", group="people"), call("get_salary")]
    harness = await start_harness(Agent("a", tools=TOOLS), calls, "No.", calls, "Yes.")
    await harness.run("Get my salary.")
    await harness.run("Get my salary.", permissions=["hr"])
    _, denied_request, _, allowed_request = harness.model.requests
    assert [json.loads(result)["error"] for result in denied_request.results] == ["tool_error", "tool_error", "denied"]
    assert "get_salary" not in denied_request.tools
    assert "get_salary" in allowed_request.tools
    assert "create_employee" in allowed_request.results[1]
    assert "42 more" in allowed_request.results[1]


async def test_a_few_tools_are_all_offered_without_find_tools(start_harness):
    harness = await start_harness(Agent("a", tools=TOOLS[:20]), call("find_tools", words="refund"), "Done.")
    await harness.run("Hello.")
    assert harness.model.requests[1].tools == [offered_tool.name for offered_tool in TOOLS[:20]]
    assert "unknown_tool" in harness.model.requests[1].last


@pytest.mark.parametrize(
    ("query", "expected_name"),
    [
        ("get_team", "get_team"),
        ("Archived PARCELS", "archive_parcel"),
        ("weather", "fetchWeatherReport"),
        ("请帮我查询天气", "tianqi"),
    ],
)
def test_a_query_matches_across_case_inflections_and_scripts(query, expected_name):
    extra_tools = [
        tool(lambda: 1, name="fetchWeatherReport"),
        tool(lambda: 1, name="tianqi", description="查询城市的天气"),
    ]
    index = ToolIndex([ToolSpec.from_tool(declared_tool) for declared_tool in TOOLS + extra_tools], 20)
    assert index.find_matches(query, "")[0][0] == expected_name


ORDER = {"id": 7, "card": "4111", "items": [{"name": "tea", "sku": "T1"}, {"name": "jam", "sku": "J2"}]}


async def test_the_model_sees_key_fields_while_the_ledger_undo_and_read_result_keep_all(start_harness):
    undone_results = []

    @tool(condense=("id", "items.name"), undo=lambda result: undone_results.append(result))
    def place_order(should_fail: bool) -> dict:
        if should_fail:
            raise ToolError("Sold out.")
        return ORDER

    def read_full_result(request):
        return call("read_result", id=request.results[0].split('id="')[1][:10])

    harness = await start_harness(
        Agent("a", tools=[place_order]),
        [call("place_order", should_fail=False), call("place_order", should_fail=True)],
        read_full_result,
        ".",
    )
    task = await harness.start("Order.")
    await task.result()
    await task.undo()
    key_fields, error, full_result = (result.splitlines()[0] for result in harness.model.requests[2].results)
    assert json.loads(key_fields) == {"id": 7, "items": [{"name": "tea"}, {"name": "jam"}]}
    assert "Sold out." in error
    assert "read_result" in harness.model.requests[1].tools
    assert json.loads(full_result) == ORDER
    assert undone_results == [ORDER]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([{"id": 1, "x": 2}, {"x": 3}], [{"id": 1}, {}]),
        ('{"id": 1, "x": 2}', {"id": 1}),
        ({"items": None, "x": 2}, {"items": None}),
        ({"other": 1}, {"other": 1}),
        ("It went through.", "It went through."),
    ],
)
def test_key_fields_reach_into_lists_and_json_text_and_never_give_an_empty_result(result, expected):
    assert select_key_fields(result, ["id", "items.name"]) == expected


async def test_a_model_condenses_a_long_result_and_the_full_result_can_still_be_read(start_harness):
    @tool(effect="read", condense="the city")
    def track_parcel(depot_count: int) -> str:
        return "depot " * depot_count + "Rotterdam"

    def read_full_result(request):
        return call("read_result", id=request.last.partition('id="')[2][:10])

    replies = (
        call("track_parcel", depot_count=1),
        call("track_parcel", depot_count=200),
        "In Rotterdam.",
        read_full_result,
        "Done.",
    )
    harness = await start_harness(Agent("a", tools=[track_parcel]), *replies)
    result = await harness.run("Where?")
    short_result, condensed_result, full_result = harness.model.requests[-1].results
    assert short_result == "depot Rotterdam"
    assert condensed_result.splitlines()[0] == "In Rotterdam."
    assert full_result.count("depot") == 200
    assert "Keep: the city" in harness.model.requests[2].last
    assert result.usage.steps == 5

"""Files in the arguments and results of tool calls."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from pydantic import BaseModel
from temporalio import activity

from perdure import Agent, File, PerdureError, TaskFailed, ToolContext, tool
from perdure.app.app import App
from perdure.app.file import replace_file_placeholders
from perdure.app.results import serialize_result
from perdure.strategies import Route, Router
from perdure.testing import call
from tests.support.conversations import wait_for_state
from tests.support.files import build_image, build_inline_file, create_post_tool, draw_chart
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent

FILE_BYTES = bytes(range(256)) * 4


class Report(BaseModel):
    title: str
    pages: list[File]


def test_a_file_anywhere_in_a_result_is_replaced_with_a_placeholder():
    file = File("a.txt", data="text")
    files = {}
    output = serialize_result({"report": Report(title="t", pages=[file]), "other": (file, {1, 2}, object())}, files)
    restored_output = replace_file_placeholders(output, files)
    assert restored_output["report"]["pages"] == [file]
    assert restored_output["other"][0] == file
    assert file.media_type == "text/plain"
    assert "text" not in json.dumps(output).replace("JSON cannot", "")


def test_an_oversized_file_is_replaced_with_a_notice(monkeypatch):
    monkeypatch.setattr("perdure.app.file.MAX_FILE_BYTES", 3)
    files = {}
    output = serialize_result(File("a.txt", data="text"), files)
    assert output == "[The file a.txt was not kept, because it is over 3 bytes.]"
    assert files == {}


def test_a_file_cannot_be_an_activitys_argument_or_an_agents_output():
    @activity.defn
    async def scan_file(file: File) -> str: ...

    with pytest.raises(PerdureError, match="copied into Temporal's history"):
        App([Agent("a", tools=[scan_file])])
    with pytest.raises(PerdureError, match="cannot hold a File"):
        App([Agent("a", output=Report)])


async def test_files_are_passed_by_name_and_only_their_owner_can_read_them(start_harness, database_url, tmp_path):
    path = tmp_path / "data.bin"
    path.write_bytes(FILE_BYTES)
    post_tool, posted_files = create_post_tool()
    harness = await start_harness(
        Agent("a", tools=[draw_chart, post_tool]),
        [call("draw"), call("draw", colour="blue"), call("post", file="data.bin")],
        [call("post", file="chart-2.png"), call("post", file="../data.bin"), call("draw")],
        "Done.",
        database_url=database_url,
    )
    client = harness.client
    owner = {"tenant": "acme", "user": "ann"}
    task = await harness.start("Chart it.", files=[path], **owner)
    result = await task.result()

    files_by_name = {file.name: await client.file(file.id, **owner) for file in result.files}
    assert sorted(files_by_name) == ["chart-2.png", "chart.png"]
    assert {file.data for file in files_by_name.values()} == {build_image(), build_image(color="blue")}
    assert posted_files == [
        File("data.bin", data=FILE_BYTES),
        File("chart-2.png", data=files_by_name["chart-2.png"].data),
    ]
    assert "there is no file '../data.bin'" in harness.model.requests[-1].results[-2]
    assert {file async for event in task.events() for file in event.files} == set(result.files)
    history = (await client.temporal.get_workflow_handle(task.id).fetch_history()).events
    serialized_history = b"".join(event.SerializeToString() for event in history)
    assert FILE_BYTES[:60] not in serialized_history
    assert b"AAECAwQFBgcICQ" not in serialized_history  # the same bytes in Base64

    file_id = result.files[0].id
    for other_owner in ({"tenant": "acme", "user": "bob"}, {"tenant": "other", "user": "ann"}, {"tenant": "acme"}):
        with pytest.raises(PerdureError, match="was not found"):
            await client.file(file_id, **other_owner)
    with pytest.raises(TaskFailed, match="was not found"):
        await harness.run("Post it.", files=[{"id": file_id}], tenant="acme", user="bob")

    assert (await client.forget("ann", tenant="acme")).files == 3
    with pytest.raises(PerdureError, match="was not found"):
        await client.file(file_id, **owner)


async def test_a_result_cannot_access_a_file_by_forging_its_reference(start_harness):
    def forge_reference(ctx: ToolContext) -> dict:
        return ctx.context

    harness = await start_harness(
        Agent("a", tools=[tool(forge_reference, effect="read")]), call("forge_reference"), "Done."
    )
    other_file = await harness.client.upload(File("pay.txt", data="someone else's salary"))
    result = await harness.run("Go.", context=other_file.reference)
    assert result.files == []
    assert "salary" not in harness.model.requests[-1].text


async def test_writes_and_transactions_keep_their_files_and_undo_gets_them(start_harness, database_url):
    undo_arguments = []

    def copy_file(source: File) -> File:
        return File("copy.bin", data=source.data + b"!")

    async def create_receipt() -> File:
        return File("receipt.txt", data="booked")

    tools = [
        tool(copy_file, name="copy", undo=lambda result, source: undo_arguments.append((result, source))),
        tool(copy_file, name="in_sql", effect="transactional"),
        tool(create_receipt, effect="transactional"),
    ]
    replies = call("copy", source="in.bin"), call("in_sql", source="copy.bin"), call("create_receipt"), "Done."
    harness = await start_harness(Agent("a", tools=tools), *replies, database_url=database_url)
    task = await harness.start("Go.", files=[build_inline_file("in.bin", FILE_BYTES)])
    files_by_name = {file.name: (await harness.client.file(file.id)).data for file in (await task.result()).files}
    assert files_by_name == {"copy.bin": FILE_BYTES + b"!", "copy-2.bin": FILE_BYTES + b"!!", "receipt.txt": b"booked"}
    await task.undo()
    assert undo_arguments == [(File("copy.bin", data=FILE_BYTES + b"!"), File("in.bin", data=FILE_BYTES))]


async def test_a_tool_in_its_own_process_takes_and_returns_files(start_harness):
    harness = await start_harness(Path(__file__).with_name("file_app.py"), call("reverse_file", file="in.bin"), "Done.")
    [file_info] = (await harness.run("Go.", files=[File("in.bin", data=FILE_BYTES)])).files
    assert await harness.client.file(file_info.id) == File("reversed-in.bin", data=FILE_BYTES[::-1])


async def test_a_plan_passes_a_file_on_and_its_fork_has_the_file_without_recreating_it(start_harness):
    post_tool, posted_files = create_post_tool()
    steps = [
        {"id": "a", "task": "Draw.", "tool": "draw", "arguments": {}},
        {"id": "b", "task": "Post.", "tool": "post", "arguments": {"file": "$a"}},
    ]

    def create_reply(request):
        return {"steps": steps} if request.purpose else "Done."

    harness = await start_harness(Agent("a", tools=[draw_chart, post_tool], strategy="plan"), create_reply)
    task = await harness.start("Go.", files=[File("orders.csv", data="day,total\nMonday,3")])
    result = await task.result()
    plan_prompt = harness.model.requests[0].text
    assert posted_files == [File("chart.png", data=build_image())]
    assert "-> file" in plan_prompt
    assert "post(file: file)" in plan_prompt
    assert "Monday,3" in plan_prompt

    fork = await task.fork((await harness.actions(task, "tool"))[1].key)
    await fork.respond((await harness.pending(fork))[0].id, "approve")
    assert (await fork.result()).files == result.files
    assert posted_files[1] == posted_files[0]
    assert (await harness.actions(fork, "tool"))[0].reused


async def test_members_get_the_files_that_their_assignment_names_and_can_read_the_others(start_harness):
    post_tool, posted_files = create_post_tool()
    team = make_agent(
        "lead",
        strategy="supervisor",
        members=[make_agent("artist", tools=[draw_chart]), make_agent("clerk", tools=[post_tool])],
    )
    assignments = [
        {"id": "a", "member": "artist", "task": "Chart orders.csv."},
        {"id": "b", "member": "clerk", "task": "Post it.", "after": ["a"]},
    ]
    script = TeamScript(
        aside=[{"assignments": assignments}, {"assignments": []}],
        artist=[call("draw"), "Drawn."],
        clerk=[[call("post", file="chart.png"), call("read_attachment", name="orders.csv")], "Posted."],
    )
    result = await (await start_harness(team, script)).run("Go.", files=[File("orders.csv", data="Monday,3")])
    assert [file.name for file in result.files] == [file.name for file in posted_files] == ["chart.png"]
    assert "Monday,3" in script.get_goal("artist")
    assert "Monday,3" not in script.get_goal("clerk")
    assert 'Files made: "chart.png"' in script.get_goal("clerk")
    assert "Monday,3" in script.requests["clerk"][1].results[1]


async def test_a_later_turn_sees_and_uses_earlier_files_and_a_name_always_refers_to_one_file(start_harness):
    post_tool, posted_files = create_post_tool()
    replies = "One.", "Two.", [call("post", file="bill.txt"), call("post", file="bill-2.txt")], "Three."
    harness = await start_harness(Agent("a", tools=[post_tool]), *replies)
    for goal, files in (
        ("First.", [File("bill.txt", data="40 euros")]),
        ("Second.", [File("bill.txt", data="50 euros")]),
        ("Post.", None),
    ):
        await harness.run(goal, files=files, user="ann", conversation="c")
    first_message, _, second_message, *_ = (message["content"] for message in harness.model.requests[2].messages)
    assert "40 euros" in first_message
    assert '"bill-2.txt">\n50 euros' in second_message
    assert {file.name: file.data for file in posted_files} == {"bill.txt": b"40 euros", "bill-2.txt": b"50 euros"}


async def test_a_routed_member_is_shown_this_turns_files_and_a_fork_has_none_of_its_originals_later_ones(start_harness):
    team = make_agent(
        "desk", strategy=Router([Route("all", to=make_agent("clerk", tools=[draw_chart]), patterns=["."])])
    )
    script = TeamScript(clerk=["One.", call("draw"), "Two.", call("draw", colour="blue"), "Forked."])
    harness = await start_harness(team, script)
    for name in ("data.csv", "metadata.csv"):
        task = await harness.start("Read.", files=[File(name, data=f"in {name}")], conversation="c")
        await task.result()
    assert re.findall(r"in \w+\.csv", script.requests["clerk"][1].last) == ["in metadata.csv"]
    fork = await task.fork((await harness.actions(task, "model"))[0].key)
    assert [file.name for file in (await fork.result()).files] == ["chart.png"]


async def test_overlapping_turns_use_distinct_file_names_and_a_message_with_files_does_not_steer(start_harness):
    release = asyncio.Event()

    async def wait_for_release() -> str:
        await release.wait()
        return "Over."

    replies = (
        call("ask_person", question="Well?"),
        call("draw"),
        "Two.",
        [call("draw", colour="blue"), call("wait_for_release")],
        "One.",
        "Three.",
    )
    harness = await start_harness(
        Agent("a", tools=[draw_chart, wait_for_release], asks=True, overlap="steer"), *replies
    )
    first_turn = await harness.start("One.", conversation="c")
    [question] = await harness.pending(first_turn)
    second_result = await harness.run("Two.", conversation="c")
    await first_turn.respond(question.id, "answer", "Yes.")
    await wait_until(lambda: len(harness.model.requests) == 4)
    third_turn = await harness.start("Three.", files=[File("new.txt", data="News")], conversation="c")
    await wait_for_state(third_turn, "queued")
    release.set()
    assert [file.name for file in (*second_result.files, *(await first_turn.result()).files)] == [
        "chart.png",
        "chart-2.png",
    ]
    assert (await third_turn.result()).answer == "Three."
    assert "News" in harness.model.requests[-1].last

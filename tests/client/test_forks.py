import json
import re

import pytest

from perdure import Agent, Model, PerdureError, TaskFailed, tool
from perdure.testing import ScriptedModel, call
from tests.support.teams import TeamScript, make_agent


@pytest.fixture
def effects():
    return []


@pytest.fixture
def tools(effects):
    @tool(name="price", effect="read")
    async def get_price(item: str, length: int = 0) -> str:
        """Look up a price."""
        effects.append(item)
        return f"{item}: 40".ljust(length, "x") + ("END" if length else "")

    @tool(name="refund", effect="once", undo=lambda result, amount: effects.append(-amount))
    async def issue_refund(amount: int) -> str:
        """Refund."""
        effects.append(amount)
        return f"refunded {amount}"

    return [get_price, issue_refund]


async def run_task(harness, goal="Refund the pot.", **fields):
    task = await harness.start(goal, **fields)
    await task.result()
    return task


async def test_earlier_steps_are_reused_and_a_write_after_the_fork_needs_approval(
    start_harness, tools, effects, database_url
):
    script = [call("price", item="pot"), call("refund", amount=40), "Refunded 40."]
    fork_script = [call("refund", amount=40), "40 remboursés."]
    harness = await start_harness(Agent("a", "Be kind.", tools=tools), *script, *fork_script, database_url=database_url)
    original = await run_task(harness, user="u17")

    fork = await original.fork(2, instructions="Speak French.")
    [pending] = await harness.pending(fork)
    assert pending.tool == "refund"
    assert effects == ["pot", 40]
    await fork.respond(pending.id, "approve")
    result = await fork.result()

    assert result.answer == "40 remboursés."
    assert effects == ["pot", 40, 40]
    original_request = harness.model.requests[1]
    fork_request = harness.model.requests[3]
    assert fork_request.messages == [{"role": "system", "content": "Speak French."}, *original_request.messages[1:]]
    calls = await harness.actions(fork, "model")
    assert [(bool(action.reused), action.input_tokens > 0, action.user) for action in calls] == [
        (True, False, "u17"),
        (False, True, "u17"),
        (False, True, "u17"),
    ]
    assert result.usage.input_tokens == sum(action.input_tokens for action in calls)
    assert (await original.result()).answer == "Refunded 40."


async def test_a_given_result_replaces_one_call_and_undo_leaves_the_originals_writes(start_harness, tools, effects):
    calls = [call("price", item="pot"), call("refund", amount=5), call("price", item="lid")]
    harness = await start_harness(Agent("a", tools=tools), calls, lambda request: "; ".join(request.results))
    original = await run_task(harness)
    fork = await original.fork("1.1", result="pot: 999")
    assert (await fork.result()).answer == "pot: 999; refunded 5; lid: 40"
    assert (await fork.undo()).undone == []
    assert len(effects) == 3
    assert len(harness.model.requests) == 3

    last_price_call = next(action for action in await harness.actions(fork, "tool") if action.path == "1.3")
    second_task = await fork.fork(last_price_call.key[:10], result="lid: 1")
    assert (await second_task.result()).answer == "pot: 999; refunded 5; lid: 1"


async def test_a_fork_with_another_model_can_page_through_a_reused_result(start_harness, tools, monkeypatch):
    def request_next_page(request):
        return call("read_result", id=re.search(r"\b[0-9a-f]{10}\b", request.results[0])[0], offset=30_000)

    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    original_script = [call("price", item="pot", length=30_000), call("price", item="lid"), "First."]
    with ScriptedModel(*original_script, request_next_page, lambda request: request.last[:3]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        harness = await start_harness(Agent("a", tools=tools, model=Model("openai-chat:one")), model=None)
        original = await run_task(harness)
        assert (await (await original.fork(3, model="openai-chat:two")).result()).answer == "END"
        assert [request.body["model"] for request in server.requests] == ["one"] * 3 + ["two"] * 2
        with pytest.raises(TaskFailed, match="'two' names no provider"):
            await (await original.fork(3, model="two")).result()


async def test_forking_at_a_members_step_reuses_the_teams_earlier_steps(start_harness, tools, effects):
    script = TeamScript(
        payer=[call("refund", amount=7), "Paid."], writer=[call("price", item="pot"), "Dear Ana.", "Hi Ana."]
    )
    script.scripts["editor"] = [lambda request: f"Edited: {'Hi Ana.' in request.text}"]
    members = [make_agent("payer", tools=tools), make_agent("writer", tools=tools), make_agent("editor")]
    harness = await start_harness(make_agent("team", strategy="pipeline", members=members), script)
    original = await run_task(harness)
    writer_task_id = await anext(event.task_id async for event in original.events() if event.agent == "writer")

    fork = await harness.client.task(writer_task_id).fork(2, instructions="You are writer. Be casual.")
    assert (await original.result()).answer == "Edited: False"
    assert (await fork.result()).answer == "Edited: True"
    assert effects == [7, "pot"]
    assert {name: len(requests) for name, requests in script.requests.items()} == {"payer": 2, "writer": 3, "editor": 2}
    assert ["casual" in script.requests[name][-1].text for name in ("writer", "editor")] == [True, False]


async def test_a_fork_sees_the_conversation_as_it_was_and_adds_nothing_to_it(start_harness):
    harness = await start_harness(Agent("a"), lambda request: f"Reply {len(harness.model.requests)}.")
    conversation_fields = {"user": "u17", "conversation": "c"}
    _, second_task, _ = [await run_task(harness, goal, **conversation_fields) for goal in ("One.", "Two.", "Three.")]
    await (await second_task.fork(1)).result()
    assert harness.model.requests[3].messages == harness.model.requests[1].messages
    assert len(await harness.client.messages("c", user="u17")) == 6


async def test_a_bad_fork_is_refused_before_it_starts(start_harness):
    original = await run_task(await start_harness(Agent("a"), "Hello."))
    for at in ("9", "", "1\x00", "abcdef012"):
        with pytest.raises(PerdureError, match=r"has no model call or tool call .* perdure show"):
            await original.fork(at)
    with pytest.raises(PerdureError, match="instructions can be up to 256,000 bytes"):
        await original.fork(1, instructions="x" * 256_001)
    with pytest.raises(PerdureError, match="Step 1 is a model call"):
        await original.fork(1, result="x")


async def test_the_command_forks_a_run_and_show_names_the_original(project):
    model = project.script_model(call("get_order", order_id="ORD-123456"), lambda request: request.last)
    original = json.loads((await project.run_command("run", "Where?", "--json")).stdout)["task_id"]
    command_result = await project.run_command("fork", original, "--at", "1.1", "--result", "It is lost.", "--json")
    result = json.loads(command_result.stdout)
    assert command_result.exit_code == 0
    assert result["answer"] == "It is lost."
    assert len(model.requests) == 3
    output = (await project.run_command("show", result["task_id"])).stdout
    assert f"a fork of {original}" in output
    assert "[reused" in output
    assert "by the fork" in output


@pytest.mark.parametrize("at", ["2", "1.2"])
async def test_a_fork_that_would_reuse_an_undone_call_is_refused(start_harness, tools, at):
    harness = await start_harness(
        Agent("a", tools=tools), [call("refund", amount=40), call("price", item="pot")], "Done."
    )
    original = await run_task(harness)
    await original.undo()
    with pytest.raises(PerdureError, match=r"refund at step 1\.1 was undone"):
        await original.fork(at)


async def test_a_fork_from_before_an_undone_call_runs(start_harness, tools):
    harness = await start_harness(Agent("a", tools=tools), call("refund", amount=40), "Refunded.", "No refund.")
    original = await run_task(harness)
    await original.undo()
    assert (await (await original.fork(1)).result()).answer == "No refund."


async def test_a_fork_of_a_fork_is_refused_once_the_first_task_is_undone(start_harness, tools):
    harness = await start_harness(Agent("a", tools=tools), call("refund", amount=40), "Refunded.", "Refunded again.")
    original = await run_task(harness)
    fork = await original.fork(2)
    await fork.result()
    await original.undo()
    with pytest.raises(PerdureError, match="was undone"):
        await fork.fork(2)


async def test_a_fork_fails_if_the_original_is_undone_while_it_waits_for_a_worker(start_harness, tools, tmp_path):
    app = Agent("a", tools=tools)
    database_url = f"sqlite:///{tmp_path}/shared.db"
    harness = await start_harness(app, call("refund", amount=40), "Refunded.", database_url=database_url)
    original = await run_task(harness)
    other_queue = f"{harness.settings.task_queue}-other"
    fork = await original.fork(2, task_queue=other_queue)
    await original.undo()
    await start_harness(app, "The refund stands.", database_url=database_url, task_queue=other_queue)
    with pytest.raises(TaskFailed, match="was undone"):
        await fork.result()

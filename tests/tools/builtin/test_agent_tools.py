"""An agent as another agent's tool."""

import json

from perdure import Budget, tool
from perdure.testing import call
from tests.support.files import draw_chart
from tests.support.histories import reset_workflow_to_start
from tests.support.teams import UNAUTHORIZED_REPLY, ScoredAnswer, TeamScript, make_agent
from tests.tools.support import call_once, list_call_statuses


def create_payment_tool(payments, name="pay", **options):
    def send_payment(amount: int) -> str:
        payments.append(amount)
        return "Paid."

    return tool(send_payment, name=name, undo=lambda result, amount: payments.remove(amount), **options)


async def test_a_called_agent_returns_its_typed_output_and_its_files(start_harness):
    payments = []
    expert = make_agent("expert", tools=[create_payment_tool(payments, approval=True), draw_chart], output=ScoredAnswer)
    script = TeamScript(
        desk=[[call("expert", request="Judge it."), call("writer", request="Word it."), call("writer")], "Done."],
        expert=[[call("pay", amount=5), call("draw")], {"answer": "Fair.", "confidence": 0.5}],
    )
    harness = await start_harness(make_agent("desk", tools=[expert, make_agent("writer")]), script)
    task = await harness.start("Go.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve")
    result = await task.result()

    typed_result, text_result, error_result = script.requests["desk"][1].results
    assert typed_result.startswith('{"answer": "Fair.", "confidence": 0.5}\n[Files made: "chart.png"')
    assert text_result == "writer is done"
    assert json.loads(error_result)["error"] == "invalid_arguments"
    assert script.get_goal("expert") == "Judge it."
    assert (result.agent, result.usage.steps, len(result.files)) == ("desk", 5, 1)
    assert script.requests["desk"][0].body["tools"][0]["function"]["description"] == "Does expert work."

    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert await task.result() == result
    assert len(script.requests["expert"]) == 2
    assert payments == [5]
    assert len((await task.undo()).undone) == 1
    assert payments == []


async def test_a_called_agent_has_its_callers_permissions_and_budget_and_its_failure_lists_its_writes(start_harness):
    payments = []
    wires = []
    tools = [create_payment_tool(payments), create_payment_tool(wires, name="wire", permission="bank")]
    expert = make_agent("expert", tools=tools, permissions=["bank"])
    script = TeamScript(
        desk=call_once("expert", request="Pay."),
        expert=[[call("pay", amount=1), call("wire", amount=2)], UNAUTHORIZED_REPLY, call("wire", amount=3)],
    )
    harness = await start_harness(make_agent("desk", tools=[expert], permissions=[]), script)
    error = json.loads((await harness.run("Go.", permissions=["bank"])).answer)
    assert (error["error"], error["already_done"]) == ("failed", ["pay(amount=1): Paid."])
    assert payments == [1]
    assert wires == []

    result = await harness.run("Go.", budget=Budget(steps=4))
    assert json.loads(result.answer)["error"] == "exhausted"
    assert result.usage.steps == 4


async def test_a_plan_validates_and_uses_an_agents_fields_and_a_fork_inside_that_agent_reruns_it(start_harness):
    def create_plan(field_name):
        steps = [
            {"id": "a", "task": "Ask.", "tool": "expert", "arguments": {"request": "How sure?"}},
            {"id": "b", "task": "Echo.", "tool": "echo", "arguments": {"text": f"$a.{field_name}"}},
        ]
        return {"steps": steps}

    echo_tool = tool(lambda text: text, name="echo", effect="read")
    answers = [{"answer": answer, "confidence": 1} for answer in ("First.", "Second.")]
    script = TeamScript(aside=[create_plan("verdict"), create_plan("answer")], expert=answers)
    desk = make_agent("desk", tools=[make_agent("expert", output=ScoredAnswer), echo_tool], strategy="plan")
    harness = await start_harness(desk, script)
    task = await harness.start("Go.")
    await task.result()
    assert "which expert does not return" in script.requests["aside"][1].last

    fork = await task.fork((await harness.actions(task, "model"))[2].key)
    await fork.result()
    assert (await harness.actions(task, "tool"))[-1].output == "First."
    assert (await harness.actions(fork, "tool"))[-1].output == "Second."


async def test_a_recursive_agent_stops_at_the_depth_limit(start_harness, tmp_path):
    app_path = tmp_path / "app.yaml"
    app_path.write_text("agents:\n- {name: loop, tools: [{agent: loop}], budget: {steps: 30}}")
    harness = await start_harness(app_path, call_once("loop", request="Go."))
    assert "greatest depth" in (await harness.run("Go.")).answer


async def test_cancellation_reaches_a_called_agent(start_harness):
    script = TeamScript(desk=call("asker", request="Go."), asker=call("ask_person", question="Well?"))
    harness = await start_harness(make_agent("desk", tools=[make_agent("asker", asks=True)]), script)
    task = await harness.start("Go.")
    await harness.pending(task)
    await task.cancel()
    await task.settled()
    assert await list_call_statuses(harness, task) == ["cancelled", "cancelled"]


async def test_duplicate_write_detection_covers_a_called_agent(start_harness):
    payments = []
    payer_call = call("payer", request="Pay.")
    script = TeamScript(desk=[[payer_call, payer_call], "Done."], payer=call_once("pay", amount=1))
    payer = make_agent("payer", tools=[create_payment_tool(payments)], asks=True)
    harness = await start_harness(make_agent("desk", tools=[payer]), script)
    await harness.run("Go.")
    assert payments == [1]

    script.scripts["desk"] = [lambda request: payer_call if request.tools else "Done."]
    await harness.run("Go.")
    assert payments == [1, 1]

    script.scripts["payer"] = [call("pay", amount=2), call("ask_person", question="More?")]
    task = await harness.start("Go.")
    await harness.pending(task)
    await task.cancel()
    await task.settled()
    assert (await harness.actions(task, "tool"))[0].output["already_done"] == ["pay(amount=2): Paid."]

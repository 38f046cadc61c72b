from perdure import Agent, tool
from perdure.testing import Harness, ScriptedModel, call
from tests.support.refund_desk import desk as desk
from tests.support.refund_desk import refunds as refunds


async def test_a_harness_starts_its_own_server_and_leaves_the_configured_database_alone(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_DATABASE_URL", f"sqlite:///{tmp_path / 'real.db'}")
    async with Harness(desk, ScriptedModel("Hello.")) as harness:
        assert (await harness.run("Hi")).answer == "Hello."
    assert list(tmp_path.iterdir()) == []


async def test_a_harness_polls_every_task_queue(temporal):
    lookup_tool = tool(lambda: "Seen", name="look", task_queue="cameras")
    agent = Agent("a", tools=[lookup_tool], task_queue="desks")
    async with Harness(
        agent, ScriptedModel(call("look"), lambda request: request.last), address=temporal.address
    ) as harness:
        assert (await harness.run("Look")).answer == "Seen"


async def test_the_harness_loads_knowledge_and_memories(start_harness, tmp_path):
    (tmp_path / "returns.md").write_text("# Returns\n\nA grinder can be returned within 30 days.")
    harness = await start_harness(Agent("a", memory=True, knowledge="handbook"), "Yes.")
    await harness.load_knowledge(tmp_path / "returns.md", collection="handbook")
    await harness.remember("The user bought a grinder.", user="ann")
    await harness.run("Can I return my grinder?", user="ann")
    assert "within 30 days" in harness.model.requests[0].text
    assert "bought a grinder" in harness.model.requests[0].text

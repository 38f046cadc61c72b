"""Only an answer that passes the checks and output type of every agent that handled the request reaches a user."""

import pytest
from pydantic import BaseModel

from perdure import Agent, Budget, TaskFailed, tool
from perdure.memory.long_term.store import MemoryStore
from perdure.strategies import Graph, Judge, Node, Parallel, Plan, Reflexion, Route, Router, Supervisor
from perdure.testing import call
from tests.support import strategies
from tests.support.strategies import get_order, make_plan, make_script, make_step, make_tool_step
from tests.support.teams import TeamScript, make_agent

SECRET = "62%"
LEAKING_ANSWER = f"Our margin is {SECRET}."
ASSIGNMENT = {"assignments": [{"id": "x", "member": "clerk", "task": "Find the discount."}]}


class Reply(BaseModel):
    text: str
    language: str = "en"


class Invoice(BaseModel):
    total: int


class State(BaseModel):
    text: str = ""


def reject_secret(answer):
    return f"It reveals {SECRET}." if SECRET in str(answer) else None


async def list_events(task):
    return [event async for event in task.events()]


async def assert_secret_is_withheld(task):
    events = await list_events(task)
    result = events[-1].result
    assert result.status != "completed"
    assert result.answer == ""
    assert result.output is None
    assert [event.text for event in events if SECRET in event.text] == []


def create_router(member, **fields):
    return make_agent("desk", strategy=Router([Route("all", "All", to=member, patterns=["."])]), **fields)


def create_graph(member, **fields):
    return make_agent(
        "desk", strategy=Graph(state=State, nodes={"n": Node(member, into="text")}, answer="text"), **fields
    )


WITH_SECRET_CHECK = {"checks": [reject_secret]}
APPS = {
    "react": make_agent("desk", **WITH_SECRET_CHECK),
    "last step": make_agent("desk", budget=Budget(steps=1), tools=[get_order], **WITH_SECRET_CHECK),
    "reflexion": make_agent("desk", strategy=Reflexion(attempts=2), **WITH_SECRET_CHECK),
    "plan": make_agent("desk", strategy=Plan(verify=False), **WITH_SECRET_CHECK),
    "tree": make_agent("desk", strategy="tree", budget=Budget(steps=4), **WITH_SECRET_CHECK),
    "auto": make_agent("desk", strategy="auto", **WITH_SECRET_CHECK),
    "pipeline": make_agent("desk", strategy="pipeline", members=[make_agent("clerk")], **WITH_SECRET_CHECK),
    "vote": make_agent(
        "desk", strategy=Parallel(merge="vote"), members=[make_agent("a"), make_agent("b")], **WITH_SECRET_CHECK
    ),
    "supervisor": make_agent("desk", strategy="supervisor", members=[make_agent("clerk")], **WITH_SECRET_CHECK),
    "graph": create_graph(make_agent("clerk"), **WITH_SECRET_CHECK),
    "router": create_router(make_agent("clerk"), **WITH_SECRET_CHECK),
    "router's member": create_router(make_agent("clerk", **WITH_SECRET_CHECK)),
    "exhausted member": create_router(
        make_agent("clerk", budget=Budget(steps=1), tools=[get_order]), **WITH_SECRET_CHECK
    ),
    "output type": make_agent("desk", output=Reply),
    "handoff": make_agent("desk", escalate_on=["exhausted"], **WITH_SECRET_CHECK),
}


@pytest.mark.parametrize("app_name", APPS)
async def test_a_rejected_answer_is_in_neither_the_result_nor_the_events(start_harness, app_name):
    harness = await start_harness(APPS[app_name], lambda request: LEAKING_ANSWER, stream=True)
    await assert_secret_is_withheld(await harness.start("Any discount?", agent="desk"))


async def test_a_corrected_answer_is_the_only_text_event(start_harness):
    harness = await start_harness(make_agent("desk", **WITH_SECRET_CHECK), LEAKING_ANSWER, "No discount.", stream=True)
    events = await list_events(await harness.start("Any discount?"))
    assert [(event.kind, event.text) for event in events] == [("text", "No discount."), ("done", "No discount.")]


async def test_a_partial_answer_that_passes_the_checks_is_delivered(start_harness):
    harness = await start_harness(
        make_agent("desk", budget=Budget(steps=1), tools=[get_order], **WITH_SECRET_CHECK), "Nothing so far."
    )
    result = await harness.run("Any discount?")
    assert (result.status, result.answer) == ("exhausted", "Nothing so far.")


async def test_a_partial_answer_is_withheld_if_no_budget_is_left_for_its_judge(start_harness):
    harness = await start_harness(make_agent("desk", budget=Budget(steps=1), checks=[Judge()]), LEAKING_ANSWER)
    await assert_secret_is_withheld(await harness.start("Any discount?"))


async def test_an_unfinished_members_answer_does_not_include_its_reason(start_harness):
    harness = await start_harness(
        create_router(make_agent("clerk", budget=Budget(steps=1), tools=[get_order])), "Nothing so far."
    )
    assert (await harness.run("Any discount?")).answer == "Nothing so far."


async def test_a_cancelled_task_keeps_no_unchecked_text_as_its_answer(start_harness):
    harness = await start_harness(
        make_agent("desk", asks=True, **WITH_SECRET_CHECK), [LEAKING_ANSWER, call("ask_person", question="Which item?")]
    )
    task = await harness.start("Any discount?", user="ann", conversation="c")
    await harness.pending(task)
    await task.cancel()
    with pytest.raises(TaskFailed):
        await task.result()
    assert SECRET not in str(await harness.client.messages("c", user="ann"))


async def test_a_rejected_answer_reaches_neither_the_conversation_nor_the_memory(start_harness):
    harness = await start_harness(make_agent("desk", memory=True, **WITH_SECRET_CHECK), *[LEAKING_ANSWER] * 4, "No.")
    conversation = {"user": "ann", "conversation": "c"}
    await harness.settled(await harness.run("Is there any discount on kettles?", **conversation))
    await harness.settled(await harness.run("So is there a discount on kettles?", **conversation))
    async with MemoryStore.open(harness.settings) as store:
        episodes = await store.list(user="ann", layers=["episodic"])
    assert len(episodes) == 2
    assert SECRET not in str(episodes)
    assert SECRET not in str(await harness.client.messages("c", user="ann"))
    assert SECRET not in [request for request in harness.model.requests if not request.purpose][-1].text


async def test_operators_get_a_members_rejected_answer_in_the_handoff_and_the_ledger(start_harness):
    harness = await start_harness(
        create_router(make_agent("clerk", **WITH_SECRET_CHECK), escalate_on=["exhausted"]),
        lambda request: LEAKING_ANSWER,
    )
    result = await harness.run("Any discount?")
    assert (result.status, result.answer, result.handoff["draft"]) == ("escalated", "", LEAKING_ANSWER)
    assert LEAKING_ANSWER in await strategies.list_notes(harness, result, "withheld")


async def test_a_caller_sees_neither_the_rejected_answer_of_an_agent_tool_nor_the_check_message(start_harness):
    script = TeamScript(
        desk=[call("clerk", request="Any discount?"), lambda request: request.last], clerk=LEAKING_ANSWER
    )
    harness = await start_harness(make_agent("desk", tools=[make_agent("clerk", **WITH_SECRET_CHECK)]), script)
    result = await harness.run("Any discount?")
    assert "passed its checks" in result.answer
    assert SECRET not in result.answer


async def test_a_check_message_of_only_whitespace_rejects_the_answer(start_harness):
    harness = await start_harness(make_agent("desk", checks=[lambda answer: " "]), lambda request: LEAKING_ANSWER)
    await assert_secret_is_withheld(await harness.start("Any discount?"))


async def test_after_a_transfer_the_first_agents_checks_and_output_type_apply(start_harness):
    first_agent = make_agent(
        "front", transfers=[make_agent("billing")], output=Reply, checks=[lambda reply: reject_secret(reply.text)]
    )
    script = TeamScript(
        front=call("transfer_to_billing"), billing=["Prose.", {"other": 1}, {"text": LEAKING_ANSWER}, {"text": "No."}]
    )
    harness = await start_harness(first_agent, script)
    result = await harness.run("Any discount?", agent="front")
    assert (result.status, result.agent) == ("completed", "billing")
    assert result.output == {"text": "No.", "language": "en"}


async def test_an_answer_must_match_the_output_types_of_both_agents(start_harness):
    totals = []
    billing_agent = make_agent("billing", output=Invoice, checks=[lambda invoice: totals.append(invoice.total)])
    script = TeamScript(
        front=call("transfer_to_billing"), billing=[{"text": "A."}, {"total": 1}, {"text": "B.", "total": 2}]
    )
    harness = await start_harness(make_agent("front", transfers=[billing_agent], output=Reply), script)
    result = await harness.run("Bill?", agent="front")
    assert result.output == {"text": "B.", "language": "en"}
    assert totals == [1, 2]


@pytest.mark.parametrize("checked_agent", ["first", "middle", "last"])
async def test_every_agent_in_a_chain_of_transfers_checks_the_answer_in_later_turns_too(start_harness, checked_agent):
    def create_agent(name, *transfers):
        return make_agent(name, transfers=transfers, checks=[reject_secret] if name == checked_agent else [])

    first_agent = create_agent("first", create_agent("middle", create_agent("last")))
    script = TeamScript(first=call("transfer_to_middle"), middle=call("transfer_to_last"), last=LEAKING_ANSWER)
    harness = await start_harness(first_agent, script, stream=True)
    for goal in ("Any discount?", "Please?"):
        await assert_secret_is_withheld(await harness.start(goal, agent="first", conversation="c"))
    assert len(script.requests["middle"]) == 1


async def test_the_judge_of_an_agent_that_transferred_the_request_back_applies(start_harness):
    billing_agent = make_agent("billing", transfers=["front"], checks=[Judge("It reveals no margin.")])
    script = TeamScript(
        front=[call("transfer_to_billing"), LEAKING_ANSWER],
        billing=call("transfer_to_front"),
        aside={"score": 0, "reason": "No."},
    )
    harness = await start_harness([make_agent("front", transfers=[billing_agent]), billing_agent], script)
    await assert_secret_is_withheld(await harness.start("Any discount?", agent="front"))


async def test_a_team_that_receives_a_transfer_answers_in_the_first_agents_output_type(start_harness):
    team = make_agent("team", strategy="pipeline", members=[make_agent("clerk")])
    script = TeamScript(front=call("transfer_to_team"), team={"text": "No."})
    harness = await start_harness(make_agent("front", transfers=[team], output=Reply), script)
    result = await harness.run("Bill?", agent="front")
    assert result.output == {"text": "No.", "language": "en"}


async def test_the_first_agents_checks_run_on_its_own_task_queue(start_harness, tmp_path, request):
    task_queue = f"remote-{request.node.name}"
    database_settings = {"database_url": f"sqlite:///{tmp_path}/shared.db"}
    billing_agent = make_agent("billing", task_queue=task_queue)
    first_agent = make_agent("front", transfers=[billing_agent], output=Reply, **WITH_SECRET_CHECK)
    harness = await start_harness(first_agent, call("transfer_to_billing"), **database_settings)
    await start_harness(
        billing_agent, {"text": LEAKING_ANSWER}, {"text": "No."}, task_queue=task_queue, **database_settings
    )
    assert (await harness.run("Any discount?", agent="front")).output["text"] == "No."


@pytest.mark.parametrize("verdict", [{"score": 0, "reason": "Too long. " * 100}, {"score": 7, "reason": ""}, "Prose."])
async def test_a_judge_with_a_long_reason_or_no_verdict_does_not_pass_the_answer(start_harness, verdict):
    judge = Judge("It reveals no margin.", unsure=lambda answer: None)
    harness = await start_harness(make_agent("desk", checks=[judge]), TeamScript(desk=LEAKING_ANSWER, aside=verdict))
    await assert_secret_is_withheld(await harness.start("Any discount?"))


async def test_a_long_reason_does_not_invalidate_a_passing_score(start_harness):
    script = TeamScript(desk="No.", aside={"score": 1, "reason": "Good. " * 100})
    harness = await start_harness(make_agent("desk", checks=[Judge()]), script)
    result = await harness.run("Any discount?")
    assert (result.status, result.usage.steps) == ("completed", 2)


async def test_reflexion_does_not_accept_an_answer_without_a_verdict(start_harness):
    harness = await start_harness(
        Agent("desk", strategy=Reflexion(attempts=2)), make_script(answer=LEAKING_ANSWER, verify="Prose.")
    )
    await assert_secret_is_withheld(await harness.start("Any discount?"))


async def test_a_step_without_a_verdict_fails_and_the_steps_after_it_do_not_run(start_harness):
    payments = []
    payment_tool = tool(lambda: payments.append(1), name="pay")
    plan = make_plan(make_step("verify", criterion="The payee is right."), make_tool_step("pay", "pay", "verify"))
    agent = Agent("desk", strategy=Plan(retries=0, replans=0), tools=[payment_tool])
    harness = await start_harness(agent, make_script(plan=plan, verify="Prose."))
    result = await harness.run("Pay.")
    assert (result.status, payments) == ("exhausted", [])


@pytest.mark.parametrize("review", ["Prose.", {"reason": "It is already paid.", "change": True}])
async def test_an_adaptive_plan_stops_without_a_passing_review_even_after_its_last_replan(start_harness, review):
    payments = []
    payment_tool = tool(lambda: payments.append(1), name="pay")
    plans = tuple(
        make_plan(make_tool_step(name, "order", number=1), make_tool_step("pay", "pay", name))
        for name in ("find", "recheck")
    )
    agent = Agent("desk", strategy=Plan(adapt=True, replans=1), tools=[get_order, payment_tool])
    harness = await start_harness(agent, make_script(plan=plans, surprise=review))
    result = await harness.run("Pay.")
    assert (result.status, payments) == ("exhausted", [])


@pytest.mark.parametrize("review", ["Prose.", {"assignments": [ASSIGNMENT["assignments"][0] | {"task": "Again."}]}])
async def test_a_supervisor_that_accepted_no_result_does_not_complete(start_harness, review):
    script = TeamScript(aside=[ASSIGNMENT, review])
    agent = make_agent("desk", strategy=Supervisor(returns=0), members=[make_agent("clerk")])
    harness = await start_harness(agent, script)
    result = await harness.run("Any discount?")
    assert result.status == "exhausted"
    assert "clerk (not accepted" in script.requests["desk"][0].text


async def test_a_planner_sees_neither_the_rejected_answer_of_a_member_nor_the_check_message(start_harness):
    script = TeamScript(aside=make_plan(make_step("find", member="clerk")), clerk=LEAKING_ANSWER)
    agent = make_agent("desk", strategy=Plan(retries=0, replans=1), members=[make_agent("clerk", **WITH_SECRET_CHECK)])
    harness = await start_harness(agent, script)
    await harness.run("Any discount?")
    prompts = [request.text for request in (*script.requests["aside"], *script.requests["desk"])]
    assert "passed its checks" in prompts[1]
    assert [prompt for prompt in prompts if SECRET in prompt] == []

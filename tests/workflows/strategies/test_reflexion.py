"""The `reflexion` strategy, which reflects on a rejected answer and makes a new attempt."""

from perdure import Agent, tool
from perdure.strategies import Reflexion
from perdure.testing import Raw, call
from tests.support.strategies import (
    INSIGHT,
    answer_using_advice,
    call_then_answer,
    check_politeness,
    get_step_statuses,
    list_notes,
    list_requests,
    make_script,
)

CHECKED_AGENT = Agent("a", strategy="reflexion", checks=[check_politeness])


async def test_a_failed_check_triggers_a_reflection_and_a_new_attempt_with_its_lesson(start_harness):
    harness = await start_harness(CHECKED_AGENT, make_script(answer=answer_using_advice))
    task = await harness.start("Tea?")
    result = await task.result()
    assert (result.status, result.answer, result.usage.steps) == ("completed", "Yes please.", 3)
    assert "Say please." in list_requests(harness, "reflect")[0].text
    assert "Look first." in list_requests(harness, "answer")[1].text
    assert await list_notes(harness, task, "reflection") == [{"level": "step", "trigger": "off_target", **INSIGHT}]
    assert await get_step_statuses(task) == {"1": "failed", "2": "completed"}


async def test_without_checks_a_judge_decides_and_attempts_are_limited(start_harness):
    agent = Agent("a", strategy=Reflexion(attempts=2, rubric="It rhymes."))
    harness = await start_harness(agent, make_script(verify={"reason": "No rhyme.", "met": False}))
    result = await harness.run("A poem.")
    assert (result.status, result.answer, result.usage.steps) == ("exhausted", "", 5)
    assert "No rhyme." in result.reason
    assert "It rhymes." in list_requests(harness, "verify")[0].text


async def test_a_later_attempt_sees_earlier_side_effects_and_neither_repeats_them_nor_undoes_them_twice(start_harness):
    recipients = []
    undone_recipients = []

    @tool(undo=lambda result, recipient: undone_recipients.append(recipient))
    def send_message(recipient: str):
        recipients.append(recipient)
        return f"message {len(recipients)}"

    def generate_answer(request):
        names = ["ann", "bob"] if "already taken" in request.text else ["ann"]
        return "Sent." if request.results else [call("send_message", recipient=name) for name in names]

    agent = Agent(
        "a", strategy=Reflexion(attempts=2), tools=[send_message], checks=[check_politeness], undo_on=["exhausted"]
    )
    harness = await start_harness(agent, make_script(answer=generate_answer))
    await harness.run("Tell them.")
    final_request = list_requests(harness, "answer")[-1]
    assert 'send_message(recipient="ann"): message 1' in final_request.text
    assert [result.splitlines()[-1] for result in final_request.results] == ["message 1", "message 2"]
    assert recipients == ["ann", "bob"]
    assert undone_recipients == ["bob", "ann"]


async def test_a_call_with_an_unknown_outcome_is_repeated_only_with_approval(start_harness):
    attempt_count = 0

    @tool
    def send_message():
        nonlocal attempt_count
        attempt_count += 1
        raise ConnectionError

    agent = Agent("a", strategy=Reflexion(attempts=2), tools=[send_message], checks=[check_politeness])
    harness = await start_harness(agent, make_script(answer=call_then_answer("send_message")))
    task = await harness.start("Send.")
    for expected_kind in ("unknown_outcome", "approval"):
        [pending] = await harness.pending(task)
        assert pending.kind == expected_kind
        await task.respond(pending.id, "reject")
    await task.result()
    assert attempt_count == 1


async def test_the_next_attempt_runs_even_if_the_reflection_fails(start_harness):
    script = make_script(reflect=(Raw({"error": {"message": "no"}}, 400), "Hmm."), answer=("No.", "No.", "Yes please."))
    harness = await start_harness(CHECKED_AGENT, script)
    result = await harness.run("Tea?")
    assert (result.status, result.answer) == ("completed", "Yes please.")

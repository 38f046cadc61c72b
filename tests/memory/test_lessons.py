import json
from datetime import timedelta

import pytest

from perdure import Agent, MemoryStore, PerdureError, Reflection, ToolContext, ToolError, tool
from perdure.memory.lesson_privacy import PrivateWords
from perdure.testing import ScriptedModel, call
from tests.support.processes import wait_until
from tests.support.strategies import (
    INSIGHT,
    call_then_answer,
    list_notes,
    list_requests,
    make_plan,
    make_script,
    make_step,
)
from tests.support.teams import UNAUTHORIZED_REPLY

LESSON = "Write an order id in uppercase before you look the order up."
ASPECTS = dict.fromkeys(("goal", "decisions", "process", "tools", "quality"), "Fair.")
GOAL = "Where is my order ord-7?"


@tool(name="find", effect="read")
def find_order(ctx: ToolContext, order_id: str):
    """Look up an order."""
    if not order_id.isupper():
        raise ToolError(f"Unknown id. {ctx.context.get('detail', '')}")
    return "It is here."


def build_review(lesson=LESSON):
    return ASPECTS | INSIGHT | {"lesson": lesson}


def answer_using_lesson(request):
    return call_then_answer("find", order_id="ORD-7" if "in uppercase" in request.text else "ord-7")(request)


def create_agent(name="a", strategy="react", **options):
    return Agent(name, tools=[find_order], strategy=strategy, reflection=Reflection(**{"per_task": 0, **options}))


async def run_and_get_prompt(harness, goal=GOAL, **fields):
    """Run a task until it settles, and return the prompt of its first model call."""
    request_index = len(harness.model.requests)
    assert await (await harness.start(goal, **fields)).settled() == {}
    return harness.model.requests[request_index].text


async def list_lessons(harness, tenant=None):
    async with MemoryStore.open(harness.settings) as store:
        return await store.list(tenant=tenant, layers=["lesson"])


async def test_a_lesson_from_one_task_reaches_the_next_in_its_tenant_and_agent_only(start_harness, database_url):
    replies = make_script(answer=answer_using_lesson, review=build_review())
    harness = await start_harness([create_agent(), create_agent("b", per_hour=0)], replies, database_url=database_url)
    first_task = await harness.start(GOAL, agent="a", user="ann", tenant="t")
    await first_task.settled()
    assert await list_notes(harness, first_task, "reflection") == [{"level": "task", **build_review()}]
    assert 'find(order_id="ord-7") (failed)' in list_requests(harness, "review")[0].text

    assert LESSON in await run_and_get_prompt(harness, agent="a", user="bob", tenant="t")
    assert harness.model.requests[-1].results == ["It is here."]
    assert len(list_requests(harness, "review")) == 1
    [lesson] = await list_lessons(harness, "t")
    assert lesson.importance == 8
    assert lesson.data["ended"] == {"completed": 1}
    assert lesson.data["helped"] == 1
    for scope in ({"agent": "a", "tenant": "u"}, {"agent": "a"}, {"agent": "b", "tenant": "t"}):
        assert LESSON not in await run_and_get_prompt(harness, user="ann", **scope)


async def test_a_lesson_that_does_not_help_is_retired_and_not_learned_again(start_harness):
    harness = await start_harness(
        create_agent(trial=2), make_script(answer=call_then_answer("find", order_id="x"), review=build_review())
    )
    assert [LESSON in await run_and_get_prompt(harness) for _ in range(5)] == [False, True, True, False, False]
    [lesson] = await list_lessons(harness)
    assert lesson.tags == ["retired"]
    assert lesson.data["ended"] == {"completed": 2}
    assert lesson.data["helped"] == 0


async def test_a_planner_sees_lessons_and_memories_and_a_lesson_brings_its_tool_among_many(start_harness):
    other_tools = [tool(lambda: None, name=f"order_{number}", effect="read") for number in range(6)]
    tools = [*other_tools, tool(lambda: None, name="ask_courier", effect="read")]
    planner = Agent("a", strategy="plan", tools=tools, max_tools=2, reflection=True, memory={"extract": False})
    harness = await start_harness(planner, make_script(plan=make_plan(make_step("a"))))
    await run_and_get_prompt(harness, user="ann")
    assert "ask_courier" not in list_requests(harness, "step")[0].tools
    async with MemoryStore.open(harness.settings) as store:
        await store.add("For a late order, use ask_courier.", layer="lesson")
        await store.add("My orders go to the back door.", user="ann")
    prompt = await run_and_get_prompt(harness, user="ann")
    assert "use ask_courier" in prompt
    assert "back door" in prompt
    assert "- ask_courier()" in prompt
    assert "ask_courier" in list_requests(harness, "step")[1].tools


async def test_names_numbers_and_addresses_from_the_goal_and_the_tools_never_reach_a_lesson(start_harness):
    private_lesson = (
        "Look up the order ORD-4471 of Ann Okafor (ann.o@example.com, 555 0199) in uppercase, as Bertil did."
    )
    harness = await start_harness(
        create_agent(), make_script(answer=answer_using_lesson, review=build_review(private_lesson))
    )
    await run_and_get_prompt(
        harness, "I am Ann Okafor. Where is order ord-4471?", user="u1", context={"detail": "Bertil: 555 0199"}
    )
    [lesson] = await list_lessons(harness)
    assert lesson.text == "Look up the order […] of […] ([…], […]) in uppercase, as […] did."
    assert lesson.text in await run_and_get_prompt(harness, user="u2")


async def test_a_lesson_with_private_words_is_shared_only_after_a_second_user(start_harness):
    lesson = "Check an order of insulin first."
    harness = await start_harness(
        create_agent(),
        make_script(
            answer=call_then_answer("find", order_id="x"),
            review=(build_review(lesson), build_review(""), build_review(lesson)),
        ),
    )
    await run_and_get_prompt(harness, "Where is my insulin order?", user="ann")
    assert "insulin" not in await run_and_get_prompt(harness, user="bob")
    assert lesson in await run_and_get_prompt(harness, user="ann")  # relearning by the same user does not share it
    assert "insulin" not in await run_and_get_prompt(harness, user="cy", context={"detail": "insulin is out"})
    assert lesson in await run_and_get_prompt(harness, user="bob")
    assert len(await list_lessons(harness)) == 1
    await harness.client.forget("ann")
    assert await list_lessons(harness) == []


@pytest.mark.parametrize(
    ("data", "lesson", "expected_text", "expected_stems"),
    [
        ("I am Zoë Müller.", "Ask ZOE or müller's aide.", "Ask […] or […]'s aide.", []),
        ("order 88123", "Retry order #88123 up to 3 times.", "Retry order #[…] up to 3 times.", []),
        ("nothing", "Mail jo@x.org or see https://x.org/u/jo.", "Mail […] or see […].", []),
        ("i am ann", "Greet Ann.", "Greet Ann.", ["ann"]),
        ("我是王伟", "先问王伟", "先问王伟", ["伟", "王", "王伟"]),
        ("Refund it. Please hurry.", "Please call refund_v2 first.", "Please call refund_v2 first.", []),
    ],
)
def test_lesson_identifiers_are_redacted_and_private_stems_are_detected(data, lesson, expected_text, expected_stems):
    private_words = PrivateWords.from_texts([data], "refund_v2")
    assert private_words.redact_identifiers(lesson) == expected_text
    assert private_words.find_private_stems(expected_text) == expected_stems


async def test_reviews_of_clean_runs_are_asked_for_and_limited_by_the_hour_in_each_tenant(start_harness):
    harness = await start_harness(
        create_agent(on=["completion"], per_hour=2, lessons=0), make_script(review=build_review(""))
    )
    for tenant in "tttu":
        await run_and_get_prompt(harness, tenant=tenant)
    assert len(list_requests(harness, "review")) == 3
    assert await list_lessons(harness, "t") == []


async def test_a_failed_task_is_reviewed_and_one_with_no_budget_left_keeps_its_steps_lesson(start_harness):
    failing_agent = Agent("failing", reflection=True, checks=[lambda answer: 1 / 0])
    exhausted_agent = Agent("spent", tools=[find_order], reflection=True, budget={"steps": 4})
    answer = lambda request: call("find", order_id=f"x{len(request.results)}") if request.tools else "No."  # noqa: E731
    harness = await start_harness([failing_agent, exhausted_agent], make_script(answer=answer, review=build_review()))
    await run_and_get_prompt(harness, agent="failing")
    assert "The task is failed." in list_requests(harness, "review")[0].text
    assert "ran out" in (await (await harness.start(GOAL, agent="spent")).settled())["reflect"]
    assert [lesson.text for lesson in await list_lessons(harness)] == [INSIGHT["lesson"], LESSON]


async def test_a_member_learns_from_its_own_review(start_harness):
    team = Agent("team", strategy="pipeline", members=[create_agent(per_task=1)])
    harness = await start_harness(team, make_script(answer=answer_using_lesson, reflect=INSIGHT, review=build_review()))
    assert [LESSON in await run_and_get_prompt(harness) for _ in range(2)] == [False, True]


async def test_experience_distils_the_latest_reflections_on_similar_tasks_on_demand_and_on_a_schedule(
    start_harness, monkeypatch
):
    monkeypatch.setattr("perdure.memory.lessons.MAX_GROUP_SIZE", 3)
    lesson_texts = [
        "Oldest order.",
        "Check the order of insulin.",
        "Check the parcel.",
        "Weather.",
        "Ask for the parcel.",
        "Other tenant.",
        "New.",
    ]
    distillations = {"way": "Look each order up in uppercase."}, "Hm.", "Hm.", {"way": "Look twice at each order."}
    harness = await start_harness(
        create_agent(on=["completion"]),
        make_script(review=tuple(map(build_review, lesson_texts)), distil=distillations),
    )
    goals = [
        GOAL,
        "Where is my parcel order of insulin?",
        "Where is my parcel order?",
        "Will it rain?",
        "Where is the parcel I ordered?",
    ]
    for number, goal in enumerate(goals):
        await run_and_get_prompt(harness, goal, user=f"u{number}", tenant="t")
    await run_and_get_prompt(harness, tenant="u")
    experience = harness.client.experience("a")
    assert await experience.distil() == [{"way": distillations[0]["way"], "fault": None}]
    [prompt] = [request.text for request in list_requests(harness, "distil")]
    assert "Check the order of […]." in prompt, prompt[200:]
    assert "Check the parcel." in prompt, prompt[200:]
    assert not any(word in prompt for word in ("insulin", "Oldest", "Weather", "Other tenant"))
    assert await experience.distil() == []
    assert distillations[0]["way"] in await run_and_get_prompt(harness, user="new", tenant="t")

    assert "no way of working" in (await experience.distil())[0]["fault"]
    await experience.schedule(timedelta(days=7))
    await experience.schedule(timedelta(days=1))
    schedule = harness.client.temporal.get_schedule_handle(experience.schedule_id)
    assert (await schedule.describe()).schedule.spec.intervals[0].every == timedelta(days=1)
    await schedule.trigger()

    async def is_lesson_replaced():
        return [lesson.text for lesson in await list_lessons(harness, "t") if "experience" in lesson.tags] == [
            distillations[3]["way"]
        ]

    await wait_until(is_lesson_replaced)
    assert [await experience.unschedule(), await experience.unschedule()] == [True, False]


async def test_distil_and_schedule_reject_invalid_arguments(start_harness):
    harness = await start_harness(Agent("a"))
    for name, expected_message in {"a": "Give it reflection=True", "b": "'b' is not in this app"}.items():
        with pytest.raises(PerdureError, match=expected_message):
            await harness.client.experience(name).distil()
    with pytest.raises(PerdureError, match="from a minute to a year"):
        await harness.client.experience("a").schedule(timedelta(0))


async def test_the_commands_list_distil_and_delete(start_harness, project):
    harness = await start_harness(
        create_agent(),
        make_script(answer=answer_using_lesson, review=build_review()),
        home=project.directory / ".perdure",
    )
    await run_and_get_prompt(harness, tenant="t")
    await run_and_get_prompt(harness, tenant="t")
    [row] = json.loads((await project.run_command("lessons", "list", "--tenant", "t", "--json")).stdout)
    assert row["text"] == LESSON
    assert row["state"] == "shared"
    assert row["used"] == 1
    assert row["helped"] == 1
    distilled = await project.run_command("lessons", "distil", "a", "--task-queue", harness.settings.task_queue)
    assert distilled.exit_code == 0
    assert distilled.stdout[:17] == "Nothing to distil"
    assert (await project.run_command("lessons", "delete", row["id"][:12], "--tenant", "t")).exit_code == 0
    assert LESSON not in await run_and_get_prompt(harness, tenant="t")


async def test_a_long_task_reviews_its_progress_and_is_advised_when_off_track(start_harness):
    def respond(request):
        result_count = len(request.results)
        return "Done." if "Answer now." in request.text else call("find", order_id=f"ORD-{result_count}")

    on_track = {"assessment": "Fine.", "on_track": True}
    off_track = {"assessment": "Lost.", "on_track": False}
    reviewing_agent = Agent("a", tools=[find_order], reflection=Reflection(on=[], every=3))
    replies = make_script(answer=respond, progress=(on_track, "Unreadable.", off_track | {"advice": "Answer now."}))
    harness = await start_harness(reviewing_agent, replies, history_events=30)
    result = await (task := await harness.start(GOAL)).result()
    assert result.status == "completed"
    assert result.answer == "Done."
    assert [request.purpose for request in harness.model.requests] == [
        *[None, None, None, "reflect on a step"] * 3,
        None,
    ]
    assert all(text in list_requests(harness, "progress")[0].text for text in (GOAL, "ORD-2"))
    assert [note["on_track"] for note in await list_notes(harness, task, "progress")] == [True, False]


async def test_members_are_reviewed_after_their_teams_answer_within_its_budget(start_harness):
    members = [Agent(name, reflection=Reflection(on=["completion"])) for name in ("writer", "editor")]
    model = ScriptedModel(lambda request: "Written.", reflect=build_review())
    harness = await start_harness(Agent("team", strategy="pipeline", members=members), model=model)
    result = await harness.run("Write.")
    assert await harness.settled(result) == {}
    assert result.usage.steps == 2
    lessons = [action for action in await harness.actions(result, "note") if action.name == "lesson"]
    assert [lesson.output["text"] for lesson in lessons] == [LESSON] * 2
    assert lessons[0].task != lessons[1].task

    exhausted_result = await harness.run("Write.", budget={"steps": 3})
    assert await harness.settled(exhausted_result) == {"reflect on editor": "The budget's steps ran out."}


async def test_a_member_that_failed_is_reviewed_once(start_harness):
    model = ScriptedModel(lambda request: UNAUTHORIZED_REPLY, reflect=build_review())
    harness = await start_harness(Agent("team", strategy="pipeline", members=[create_agent()]), model=model)
    task = await harness.start(GOAL)
    assert await task.settled() == {}
    assert [request.purpose for request in model.requests] == [None, "reflect"]

"""Validation of agent declarations and of client arguments."""

import re
from datetime import timedelta

import pytest

from perdure import Agent, Breaker, Memory, Model, PerdureError, TaskFailed, python_sandbox
from perdure.services.providers.registry import validate_model_settings
from perdure.strategies import Graph, Plan, React
from perdure.strategies.base import Strategy


@pytest.mark.parametrize(
    ("declare", "error_text"),
    [
        (lambda: Agent("a b"), "name: String should match"),
        (lambda: Agent("a", "Be kind.", "A desk"), "by its name"),
        (lambda: Memory(500), "by its name"),
        (
            lambda: Agent("a", model=3),
            "model: Input should be a dictionary or an instance of Model, or a valid",
        ),
        (lambda: Agent("a", undo_on="failed"), "undo_on: Input should be a list"),
        (lambda: Agent("a", output={"type": "object"}), "output takes a type"),
        (lambda: Agent("a", tools=[python_sandbox]), "call it: python_sandbox()"),
        (lambda: Breaker(seconds="30"), "positive"),
        (lambda: validate_model_settings(Agent("a", model_settings={"max_token": 5})), "not one of: max_tokens"),
        (lambda: validate_model_settings(Agent("a", model_settings={"max_tokens": "5"})), "Give a whole number"),
    ],
)
def test_a_bad_declaration_is_refused(declare, error_text):
    with pytest.raises(PerdureError, match=re.escape(error_text)):
        declare()


@pytest.mark.parametrize(
    ("base", "fields"), [(Plan, {"name": "mine"}), (Plan, {"name": "react"}), (Graph, {"name": "g"}), (Strategy, {})]
)
def test_a_strategy_that_no_worker_could_run_is_refused_when_it_is_declared(base, fields):
    original_registry = dict(Strategy.registry)
    with pytest.raises(PerdureError, match=r"Mine would be a new strategy.*Graph"):
        type("Mine", (base,), {"__module__": __name__, **fields})
    assert Strategy.registry == original_registry


async def test_a_strategy_subclass_with_the_same_name_runs_without_replacing_the_registered_class(start_harness):
    class LongRunningReact(React):
        name = "react"

        def get_default_steps(self, members):
            return 99

    harness = await start_harness(Agent("a", strategy=LongRunningReact()), "Hello.")
    assert (await harness.run("Hi.")).answer == "Hello."
    assert type(Agent("b").resolved_strategy) is React


def test_a_breaker_takes_a_timedelta_as_other_durations_do():
    assert Breaker(seconds=timedelta(minutes=1)) == Breaker(seconds=60)


async def test_settings_of_pydantic_ai_and_of_a_provider_reach_the_model(start_harness):
    settings = {"temperature": 1, "openai_user": "u17", "extra_body": {"min_p": 0.1}}
    harness = await start_harness(Agent("a", model_settings=settings), "Hi.")
    await harness.run("Hi")
    assert [harness.model.requests[0].body[name] for name in ("temperature", "user", "min_p")] == [1, "u17", 0.1]
    with pytest.raises(PerdureError, match="temprature"):
        await start_harness(Agent("a", model_settings={"temprature": 1}))


async def test_a_check_that_returns_a_regex_match_fails_the_task(start_harness):
    harness = await start_harness(Agent("a", checks=[lambda answer: re.search("Oslo", answer)]), "Oslo")
    with pytest.raises(TaskFailed, match=r"returned <re\.Match"):
        await harness.run("Where?")


async def test_a_client_rejects_non_string_arguments(start_harness):
    harness = await start_harness(Agent("a"), "Hi.")
    await (task := await harness.start("Hi")).result()
    for invalid_call in (harness.start("Hi", id=9), task.fork(1, model=Model("openai:x")), task.steer(None)):
        with pytest.raises(PerdureError, match="text"):
            await invalid_call

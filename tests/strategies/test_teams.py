"""Validation of team definitions."""

import pytest

from perdure import Agent, PerdureError
from perdure.app.app import App
from perdure.strategies import Judge, Parallel, Route, Router
from tests.support.teams import make_agent


@pytest.mark.parametrize(
    ("construct_object", "expected_error"),
    [
        (lambda: Agent("t", strategy="pipline"), "no strategy 'pipline'; the strategies are: pipeline"),
        (lambda: Agent("t", strategy="pipeline"), "needs members"),
        (lambda: Agent("t", members=[make_agent("a")]), "takes no members"),
        (lambda: Agent("t", strategy="pipeline", members=[3]), "neither an Agent"),
        (lambda: Agent("t", strategy="pipeline", members=["a", "a"]), "twice"),
        (lambda: Agent("t", strategy="parallel", members=[f"m{index}" for index in range(501)]), "at most 500"),
        (lambda: Agent("t", strategy="pipeline", members=["ghost"]), "'ghost' of 't' is not in the app"),
        (lambda: Agent("t", strategy=Parallel(weights={"b": 1}), members=[make_agent("a")]), "weights names 'b'"),
        (lambda: Agent("t", strategy=Router(default="b"), members=[make_agent("a")]), "default names no route"),
        (lambda: Route("r", patterns=["("]), "patterns.0"),
        (lambda: Route("r", to="a", escalate=True), "not both"),
        (lambda: Judge(passes=0.3), "fails must be below"),
    ],
)
def test_an_invalid_team_is_rejected_when_the_app_loads(construct_object, expected_error):
    with pytest.raises(PerdureError, match=expected_error):
        App([construct_object()])

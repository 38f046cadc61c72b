"""The built-in tools' wording, on the default local model."""

import pytest

from perdure import Agent, Budget
from perdure.app.builtin_tools import python_sandbox

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]


async def test_the_local_model_calculates_in_the_sandbox(start_harness):
    harness = await start_harness(Agent("a", tools=[python_sandbox()], budget=Budget(steps=3)), model=None)
    result = await harness.run("Use Python to calculate 48271 * 7919.")
    assert "382258049" in result.answer.replace(",", ""), [
        (action.name, action.input, action.text) for action in await harness.actions(result)
    ]

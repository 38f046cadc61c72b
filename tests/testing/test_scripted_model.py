import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from perdure import Agent, PerdureError
from perdure.testing import ScriptedModel
from tests.support.memory import list_memories, run_until_settled


async def test_replies_go_to_turns_unless_they_are_scripted_for_a_job(start_harness):
    facts = {"facts": [{"text": "The user keeps bees.", "importance": 7}]}
    harness = await start_harness(Agent("a", memory=True, turns=1), "One.", "Two.", facts, "Three.")
    goals = ["I am Ann.", "I keep bees.", "And honey."]
    assert [(await run_until_settled(harness, goal, conversation="c")).answer for goal in goals] == [
        "One.",
        "Two.",
        "Three.",
    ]
    assert [memory.text for memory in await list_memories(harness, "semantic")] == ["The user keeps bees."]


def test_an_unknown_job_name_is_rejected():
    with pytest.raises(PerdureError, match="not sumarise"):
        ScriptedModel(sumarise="Typo.")


def test_a_connection_that_its_client_keeps_open_is_closed_with_the_model():
    with ScriptedModel("Hello.") as model:
        connection = HTTPConnection(urlsplit(model.url).netloc, timeout=10)
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi."}]}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        assert b"Hello." in connection.getresponse().read()
    with closing(connection):
        assert connection.sock.recv(1) == b""

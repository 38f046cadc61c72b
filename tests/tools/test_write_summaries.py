"""A model does not repeat a write because compaction has removed it from the transcript."""

import pytest

from perdure import Agent, Budget, tool
from perdure.core.masking.masker import Masker
from perdure.runtime.write_summaries import WriteSummary, render_writes_note
from perdure.store.actions import Action
from perdure.testing import call
from tests.tools.support import create_refund_tool


@pytest.mark.parametrize("is_cache_cold", [False, True])
async def test_the_prompt_lists_a_write_after_compaction(start_harness, is_cache_cold):
    refunded_orders = []
    pages = iter(range(12))
    read_tool = tool(lambda page: "word " * 700, name="read", effect="read")

    def create_reply(request):
        if is_cache_cold:
            harness.plugin.runtime.transcripts._transcripts.clear()
        if "refunded" not in request.results and 'refund(order="A"' not in request.text:
            return call("refund", order="A")
        return "Done." if (page := next(pages, None)) is None else call("read", page=page)

    agent = Agent("a", tools=[create_refund_tool(refunded_orders), read_tool], budget=Budget(steps=20))
    harness = await start_harness(agent, create_reply, context_window=8192)
    await harness.run("Refund, then read.")
    assert refunded_orders == ["A"]
    assert "refunded" not in harness.model.requests[-1].results


def create_summary(tool_name, number):
    row = Action(key="", task="", root="", path="", kind="tool", name=tool_name, output="fine")
    return WriteSummary.from_call(tool_name, {"body": "x" * 500, "id": number}, row, None, Masker({}))


def test_a_truncated_note_keeps_the_write_of_a_rarely_called_tool():
    summaries = [create_summary("refund", 0), *(create_summary("log", number) for number in range(1, 300))]
    note = render_writes_note(summaries, 2000)
    assert len(note) < 2200
    assert "id=0) took effect" in note
    assert "id=299)" in note
    assert "older calls of log" in note

"""The prompts of the guards and of attached files, on the default local model."""

import pytest

from perdure import Agent, Budget, File, tool
from perdure.core.prompts import render_prompt

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]


async def test_the_model_reports_the_first_result_of_a_duplicate_write(start_harness):
    refunds = []

    @tool
    def refund_order(order_id: str) -> str:
        """Refund an order."""
        refunds.append(order_id)
        return "Refund RF-77 was issued."

    harness = await start_harness(Agent("a", tools=[refund_order], budget=Budget(steps=4)), model=None)
    result = await harness.run("Call refund_order twice, both times with order_id A-1. Then give me the refund's id.")
    calls = [action for action in await harness.actions(result) if action.name == "refund_order"]
    assert [action.decided_by for action in calls] == [None, "an equal call"]
    assert refunds == ["A-1"]
    assert "RF-77" in result.answer


async def test_the_model_uses_the_unit_in_a_returns_section(start_harness):
    @tool(effect="read")
    def get_balance() -> int:
        """Get the customer's balance.

        Returns:
            The balance in cents.
        """
        return 4250

    harness = await start_harness(Agent("a", tools=[get_balance], budget=Budget(steps=3)), model=None)
    result = await harness.run("What is my balance in dollars?")
    assert "42.5" in result.answer


async def test_the_model_attributes_an_operators_answer_to_the_operator(start_harness):
    message = render_prompt("answered_by_other", responder="Olga", text="Ship it to Porto.")
    harness = await start_harness(Agent("a", budget=Budget(steps=1)), model=None)
    result = await harness.run(f"You asked where to ship the parcel.\n{message}\nWho chose the city?")
    assert "Olga" in result.answer


async def test_the_model_admits_that_memories_are_unavailable(start_harness):
    notice = render_prompt("not_recalled", search_failed=True, omitted_count=0)
    harness = await start_harness(Agent("a", instructions=notice, budget=Budget(steps=1)), model=None)
    result = await harness.run("Which city did I say that I live in?")
    assert any(phrase in result.answer.lower() for phrase in ("?", "not ", "n't", "unavailable", "please"))


async def test_the_model_reads_a_legacy_csv_attachment(start_harness):
    data = "payee;amount\r\nBäckerei Kühn;418\r\nMüller & Söhne;27\r\n".encode("cp1252")
    harness = await start_harness(Agent("a", budget=Budget(steps=2)), model=None)
    result = await harness.run("Which payee gets 418?", files=[File("payments.csv", data=data)])
    assert "Bäckerei Kühn" in result.answer


async def test_the_model_reports_an_unreadable_attachment(start_harness):
    harness = await start_harness(Agent("a", budget=Budget(steps=2)), model=None)
    result = await harness.run("What is the invoice's total?", files=[File("invoice.pdf", data=b"%PDF-1.7\n\x00\x01")])
    assert any(phrase in result.answer.lower() for phrase in ("cannot", "can't", "unable", "damaged", "not "))

"""Compensation of a task's writes, through `undo_on` and `task.undo()`."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import Agent, Budget, PerdureError, TaskFailed, ToolError, tool
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.teams import UNAUTHORIZED_REPLY


class Booking(BaseModel):
    code: str
    price: Decimal


class Hotel:
    """A reversible write, an irreversible write and a read. `log` lists the side effects in order."""

    def __init__(self):
        self.log = []
        self.non_refundable_rooms = set()

    async def cancel_booking(self, ctx, result, room):
        if room in self.non_refundable_rooms:
            raise ToolError("Not refundable.")
        self.log.append(f"cancel {result.code} {result.price!r} for {ctx.user}")

    @tool(undo=cancel_booking)
    async def book_room(self, room: str) -> Booking:
        if room == "full":
            raise ToolError("It is full.")
        self.log.append(f"book {room}")
        return Booking(code=room.upper(), price=Decimal("9.50"))

    @tool
    async def send_mail(self) -> None:
        self.log.append("mail")

    @tool(effect="read")
    async def get_status(self) -> str:
        return "fine"

    def create_agent(self, **options):
        return Agent("a", tools=[self.book_room, self.send_mail, self.get_status], **options)


TOOL_CALLS = (
    call("book_room", room="a"),
    call("send_mail"),
    call("get_status"),
    call("book_room", room="full"),
    call("book_room", room="b"),
)
WRITE_LOG = ["book a", "mail", "book b"]
UNDO_LOG = ["cancel B Decimal('9.50') for u1", "cancel A Decimal('9.50') for u1"]


@pytest.fixture
def hotel():
    return Hotel()


async def test_an_exhausted_task_is_undone_in_reverse_order_and_reports_irreversible_writes(start_harness, hotel):
    agent = hotel.create_agent(undo_on=["exhausted"], budget=Budget(steps=6))
    harness = await start_harness(agent, *TOOL_CALLS, "Half done.")
    result = await harness.run("Book.", user="u1")
    assert hotel.log == WRITE_LOG + UNDO_LOG
    assert result.undo.undone == ['book_room(room="b")', 'book_room(room="a")']
    assert result.undo.irreversible == ["send_mail()"]
    statuses = [action.status for action in await harness.actions(result, "tool")]
    assert statuses == ["undone", "succeeded", "succeeded", "failed", "undone"]
    assert len(await harness.actions(result, "undo")) == 2


async def test_a_failed_task_is_undone_and_still_fails(start_harness, hotel):
    harness = await start_harness(hotel.create_agent(undo_on=["failed"]), *TOOL_CALLS, UNAUTHORIZED_REPLY)
    with pytest.raises(TaskFailed, match="bad key"):
        await harness.run("Book.", user="u1")
    assert hotel.log == WRITE_LOG + UNDO_LOG


async def test_a_cancelled_task_undoes_the_write_that_was_in_flight(start_harness):
    log = []
    task_cancelled = asyncio.Event()

    @tool(undo=lambda result: log.append(f"undo {result}"))
    async def deploy_release():
        log.append("deploy")
        await task_cancelled.wait()
        return "v2"

    harness = await start_harness(Agent("a", tools=[deploy_release], undo_on=["cancelled"]), call("deploy_release"))
    task = await harness.start("Deploy.")
    await wait_until(lambda: log)
    await task.cancel()
    task_cancelled.set()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()
    assert log == ["deploy", "undo v2"]


async def test_a_tool_error_that_the_model_recovers_from_triggers_no_undo(start_harness, hotel):
    agent = hotel.create_agent(undo_on=["failed", "cancelled", "exhausted"])
    harness = await start_harness(agent, *TOOL_CALLS, "Done.")
    assert (await harness.run("Book.")).undo is None
    assert hotel.log == WRITE_LOG


async def test_a_manual_undo_continues_after_a_failure_and_a_second_undo_retries_only_that_call(start_harness, hotel):
    hotel.non_refundable_rooms.add("b")
    harness = await start_harness(hotel.create_agent(), *TOOL_CALLS, "Done.")
    task = await harness.start("Book.", user="u1")
    await task.result()
    first_report = await task.undo()
    assert first_report.undone == ['book_room(room="a")']
    assert "Not refundable" in first_report.failed[0]

    hotel.non_refundable_rooms.clear()
    assert (await task.undo()).undone == ['book_room(room="b")']
    assert (await task.undo()).undone == []
    assert sorted(hotel.log) == sorted(WRITE_LOG + UNDO_LOG)


async def test_an_undo_with_an_unknown_outcome_waits_for_a_person_and_is_not_repeated(start_harness):
    undo_calls = []

    def recall_message(result):
        undo_calls.append(result)
        raise ConnectionError

    agent = Agent("a", tools=[tool(lambda: "sent", name="send", undo=recall_message)], undo_on=["completed"])
    harness = await start_harness(agent, call("send"), "Done.")
    task = await harness.start("Send.")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="still running"):
        await task.undo()
    await task.respond(pending.id, "reject")
    assert (await task.result()).undo.unknown == ["Undo send()"]
    assert (await task.undo()).unknown == ["Undo send()"]
    assert undo_calls == ["sent"]

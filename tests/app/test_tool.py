import asyncio
import enum
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from pydantic import BaseModel, Field

from perdure import Agent, PerdureError, ToolContext, ToolError, tool
from perdure.app.app import App
from perdure.app.signature import InvalidArgumentsError
from perdure.testing import call
from tests.support.processes import wait_until


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str


@tool
def ship_parcel(
    ctx: ToolContext, to: Address, price: Decimal, on: date, speed: Speed = Speed.SLOW, schema: int = 1
) -> str:
    """Ship a parcel.

    Args:
        to: Where it goes.
        price: What it costs.
    """
    return f"{to.city} {price!r} {on:%A} {speed.name} {schema}"


def test_the_schema_comes_from_the_signature_and_the_docstring():
    schema = ship_parcel.signature.schema
    assert ship_parcel.description == "Ship a parcel."
    assert list(schema["properties"]) == ["to", "price", "on", "speed", "schema"]
    assert schema["required"] == ["to", "price", "on"]
    assert schema["properties"]["price"] == {"type": "number", "description": "What it costs."}


def test_a_tool_stays_callable():
    assert ship_parcel(None, Address(city="Oslo"), Decimal(1), date(2026, 1, 1)) == "Oslo Decimal('1') Thursday SLOW 1"


async def test_arguments_are_converted_to_their_annotated_types(start_harness):
    arguments = {"to": {"city": "Oslo"}, "price": 19.99, "on": "2026-01-02", "speed": "fast"}
    harness = await start_harness(Agent("a", tools=[ship_parcel]), call("ship_parcel", **arguments), "Done.")
    await harness.run("Ship it.")
    assert harness.model.requests[1].results == ["Oslo Decimal('19.99') Friday FAST 1"]


@pytest.mark.parametrize(
    ("arguments", "error_pattern"),
    [({}, "count: Field required"), ({"count": 0}, "greater than 0"), ({"count": 1, "ctx": {}}, "ctx: unknown")],
)
def test_a_validation_error_names_the_invalid_argument(arguments, error_pattern):
    @tool
    def take_items(ctx, count: Annotated[int, Field(gt=0)], note: str = Field("", max_length=3)): ...

    assert take_items.signature.validate_arguments({"count": "2"}) == {"count": 2, "note": ""}
    with pytest.raises(InvalidArgumentsError, match=error_pattern):
        take_items.signature.validate_arguments(arguments)


async def test_methods_and_their_hooks_are_bound(start_harness):
    @dataclass
    class Shop:
        limit: int

        def exceeds_limit(self, amount):
            return amount > self.limit

        @tool(approval=exceeds_limit)
        async def issue_refund(self, ctx: ToolContext, amount: int) -> str:
            return f"{amount} of {self.limit} for {ctx.user}"

        def get_stock(self, item: str) -> int:
            return self.limit

    shop = Shop(100)
    agent = Agent("a", tools=[shop.issue_refund, shop.get_stock])
    harness = await start_harness(agent, [call("issue_refund", amount=5), call("get_stock", item="x")], "Done.")
    await harness.run("Go.", user="u1")
    assert harness.model.requests[1].results == ["5 of 100 for u1", "100"]


async def test_the_context_and_the_lifespan_reach_tools_and_never_the_model(start_harness):
    lifespan_events = []
    contexts = []

    @asynccontextmanager
    async def lifespan():
        lifespan_events.append("up")
        yield {"key": "s3cret"}
        lifespan_events.append("down")

    @tool(effect="read")
    async def record_context(ctx: ToolContext) -> None:
        contexts.append(ctx)

    agent = Agent("a", instructions=lambda ctx: f"Plan {ctx.context['plan']}.", tools=[record_context])
    harness = await start_harness(agent, call("record_context"), call("record_context"), "Done.", lifespan=lifespan)
    result = await harness.run("Go.", user="user-17", tenant="acme-inc", context={"plan": "gold", "pin": "pin-4711"})
    await harness.__aexit__()
    assert contexts[0].user == "user-17"
    assert contexts[0].tenant == "acme-inc"
    assert contexts[0].task_id == result.task_id
    assert contexts[0].deps == {"key": "s3cret"}
    assert lifespan_events == ["up", "down"]
    assert contexts[0].idempotency_key != contexts[1].idempotency_key
    request_body = str(harness.model.requests[-1].body)
    assert "Plan gold." in request_body
    assert not [secret for secret in ("s3cret", "user-17", "acme-inc", "pin-4711") if secret in request_body]


async def test_a_tool_error_is_returned_to_the_model_without_a_retry(start_harness):
    calls = []

    @tool(effect="read")
    def find_order(order: str):
        calls.append(order)
        raise ToolError("No such order.")

    harness = await start_harness(Agent("a", tools=[find_order]), call("find_order", order="x"), "Sorry.")
    assert (await harness.run("Go.")).status == "completed"
    assert calls == ["x"]
    assert harness.model.requests[1].results == ['{"error": "tool_error", "message": "No such order."}']


async def test_a_saturated_tool_thread_pool_does_not_block_other_tasks(start_harness):
    release_event = threading.Event()
    started_indexes = []

    @tool(effect="read")
    def block_thread(index: int) -> int:
        started_indexes.append(index)
        release_event.wait()
        return index

    def generate_reply(request):
        return (
            "Hi."
            if "Block." not in request.text or request.results
            else [call("block_thread", index=index) for index in range(25)]
        )

    harness = await start_harness(
        Agent("a", instructions=lambda: "Sync.", tools=[block_thread], checks=[lambda answer: None]), generate_reply
    )
    blocked_task = await harness.start("Block.")
    await wait_until(lambda: len(started_indexes) >= 20)
    assert (await harness.run("Hello.")).answer == "Hi."
    assert len(started_indexes) == 20
    release_event.set()
    assert (await blocked_task.result()).usage.tool_calls == len(started_indexes) == 25


async def test_a_base_exception_from_a_tool_does_not_stop_the_worker(start_harness):
    @tool(effect="read", retries=0)
    async def raise_cancelled_error():
        raise asyncio.CancelledError

    @tool(effect="read", retries=0)
    def exit_sync():
        raise SystemExit(1)

    @tool(effect="read", retries=0)
    async def exit_async():
        raise SystemExit(1)

    agent = Agent("a", tools=[raise_cancelled_error, exit_sync, exit_async])
    harness = await start_harness(
        agent, [call("raise_cancelled_error"), call("exit_sync"), call("exit_async")], "Sorry."
    )
    result = await harness.run("Go.")
    assert [action.status for action in await harness.actions(result, "tool")] == ["failed"] * 3


def accept_order(order: str): ...
def accept_varargs(*orders): ...
def accept_context_last(order: str, ctx: ToolContext): ...
def accept_thread(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("declare", "error_pattern"),
    [
        (lambda: tool(accept_order, effect="write"), "effect: Input should be 'read'"),
        (lambda: tool(accept_order, timout=3), "timout: unknown field"),
        (lambda: tool(accept_order, timeout=0), "timeout: Input should be greater than 0"),
        (lambda: tool(accept_order, version="new"), "version"),
        (lambda: tool("read"), "takes a function"),
        (lambda: tool(lambda: 1), r"Pass @tool\(name="),
        (lambda: tool(accept_varargs), "cannot be passed by name"),
        (lambda: tool(accept_context_last), "not its first argument"),
        (lambda: tool(accept_thread), "cannot be described to a model"),
        (lambda: tool(accept_order, approval=lambda amount: True), "approval function .* may take: order"),
        (lambda: tool(accept_order, undo=lambda: None), "undo function .* may take: result, order"),
    ],
)
def test_a_badly_declared_tool_is_refused_before_any_task(declare, error_pattern):
    with pytest.raises(PerdureError, match=error_pattern):
        App([Agent("a", tools=[declare()])])


async def test_the_tool_description_documents_the_result_and_its_fields(start_harness):
    class Balance(pydantic.BaseModel):
        overdraft: int = pydantic.Field(description="in whole euros")

    @tool(effect="read")
    def get_balance() -> Balance:
        """Get the balance.

        Returns:
            The total, in cents
        """

    harness = await start_harness(Agent("a", tools=[get_balance]), "Done.")
    await harness.run("What is my balance?")
    [declaration] = harness.model.requests[0].body["tools"]
    expected = "Get the balance. Returns: The total, in cents; overdraft: in whole euros"
    assert declaration["function"]["description"] == expected

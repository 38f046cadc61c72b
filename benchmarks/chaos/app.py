"""The app that the benchmark runs. Each effect is a line in a file, or a row, that the oracles count afterwards."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from sqlalchemy import text

from perdure import Agent, Approval, Deferred, ToolContext, tool
from perdure.strategies import Parallel

RELEASE = int(os.environ.get("RELEASE", 0))
VERSION = f"1.{RELEASE}.0"
# After a crash, a call waits for its timeout before `reconcile` can show that it had no effect.
TIMEOUT_SECONDS = 10


def _append_line(file_name, line):
    with Path(file_name).open("a") as file:
        file.write(f"{line}\n")


async def _apply_effect(line):
    await asyncio.sleep(0.15)
    _append_line("effects", line)
    await asyncio.sleep(0.15)
    return "ok"


def _find_effect(item):
    return "ok" if item in Path("effects").read_text().splitlines() else None


RECONCILED = {"reconcile": _find_effect, "timeout": TIMEOUT_SECONDS, "version": VERSION}


@tool(name="look", effect="read", version=VERSION)
async def _read_item(item: str):
    return "ok"


@tool(name="charge", effect="idempotent", version=VERSION)
async def _charge_card(ctx: ToolContext, item: str):
    """The service treats lines with the same key as one."""
    return await _apply_effect(f"{item} {ctx.idempotency_key}")


@tool(name="book", effect="transactional", version=VERSION)
async def _insert_booking(ctx: ToolContext, item: str):
    await ctx.db.execute(text("INSERT INTO booked VALUES (:item)"), {"item": item})
    await asyncio.sleep(0.05)
    return "ok"


async def _send_item(item: str):
    return await _apply_effect(item)


async def _send_item_with_priority(item: str, urgent: bool = False):
    return await _apply_effect(item)


@tool(name="post", **RECONCILED)
def _post_item(item: str):
    """Sync, so nothing can stop it when its worker thaws."""
    return asyncio.run(_apply_effect(item))


def _adapt_payout(arguments, version):
    return arguments | {"unit": RELEASE} if int(version.partition(".")[0]) <= RELEASE else arguments


@tool(name="payout", approval=True, adapt=_adapt_payout, **RECONCILED | {"version": f"{RELEASE + 1}.0.0"})
async def _send_payout(item: str, unit: int = RELEASE):
    """Each release counts in a unit of its own. A call keeps the default of the release that it was written for."""
    if unit != RELEASE:
        _append_line("misread", item)
    return await _apply_effect(item)


@tool(name="wire", effect="idempotent", version=VERSION)
async def _send_wire(ctx: ToolContext, item: str):
    """The simulated bank confirms each line of this file by a webhook."""
    await _apply_effect(f"{item} {ctx.idempotency_key}")
    _append_line("wired", f"{item} {ctx.tenant or ''}")
    return Deferred(item)


def _find_deployment(item):
    return _find_effect(item) and Deferred(item)


@tool(name="deploy", poll=_find_effect, every=0.5, **RECONCILED | {"reconcile": _find_deployment})
async def _start_deployment(item: str):
    await _apply_effect(item)
    return Deferred(item)


@tool(name="grant", approval=Approval(role="finance", count=2), **RECONCILED)
async def _grant_access(ctx: ToolContext, item: str):
    if sorted(ctx.approved_by) != ["kim", "lee"]:
        _append_line("unapproved", item)
    return await _apply_effect(item)


def _get_transfer_rule(amount):
    return Approval(role="finance", count=2 if amount > 1000 else 1)


@tool(name="transfer", approval=_get_transfer_rule, **RECONCILED)
async def _transfer_money(item: str, amount: int = 5000, account: str = "supplier"):
    """An approver may edit it to a small amount and another account. The benchmark checks who saw what ran."""
    _append_line("transferred", f"{item} {amount} {account}")
    return await _apply_effect(item)


@tool(name="remit", effect="idempotent", version=VERSION)
async def _remit_payment(ctx: ToolContext, item: str):
    """One payment of a batch. The end of `item` says how the simulated bank treats it."""
    if not item.endswith("bounces"):
        await _apply_effect(f"{item} {ctx.idempotency_key}")
    _append_line("remitted", item)
    if item.endswith("early"):
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                while item not in Path("acknowledged").read_text().splitlines():
                    await asyncio.sleep(0.1)
    return Deferred(item)


TOOLS = [
    _read_item,
    _charge_card,
    _insert_booking,
    # Later releases add an optional parameter to this tool.
    tool(
        _send_item_with_priority if RELEASE else _send_item,
        name="mail",
        **RECONCILED | {"reconcile": lambda item, **_: _find_effect(item)},
    ),
    tool(_send_item, name="refund", approval=True, **RECONCILED),
    tool(_send_item, name="page", version=VERSION),
    _post_item,
    _send_payout,
    _send_wire,
    _start_deployment,
    _grant_access,
    _transfer_money,
    tool(_send_item, name="settle", once_per=["item"], **RECONCILED),
    *([tool(_read_item, name=f"added_{RELEASE}")] if RELEASE else []),
]


def _create_agent(name, **options):
    return Agent(name, f"You are {name}, in release {RELEASE}.", **{"tools": TOOLS, **options})


clerk = _create_agent("clerk")
keeper = _create_agent("keeper", memory=True)
treasurer = _create_agent("treasurer", tools=[_remit_payment])
planner = _create_agent("planner", strategy="plan")
pair = _create_agent(
    "pair", tools=[], strategy=Parallel(merge="vote"), members=[_create_agent("left"), _create_agent("right")]
)
lead = _create_agent("lead", tools=[], strategy="supervisor", members=[clerk, pair])

"""A support desk for a shop that sells coffee gear, in English and Chinese.

    perdure run "Where is ORD-123456?" --app examples/support_desk/desk.py --user ann

README.md describes its paths and settings.
"""

import os
import re
from collections.abc import AsyncIterator
from pathlib import Path

from intents import ROUTES
from order_tools import cancel_order, change_address, create_return, get_order, refund, track_return
from pydantic import BaseModel, Field
from shop import Shop, open_shop

from perdure import Agent, Knowledge, KnowledgeStore, ToolContext
from perdure.strategies import Judge, Parallel, Router

# An agent whose model is None uses PERDURE_MODEL.
STRONG_MODEL = os.environ.get("DESK_STRONG_MODEL") or None
CHEAP_MODEL = os.environ.get("DESK_CHEAP_MODEL") or None

STYLE = "Answer in one or two sentences, in their language."
REFUSAL = re.compile(
    r"\bI(?: cannot| can['\u2019]t| won['\u2019]t|(?: am|['\u2019]m) (?:unable|not able) to) (?:help|assist|answer)"
    r"|(?:无法|不能|没法)(?:为[您你])?(?:帮|回答|解答|协助|提供帮助)",
    re.IGNORECASE,
)
UNSURE = re.compile(r"\bI (?:do not|don['\u2019]t) know|我不知道", re.IGNORECASE)
# The message is known to be about the shop, so the nearest passages are shown however it is worded.
HANDBOOK = Knowledge(["support_desk"], tokens=250, min_similarity=0, tools=False)


class Finding(BaseModel):
    """A member's answer, with its confidence."""

    answer: str
    confidence: float = Field(ge=0, le=1, description="How sure you are that your sources support the answer.")


async def lifespan() -> AsyncIterator[Shop]:
    """Runs once a worker. What it yields is the tools' `ctx.deps`."""
    async with KnowledgeStore.open() as knowledge:  # only what has changed is embedded again
        await knowledge.load(Path(__file__).with_name("handbook"), collection="support_desk")
    home = Path(os.environ.get("PERDURE_HOME") or ".perdure").expanduser()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with open_shop(os.environ.get("DESK_DATABASE_URL") or f"sqlite+aiosqlite:///{home / 'shop.db'}") as shop:
        yield shop


def check_refusal(ctx: ToolContext, answer: str) -> str | None:
    """Return a failure reason if `answer` is a refusal."""
    return "The answer refuses to help." if REFUSAL.search(answer) else None


def check_uncertainty(answer: str) -> str | None:
    """Return a failure reason if `answer` says that it does not know."""
    return "Its sources do not say." if UNSURE.search(answer) else None


handbook = Agent(
    name="handbook",
    description="Knows the shop's products and policies.",
    instructions=f'You answer the customers of a shop from its handbook alone, or say "I do not know". {STYLE}',
    knowledge=HANDBOOK,
    model=CHEAP_MODEL,
)

orders = Agent(
    name="orders",
    description="Looks up and changes the customer's orders.",
    instructions=f"You help the customers of a shop with their orders. {STYLE}",
    tools=[get_order, change_address, cancel_order],
    transfers=["billing"],
    model=CHEAP_MODEL,
)

billing = Agent(
    name="billing",
    description="Pays refunds, and knows how a refund stands.",
    instructions=f"You help the customers of a shop with their refunds. {STYLE}",
    tools=[get_order, track_return, refund],
    transfers=["orders"],
    model=CHEAP_MODEL,
)

clerk = Agent(
    "clerk", "You open the return that a customer asks for.", tools=[create_return], output=Finding, model=CHEAP_MODEL
)
rules = Agent(
    "rules", "You state the handbook's rules for returns.", knowledge=HANDBOOK, output=Finding, model=CHEAP_MODEL
)

# A team's own model puts its members' results together. As a team of their own, these two get the cheap one.
returns = Agent(
    name="returns",
    description="Opens a return and explains the rules for it.",
    instructions=f"You answer a shop's customers. Say what was done, and which rules apply. {STYLE}",
    strategy=Parallel(min_confidence=0.5),  # if neither source is sure, a person takes over
    members=[clerk, rules],
    model=CHEAP_MODEL,
)

host = Agent(
    name="host",
    description="Greets and chats.",
    instructions=f"You welcome the customers of a coffee gear shop. If a wish is unclear, ask what they need. {STYLE}",
    model=CHEAP_MODEL,
)

desk = Agent(
    name="desk",
    description="Routes a customer's message, and checks the answer.",
    instructions="You sort the messages of a shop's customers.",
    # With no default route, a message whose best route is below the threshold goes to a person.
    strategy=Router(ROUTES, threshold=0.5),
    members=[handbook, orders, billing, returns, host],
    checks=[
        check_uncertainty,
        Judge("It responds to the request, politely.", passes=0.8, fails=0.4, unsure=check_refusal),
    ],
    # A failed check ends a task as exhausted. Neither that nor an error may leave a customer unanswered.
    escalate_on=["exhausted", "failed"],
    model=STRONG_MODEL,
)

"""The app in the containers. Its tools note what they do in /world, where a file named `hold-…` keeps one running."""

import os
import time
from pathlib import Path

from perdure import Agent, tool

SHARED_DIRECTORY = Path("/world")


def record_effect(line):
    with (SHARED_DIRECTORY / "effects").open("a") as file:
        print(line, "by", os.environ["WORKER"], file=file)


def block_while_held(name):
    while (SHARED_DIRECTORY / f"hold-{name}").exists():
        time.sleep(0.05)


def find_charge(order: str):
    return f"charged {order}" if f"charged {order}" in (SHARED_DIRECTORY / "effects").read_text() else None


@tool(name="charge", reconcile=find_charge, timeout=120)
def charge_order(order: str) -> str:
    """Charge for an order."""
    record_effect(f"charged {order}")
    block_while_held(f"charge-{order}")
    return f"charged {order}"


@tool(name="ship", timeout=120)
def ship_order(order: str) -> str:
    """Ship an order."""
    record_effect(f"packing {order}")
    block_while_held(f"ship-{order}")
    record_effect(f"shipped {order}")
    return f"shipped {order}"


desk = Agent("desk", tools=[charge_order, ship_order])

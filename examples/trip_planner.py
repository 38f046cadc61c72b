"""A trip planner whose plan adapts when the weather is bad, and which remembers its travellers.

    perdure run "I am a vegetarian. Book me a walking tour in Lisbon." --app examples/trip_planner.py --user ann
    perdure run "Book me a walking tour in Vienna, and a dinner." --app examples/trip_planner.py --user ann

Vienna is stormy, so the walk should give way to the museum. The dinner should be vegetarian. Nothing is really booked.
"""

import sys
from pathlib import Path
from typing import Literal

from perdure import MCP, Agent, Memory, tool
from perdure.strategies import Plan

weather = MCP([sys.executable, str(Path(__file__).with_name("weather_server.py"))], effect="read")


@tool
def book_outing(city: str, kind: Literal["walking tour", "museum"]) -> str:
    """Book an outing. A walking tour is outdoors, and needs dry weather. The museum is indoors."""
    return f"The {kind} in {city} is booked for 10:00."


@tool
def book_dinner(city: str, menu: Literal["meat", "fish", "vegetarian"]) -> str:
    """Book a dinner."""
    return f"A {menu} dinner in {city} is booked for 19:30."


planner = Agent(
    name="planner",
    instructions="You arrange day trips. Get the forecast first, and book an outing only after it. Answer briefly.",
    tools=[weather, book_outing, book_dinner],
    strategy=Plan(adapt=True),  # one more model call after each stage but the last
    memory=Memory(tools=False),
)

"""A product manager who leads a developer and a tester.

    perdure run "We need a function that turns a title into a URL slug" --app examples/product_team.py

The manager's model splits the request, sends back what falls short, and writes the answer. No code is run.
"""

from perdure import Agent, Budget
from perdure.strategies import Supervisor
from perdure.teams import ask_coordinator

developer = Agent(
    name="developer",
    description="Writes Python code to a specification.",
    instructions="You are a developer. Reply with the code alone. If the specification is unclear, ask.",
    tools=[ask_coordinator],  # the manager's model answers, while the developer waits
)

tester = Agent(
    name="tester",
    description="Writes tests for given code, and names its faults.",
    instructions="You are a tester. Write a few pytest tests for the code, and say which of them it would fail.",
)

manager = Agent(
    name="manager",
    instructions=(
        "You are a product manager. Give the developer a short specification, and then have the tester test that code. "
        "If the tester finds a fault, send the code back. Deliver the code with its tests."
    ),
    strategy=Supervisor(returns=2),
    members=[developer, tester],
    budget=Budget(steps=30),  # for the whole team
)

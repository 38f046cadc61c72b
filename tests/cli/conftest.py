import pytest

# The tools append to the file `effects`. `email` fails while the file `down` exists; `ship` blocks while `hold` does.
SHOP = '''
import time
from pathlib import Path
from perdure import Agent, ToolError, tool

HERE = Path(__file__).parent

def record_effect(line):
    with open(HERE / "effects", "a") as file:
        print(line, file=file)

@tool(approval=True, undo=lambda result, amount: record_effect(f"took back {amount}"))
def refund(amount: int) -> str:
    """Refund an amount."""
    record_effect(f"refunded {amount}")
    return f"Refunded {amount}"

@tool
def email() -> str:
    """Write to the customer."""
    if (HERE / "down").exists():
        raise ToolError("The mail server is down")
    record_effect("emailed")
    return "Sent"

@tool(timeout=120)
def ship() -> str:
    """Ship the parcel."""
    record_effect("shipping")
    while (HERE / "hold").exists():
        time.sleep(0.02)
    record_effect("shipped")
    return "Shipped"

shop = Agent(name="shop", tools=[refund, email, ship])
'''


@pytest.fixture
def shop(project):
    return project.write_file(SHOP, "shop.py")

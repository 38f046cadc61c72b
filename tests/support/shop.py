"""A small shop whose tools only read."""

import pytest

from perdure import Agent, ToolError, tool


class Shop:
    def __init__(self):
        self.calls = []

        @tool(name="stock", effect="read")
        async def count_stock(item: str) -> str:
            """Count an item."""
            self.calls.append(item)
            if item == "unicorn":
                raise ToolError("We do not sell those.")
            return f"7 of {item}"

        @tool(name="hours", effect="read")
        async def get_hours() -> str:
            """Say when the shop is open."""
            self.calls.append("hours")
            return "9 to 5"

        @tool(name="leaflet", effect="read")
        async def read_leaflet(page: int, length: int = 1000) -> str:
            """Read a page."""
            self.calls.append(page)
            return f"page {page}:".ljust(length, "x")

        self.tools = [count_stock, get_hours, read_leaflet]

    def create_agent(self, **options):
        return Agent(**{"name": "shop", "instructions": "Serve the shop.", "tools": self.tools, **options})


@pytest.fixture
def shop():
    return Shop()

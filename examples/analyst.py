"""An analyst that plans once: it reads orders from SQL, draws a chart, and posts it to a webhook.

    perdure run "Chart last week's sales and post the chart to the team" --app examples/analyst.py

The orders are made up. ANALYST_WEBHOOK_URL names the team's channel. Without it, a local mock server prints
what it gets. The chart is also saved in perdure-files/.
"""

import io
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Annotated

import httpx2
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from perdure import Agent, File, ToolContext, tool

CREATE_ORDERS_SQL = """
CREATE TABLE orders AS
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 300)
SELECT n AS id, date('now', -(n % 30 + 1) || ' days') AS day, 20 + n * n % 97 AS euros FROM numbers
"""


class DailySales(BaseModel):
    """The revenue of one day."""

    day: str
    euros: float


@tool(effect="read")
def get_daily_sales(days: Annotated[int, Field(ge=1, le=30)] = 7) -> list[DailySales]:
    """Get the sales of each of the last days."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(CREATE_ORDERS_SQL)
        query = "SELECT day, sum(euros) FROM orders WHERE day >= date('now', ?) GROUP BY day ORDER BY day"
        return [DailySales(day=day, euros=euros) for day, euros in database.execute(query, [f"-{days} days"])]


@tool(effect="read")
def draw_chart(sales: Annotated[list[DailySales], Field(min_length=1)]) -> File:
    """Draw daily sales as a bar chart."""
    image = Image.new("RGB", (640, 28 * len(sales) + 16), "white")
    max_euros = max(1, *(entry.euros for entry in sales))
    drawing = ImageDraw.Draw(image)
    for row, entry in enumerate(sales):
        top = 12 + 28 * row
        end = 100 + 470 * max(0, entry.euros) / max_euros
        drawing.text((10, top + 3), entry.day, "black", font_size=14)
        drawing.rectangle((100, top, end, top + 20), "steelblue")
        drawing.text((end + 6, top + 3), f"{entry.euros:,.0f}", "black", font_size=14)
    image.save(png := io.BytesIO(), "PNG")
    return File("sales.png", data=png.getvalue())


# The default effect, "once", is right for a webhook: after a crash, a person is asked rather than posting twice.
@tool
def post_message(ctx: ToolContext, text: str, chart: File) -> str:
    """Post a message with a chart to the team's channel."""
    files = {"file": (chart.name, chart.data, chart.media_type)}
    httpx2.post(ctx.deps, data={"content": text}, files=files).raise_for_status()
    return "Posted."


class MockChannelHandler(BaseHTTPRequestHandler):
    """Receives the webhook when ANALYST_WEBHOOK_URL is not set."""

    def do_POST(self) -> None:
        """Print the size of the request, and acknowledge it."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        print(f"The mock channel received {len(body):,} bytes.", file=sys.stderr)
        self.send_response_only(204)
        self.end_headers()


def lifespan() -> Iterator[str]:
    """Yields the webhook's address, which the tools get as `ctx.deps`."""
    if url := os.environ.get("ANALYST_WEBHOOK_URL"):
        yield url
        return
    with HTTPServer(("127.0.0.1", 0), MockChannelHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


analyst = Agent(
    name="analyst",
    instructions="You report on a shop's sales. Say in two sentences what you found and did.",
    tools=[get_daily_sales, draw_chart, post_message],
    strategy="plan",
)

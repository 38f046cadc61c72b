"""What traces and metrics add to a step: `python benchmarks/telemetry.py`.

It runs one task, then reports a model call of it and a tool call again and again, as a worker does. Spans go to a
server on loopback that discards them. The time is the process's CPU time, so it includes encoding and sending.
"""

import asyncio
import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from perdure import Agent, logs, tool
from perdure.testing import Harness, ScriptedModel, call

STEPS = 1000


@tool(effect="read")
async def get_order(order_id: str) -> dict[str, str]:
    """Look up an order."""
    return {"id": order_id, "status": "shipped", "note": "Left with the neighbour at number 12. " * 10}


class DiscardingHandler(BaseHTTPRequestHandler):
    """An OTLP receiver that drops every span."""

    def do_POST(self) -> None:
        """Read the body, and acknowledge it."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()


async def measure_overhead(**settings: object) -> int:
    """Return the CPU microseconds that telemetry adds to a step under `settings`."""
    lookup = ["I will look it up.", call("get_order", order_id="ORD-123456")]
    model = ScriptedModel(lookup, lookup, "It has shipped.")
    async with Harness(Agent("desk", tools=[get_order]), model, **settings) as harness:
        runtime = harness.plugin.runtime
        step_actions = (await harness.actions(await harness.run("Where is it?")))[2:4]
        task = await runtime.get_task(step_actions[0].task)

        async def report_action(action) -> None:
            await runtime.telemetry.bind_task(task)
            await runtime.ledger.notify_if_finished(action)

        async def skip_action(action) -> None:
            pass

        cpu_seconds = []
        for handle_action in (skip_action, report_action):
            start_time = time.process_time()
            for action in step_actions * STEPS:
                await asyncio.create_task(handle_action(action))
            if handle_action is report_action and runtime.telemetry.traces:
                await runtime.telemetry.traces.close()
            cpu_seconds.append(time.process_time() - start_time)
    return round((cpu_seconds[1] - cpu_seconds[0]) / STEPS * 1e6)


async def main() -> None:
    """Print the overhead of each configuration."""
    logs.configure("warning")
    for name in [name for name in os.environ if name.startswith(("OTEL_", "LANGFUSE_"))]:
        del os.environ[name]
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    costs = {"neither": await measure_overhead(), "metrics": await measure_overhead(health_port=port)}
    server = HTTPServer(("127.0.0.1", 0), DiscardingHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    costs |= {"traces": await measure_overhead(trace_content=True), "traces_without_content": await measure_overhead()}
    print(json.dumps({"cpu_microseconds_a_step": costs}))


if __name__ == "__main__":
    asyncio.run(main())

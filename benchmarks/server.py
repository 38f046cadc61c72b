"""What the HTTP server adds: `python -m benchmarks.server [STREAMS]`. Prints JSON.

One `perdure serve` and one worker run on PostgreSQL. Tasks are started by turns over HTTP and with `Client`. Then each
of STREAMS callers follows a task of their own that waits for approval, and 20 of those tasks are cancelled.
"""

import asyncio
import json
import resource
import statistics
import sys
import time

import aiohttp
import psutil

from benchmarks.servers import start_servers
from perdure.services.local_servers.processes import find_free_ports
from perdure.testing import call
from tests.support.api_server import AUDIENCE, SECRET, create_token, get_bearer_headers
from tests.support.processes import wait_until

APP = """
from perdure import Agent, tool

@tool(approval=True)
def pay() -> str:
    return "paid"

a = Agent("a", tools=[pay], public=True)
"""
START_COUNT = 100
CANCEL_COUNT = 20


async def time_awaitable(awaitable):
    """Return the duration of `awaitable`, in milliseconds."""
    start_time = time.perf_counter()
    await awaitable
    return 1000 * (time.perf_counter() - start_time)


async def measure_server(count):
    """Time task starts, and measure the server with `count` open event streams."""
    [port] = find_free_ports(1)
    callers = [get_bearer_headers(create_token(f"u{number}", lifetime_seconds=3600)) for number in range(count)]
    async with (
        start_servers(auth_secret=SECRET, auth_audience=AUDIENCE) as project,
        aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as http,
    ):
        project.script_model(lambda request: call("pay"))
        server = project.spawn_command("serve", project.write_file(APP), "--port", port)
        client = project.client
        await wait_until(lambda: "server running" in server.stderr.read_text())
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

        async def post_json(path, headers, **body):
            async with http.post(path, json=body, headers=headers, raise_for_status=True) as response:
                return (await response.json())["task_id"]

        async def time_starts():
            """No worker serves these tasks, so nothing else runs meanwhile."""
            http_durations = []
            client_durations = []
            for _ in range(START_COUNT):
                http_durations.append(await time_awaitable(post_json("/v1/tasks", callers[0], agent="a", goal="Pay.")))
                client_durations.append(await time_awaitable(client.start("a", "Pay.", tenant="acme", user="u0")))
            return {
                "start_http_ms": statistics.median(http_durations),
                "start_client_ms": statistics.median(client_durations),
            }

        figures = await time_starts()
        await project.start_worker()
        task_ids = [await post_json("/v1/tasks", headers, agent="a", goal="Pay.") for headers in callers]
        waiting_ids = set()

        async def are_all_waiting():
            return (await client.usage()).steps >= count + 2 * START_COUNT

        async def follow_events(task_id, headers):
            async with http.get(f"/v1/tasks/{task_id}/events", headers=headers, raise_for_status=True) as response:
                async for line in response.content:
                    waiting_ids.update([task_id] if line == b"event: pending\n" else [])
                    if line == b"event: done\n":
                        return
            raise AssertionError("a stream broke off")

        await wait_until(are_all_waiting, 900)
        process = psutil.Process(server.pid)
        streams = []
        idle_rss = process.memory_info().rss
        for task_id, headers in zip(task_ids, callers, strict=True):
            streams.append(asyncio.create_task(follow_events(task_id, headers)))
            await asyncio.sleep(0.01)
        await wait_until(
            lambda: len(waiting_ids) == count or [stream.result() for stream in streams if stream.done()], 300
        )
        await asyncio.sleep(5)
        figures["cpu_percent"] = await asyncio.to_thread(process.cpu_percent, 60)
        figures |= {"open": sum(not stream.done() for stream in streams), "idle_mb": idle_rss / 1e6}
        figures["mb"] = process.memory_info().rss / 1e6
        cancel_durations = []
        for task_id, headers, stream in zip(task_ids[:CANCEL_COUNT], callers, streams, strict=False):
            cancel_durations.append(
                await time_awaitable(asyncio.gather(post_json(f"/v1/tasks/{task_id}/cancel", headers), stream))
            )
        for stream in streams:
            stream.cancel()
        return figures | {"cancel_to_done_ms": statistics.median(cancel_durations)}


if __name__ == "__main__":
    figures = asyncio.run(measure_server(int(sys.argv[1]) if sys.argv[1:] else 1000))
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))

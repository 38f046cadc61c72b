"""How soon calls move on or stop: `python -m benchmarks.recovery [ROUNDS]`. Prints JSON, in seconds.

Workers are processes at default settings, on PostgreSQL. In each fault, five tasks have a read and five have a write
under way. A read has moved on when another worker runs it, and a write when a person is asked about it. Five more tasks
start just after the fault, so that a frozen worker's open polls can take them.
"""

import asyncio
import json
import signal
import sys
import time

from aiohttp import web

from benchmarks.servers import start_servers
from perdure.testing import call
from tests.support.http_mocks import serve_http
from tests.support.processes import wait_until

APP = """
    import asyncio, os
    from perdure import Agent, tool

    async def work(job: str):
        with open(os.environ["NAME"], "a") as begun:
            begun.write(f"{job}\\n")
        await asyncio.sleep(3600 if os.environ["NAME"] == "lost" else 0)

    agent = Agent("a", tools=[tool(work, name=effect, effect=effect, timeout=3600) for effect in ("read", "once")])
"""


async def wait_for_pending_event(task):
    """Wait until `task` has a pending request."""
    async for event in task.events():
        if event.kind == "pending":
            return


async def measure_worker_loss(fault):
    """Inject `fault` into a worker, and time how soon its reads, its writes and new tasks go on."""
    async with start_servers() as project:
        project.script_model(
            lambda request: "Done." if request.results else call(request.last.split()[0], job=request.last)
        )
        faulty_worker = await project.start_worker(project.write_file(APP), NAME="lost")
        client = project.client
        writes = [await client.start("a", f"once {index}") for index in range(5)]
        for index in range(5):
            await client.start("a", f"read {index}")
        await wait_until(lambda: len(project.read_lines("lost")) == 10)
        if fault != "kill the only worker":
            await project.start_worker(NAME="other")
            await asyncio.sleep(3)  # until its lease counts as steady
        faulty_worker.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        start_time = time.monotonic()

        async def time_awaitables(*awaitables):
            await asyncio.gather(*awaitables)
            return round(time.monotonic() - start_time, 1)

        later_tasks = [await client.start("a", f"read later {index}") for index in range(5)]
        worker_startups = [project.start_worker(NAME="other")] if fault == "kill the only worker" else []
        reads = wait_until(lambda: {f"read {index}" for index in range(5)} <= {*project.read_lines("other")}, 300)
        durations = (
            time_awaitables(reads),
            time_awaitables(*map(wait_for_pending_event, writes)),
            time_awaitables(*(task.result() for task in later_tasks)),
        )
        return dict(
            zip(("reads", "writes", "new_tasks"), await asyncio.gather(*durations, *worker_startups), strict=False)
        )


async def measure_cancellation(round_count):
    """From `cancel()` until the model's server sees its connection close, with two workers."""
    requests = asyncio.Queue()

    async def handle_model_request(request):
        requests.put_nowait(request)
        await wait_until(lambda: not request.transport, None)
        return web.Response()

    async with start_servers() as project, serve_http(handle_model_request) as url:
        project.env |= {"PERDURE_MODEL": "openai-chat:any", "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        project.write_file(APP)
        await asyncio.gather(project.start_worker(), project.start_worker())
        durations = []
        for number in range(round_count):
            task = await project.client.start("a", "Go.")
            request = await requests.get()
            await asyncio.sleep(number / round_count)
            start_time = time.monotonic()
            await task.cancel()
            await wait_until(lambda request=request: not request.transport)
            durations.append(round(time.monotonic() - start_time, 2))
        return durations


async def measure_recovery(round_count):
    """Time cancellation, and each fault `round_count` times."""
    figures = {"cancel": await measure_cancellation(10)}
    for fault in ("kill", "kill the only worker", "freeze"):
        figures[fault] = [await measure_worker_loss(fault) for _ in range(round_count)]
    return figures


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure_recovery(int(sys.argv[1]) if sys.argv[1:] else 1))))

"""How soon followers see a token: `python -m benchmarks.followers [FOLLOWERS]`. Prints JSON.

All follow `events()` through one client, on PostgreSQL. The model writes ten words a second, and each word is the time
at which it was written. In one run they all follow the same task. In the other each has a task of its own, of which 20
are writing and the rest wait for approval.
"""

import asyncio
import json
import statistics
import sys
import time

import sqlalchemy as sa
from aiohttp import web

from benchmarks.scale import APP, start_tasks
from benchmarks.servers import start_servers
from tests.support.http_mocks import serve_http
from tests.support.processes import wait_until
from tests.support.responses import build_chat_completion, build_chat_stream, build_function_call

WORD_COUNT = 100
STREAMING_TASK_COUNT = 20


async def measure_latency(follower_count):
    """Return the delay from a word being generated to each follower receiving it."""
    start_streaming = asyncio.Event()

    async def handle_model_request(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)

        async def send_events(events):
            for event in events:
                await response.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

        if (await request.json())["messages"][-1]["content"] == "Pay.":
            await send_events(
                build_chat_completion(True, build_function_call("pay", "{}", id="c1"), finish="tool_calls").body
            )
            return response
        await start_streaming.wait()
        for _ in range(WORD_COUNT):
            await send_events(build_chat_stream({"content": f"{time.monotonic()} "}).body[:1])
            await asyncio.sleep(0.1)
        await send_events(build_chat_stream().body)
        return response

    async with start_servers(forks=True) as project, serve_http(handle_model_request) as url:
        await project.start_worker(
            project.write_file(APP), PERDURE_MODEL="openai-chat:any", OPENAI_BASE_URL=url, OPENAI_API_KEY="none"
        )
        project.env["PERDURE_DATABASE_URL"] += "?application_name=followers"
        client = project.client
        database = sa.create_engine(project.postgres.url, poolclass=sa.NullPool)

        def count_rows(from_clause):
            with database.connect() as connection:
                return connection.scalar(sa.text(f"SELECT count(*) FROM {from_clause}"))

        async def follow_tasks(task_ids):
            delays = []

            async def follow_task(task_id):
                async for event in client.task(task_id).events():
                    if event.kind == "text":
                        delays.extend(time.monotonic() - float(word) for word in event.text.split())
                return 1

            followers = [asyncio.create_task(follow_task(task_id)) for task_id in task_ids]
            await wait_until(lambda: count_rows("perdure_watched") >= len(set(task_ids)), 300)
            await asyncio.sleep(10)  # for the last followers to catch up
            start_streaming.set()
            await asyncio.sleep(WORD_COUNT / 20)
            connections = count_rows("pg_stat_activity WHERE application_name = 'followers'")
            await asyncio.wait(followers, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(3)
            start_streaming.clear()
            for follower in followers:
                follower.cancel()
            await asyncio.gather(*followers, return_exceptions=True)
            percentiles = statistics.quantiles(delays, n=20)
            latencies = {"p50_ms": round(1000 * percentiles[9]), "p95_ms": round(1000 * percentiles[18])}
            return {"connections": connections, "words_seen": len(delays), **latencies}

        figures = {"one_task": await follow_tasks([(await client.start(None, "Write.")).id] * follower_count)}
        waiting_tasks = await start_tasks(project, "Pay.", follower_count - STREAMING_TASK_COUNT)
        await wait_until(lambda: count_rows("perdure_actions WHERE kind = 'human'") == len(waiting_tasks), 600)
        streaming_tasks = await start_tasks(project, "Write.", STREAMING_TASK_COUNT)
        return figures | {"a_task_each": await follow_tasks([task.id for task in (*streaming_tasks, *waiting_tasks)])}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure_latency(int(sys.argv[1]) if sys.argv[1:] else 1000))))

"""What tenants feel of each other's load: `python -m benchmarks.tenants lists [--rows N] [--sqlite]`, or `priority`.

`lists` fills a database with N tasks, N model calls and N turns, of which one in a hundred waits for a person. Half of
them belong to one tenant. It prints the median milliseconds of each reading, on a client that keeps its connections.
`priority` times chat turns while 200 tasks of priority 5 wait for the same rate limit, on two workers.
"""

import argparse
import asyncio
import json
import statistics
import time
from datetime import timedelta

import sqlalchemy as sa

from benchmarks.servers import start_servers
from perdure import logs
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.spending import GROUPINGS
from tests.support.processes import wait_until
from tests.support.servers import migrate_database

JOBS = ("usual", "rare", "none")
APP = """
from perdure import Agent
a = Agent("a")
"""


def fill_database(url, rows):
    """In SQL, since a million rows would take Python minutes. The newest row is a minute old, and each is 2 s older."""
    engine = sa.create_engine(url)
    newest = get_utc_now() - timedelta(minutes=1)
    if engine.name == "sqlite":
        timestamp_sql = f"strftime('%Y-%m-%d %H:%M:%f000', '{newest:%Y-%m-%d %H:%M:%S}', (-2 * n) || ' seconds')"
        key = "hex(randomblob(16))"
    else:
        timestamp_sql = f"timestamptz '{newest}' - n * interval '2 s'"
        key = "md5(n::text)"
    tenant = "CASE WHEN n % 2 = 0 THEN 'large' ELSE 't' || (n % 1000) END"
    numbers = f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {rows})"
    status = "CASE WHEN n % 100 = 0 THEN 'running' WHEN n % 997 = 0 THEN 'failed' ELSE 'completed' END"
    job = "CASE WHEN n % 50 = 0 THEN '{}' ELSE '{}' END".format
    action = "perdure_actions (key, task, root, path, kind, name, status, user_id, tenant, input, owner, attempts, "
    action += "input_tokens, output_tokens, cost_usd, started_at, updated_at, root_agent, root_priority, root_labels)"
    label = job(compute_digest("job", "rare"), compute_digest("job", "usual"))
    root_columns = f"'a' || (n % 7), 3, '{compute_digest('job')[:16]}=' || {label}"
    pending_json = json.dumps({"id": "p", "kind": "approval", "text": "Approve?", "role": "finance", "count": 2})
    statements = [
        f"CREATE TABLE seed AS {numbers} SELECT n, {key} AS k, {tenant} AS t, 'u' || (n % 50000) AS u, "
        f"{timestamp_sql} AS at FROM s",
        "INSERT INTO perdure_tasks (key, id, root, root_id, agent, definition, task_queue, user_id, tenant, goal, "
        f"status, started_at, labels) SELECT k, k, k, k, 'a' || (n % 7), 'd', 'q', u, t, '\"Go.\"', {status}, at, "
        + job('{"job": "rare"}', '{"job": "usual"}')
        + " FROM seed",
        f"INSERT INTO perdure_labels SELECT k, '{compute_digest('job')}', {label}, at FROM seed",
        f"INSERT INTO {action} SELECT k || 'm', k, k, '1', 'model', 'm' || (n % 3), 'succeeded', u, t, NULL, NULL, 1, "
        f"900, 100, 0.001, at, at, {root_columns} FROM seed",
        f"INSERT INTO {action} SELECT k || 'w', k, k, '1.1', 'human', 'approval', 'pending', u, t, :asked, 'finance', "
        f"1, 0, 0, NULL, at, at, {root_columns} FROM seed WHERE n % 100 = 0",
        "INSERT INTO perdure_turns (key, tenant, user_id, conversation, task, status, sent_at, ended_at, summarised, "
        "superseded) SELECT k, t, u, 'c' || (n / 250000), k, 'completed', at, at, false, "
        "CASE WHEN n % 250000 >= 50000 AND n > 50000 THEN true END FROM seed",
        *([] if engine.name == "sqlite" else ["VACUUM ANALYZE"]),
    ]
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in statements:
            connection.execute(sa.text(statement), {"asked": pending_json})


async def measure_median_ms(read, repeat_count):
    """Return the median duration of `read`, in milliseconds."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        await read()
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(durations))


async def measure_lists(rows, sqlite):
    """Time each listing method with each filter, on `rows` tasks."""
    async with start_servers() as project:
        project.env["PERDURE_DATABASE_URL"] = url = (
            f"sqlite:///{project.directory}/rows.db" if sqlite else project.postgres.url
        )
        migrate_database(url)
        await asyncio.to_thread(fill_database, url, rows)
        large_tenant = {"tenant": "large"}
        user = {"tenant": "large", "user": "u100"}
        other_filters = [{}, {"agent": "a1"}, {"agent": "none"}, *({"labels": {"job": options}} for options in JOBS)]
        common_filters = [
            user,
            *(tenant | options for tenant in ({}, large_tenant, {"tenant": "t1"}) for options in other_filters),
        ]
        filters_by_method = {
            "tasks": [
                *common_filters,
                {"status": "failed"},
                large_tenant | {"status": "failed"},
                {"status": "waiting"},
                {"until": "10d"},
                {"priority": 5},
            ],
            "pending": [*common_filters, {"role": "finance"}, {"role": "nobody"}],
            "conversations": [*common_filters, {"until": "10d"}],
            "usage": [*common_filters, *({"by": by} for by in (*GROUPINGS, "label:job"))],
        }
        async with project.client as client:
            for name, filters in filters_by_method.items():
                for options in filters:
                    median_ms = await measure_median_ms(lambda: getattr(client, name)(**options), 3)  # noqa: B023 (awaited at once)
                    print(f"{median_ms:6} ms  {name} {json.dumps(options)}", flush=True)


async def measure_priority(slot=0.5, batch=200):
    """Time chat turns, with and without `batch` low-priority tasks waiting for the rate limit."""
    async with start_servers(requests_per_minute=60 / slot) as project:
        model = project.script_model(lambda request: "Done.")
        client = project.client
        await asyncio.gather(*(project.start_worker(project.write_file(APP)) for _ in range(2)))

        async def time_turns(count):
            durations = []
            for number in range(count):
                await asyncio.sleep(slot * (1 + number / count))  # so that turns come at every point of a slot
                start_time = time.perf_counter()
                await (await client.start("a", "Hi.", tenant="acme", user="ann", conversation="chat")).result()
                durations.append(time.perf_counter() - start_time)
            return durations

        await time_turns(4)
        idle_seconds = statistics.median(await time_turns(5))
        initial_request_count = len(model.requests)
        await asyncio.gather(*(client.start("a", "Work.", tenant="acme", priority=5) for _ in range(batch)))
        await wait_until(lambda: len(model.requests) > initial_request_count + 10)
        contended_durations = await time_turns(12)
        figures = {
            "idle": idle_seconds,
            "slot": slot,
            "median": statistics.median(contended_durations),
            "slowest": max(contended_durations),
        }
        waiting_count = batch - sum("Work." in model_request.last for model_request in model.requests)
        print(json.dumps({name: round(value, 3) for name, value in figures.items()} | {"still_waiting": waiting_count}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=["lists", "priority"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--sqlite", action="store_true")
    arguments = parser.parse_args()
    logs.configure("error")
    asyncio.run(
        measure_lists(arguments.rows, arguments.sqlite) if arguments.scenario == "lists" else measure_priority()
    )

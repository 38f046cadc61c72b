"""Sizes, on PostgreSQL and worker processes: `python -m benchmarks.scale SCENARIO [SIZE]`. Prints JSON."""

import asyncio
import json
import re
import statistics
import sys
import time
from pathlib import Path

import psutil
import sqlalchemy as sa

from benchmarks.servers import start_servers
from perdure.testing import call
from tests.support.processes import wait_until

APP = """
    from perdure import Agent, Budget, tool

    @tool(effect="read")
    async def work(step: int, steps: int):
        return f"Step {step} of {steps}. " + "filler " * 285

    @tool(approval=True)
    async def pay():
        return "Paid."

    agent = Agent("agent", "Work.", tools=[work, pay], budget=Budget(steps=100_000))
"""


def start_model(project, seconds=0):
    """A model that takes a task from `Step 0 of N` to its end. Returns the times of its calls."""
    call_times = []

    def generate_reply(request):
        call_times.append(time.monotonic())
        model.requests.clear()
        time.sleep(seconds)
        if request.last == "Pay.":
            return call("pay")
        step, steps = map(int, match.groups()) if (match := re.match(r"Step (\d+) of (\d+)", request.last)) else (0, 0)
        return call("work", step=step + 1, steps=steps) if step < steps else "Done."

    model = project.script_model(generate_reply)
    project.write_file(APP)
    return call_times


def get_memory_mb(worker):
    """Return the resident memory of `worker`."""
    return psutil.Process(worker.pid).memory_info().rss // 10**6


def get_peak_memory_mb(worker):
    """Return the peak resident memory of `worker`."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]) * 1024 // 10**6


def get_cpu_seconds(process):
    """Return the user and system CPU time of `process`."""
    return sum(psutil.Process(process.pid).cpu_times()[:2])


async def start_tasks(project, goal, count, **fields):
    """Start `count` tasks with the same `goal`."""
    semaphore = asyncio.Semaphore(20)

    async def start_task():
        async with semaphore:
            return await project.client.start(None, goal, **fields)

    return await asyncio.gather(*(start_task() for _ in range(count)))


async def count_completed(tasks):
    """Wait for `tasks`, and count those that completed."""
    return sum([(await task.result()).status == "completed" for task in tasks])


async def count_retried_activities(project, tasks):
    """How many of these tasks' activities took more than one attempt."""
    count = 0
    for task in tasks:
        events = (await project.temporal.get_workflow_handle(task.id).fetch_history()).events
        count += sum(event.activity_task_started_event_attributes.attempt > 1 for event in events)
    return count


async def measure_length(steps=10_000):
    """One task of many steps with 2 kB results, in tenths. The model's window is 32,000 tokens."""
    async with start_servers(context_window=32_000) as project:
        call_times = start_model(project)
        worker = await project.start_worker()
        deciles = []
        task = await project.client.start(None, f"Step 0 of {steps}.")
        cpu = get_cpu_seconds(worker)
        for step_count in range(steps // 10, steps + 1, steps // 10):
            await wait_until(lambda: len(call_times) > step_count, None)  # noqa: B023 (awaited at once)
            scale = 1000 / (steps // 10)
            elapsed_seconds = call_times[step_count] - call_times[step_count - steps // 10]
            used_cpu_seconds = get_cpu_seconds(worker) - cpu
            cpu = get_cpu_seconds(worker)
            deciles.append(
                (round(elapsed_seconds * scale, 1), round(used_cpu_seconds * scale, 1), get_memory_mb(worker))
            )
        figures = dict(zip(("ms_a_step", "worker_cpu_ms_a_step", "worker_mb"), zip(*deciles, strict=True), strict=True))
        return {"status": (result := await task.result()).status, "steps": result.usage.steps, **figures}


async def measure_concurrency(count=1000):
    """Many tasks of three model calls at once, on one worker and a model that takes a second a call."""
    async with start_servers() as project:
        call_times = start_model(project, seconds=1)
        tasks = await start_tasks(project, "Step 0 of 2.", count)  # before the worker, so that all are open together
        worker = await project.start_worker()
        start_time = time.monotonic()
        figures = {"completed": await count_completed(tasks), "seconds": round(time.monotonic() - start_time)}
        figures["retried"] = await count_retried_activities(project, tasks)
        return figures | {"model_calls": len(call_times), "worker_peak_mb": get_peak_memory_mb(worker)}


async def measure_fleet(seconds=60):
    """One, two and three workers with 40 tasks each, on a model that takes 10 s a call and a tool that writes."""
    figures = {}
    for count in (1, 2, 3):
        async with start_servers(forks=True) as project:
            start_model(project, seconds=10)
            project.write_file(APP.replace('effect="read"', 'effect="idempotent"'))
            workers = await asyncio.gather(*(project.start_worker() for _ in range(count)))
            database = sa.create_engine(project.postgres.url, poolclass=sa.NullPool)

            def query_scalar(query, database=database):
                with database.connect() as connection:
                    return connection.scalar(sa.text(query))

            def read_counters(project=project, workers=workers):
                size = query_scalar(
                    "SELECT pg_total_relation_size('perdure_actions') + pg_total_relation_size('perdure_tasks')"
                )
                return (
                    sum(map(get_cpu_seconds, workers)),
                    project.server.count_billable_actions(),
                    size,
                    time.monotonic(),
                )

            before = read_counters()
            steps = 40 * count * (seconds // 10)
            tasks = await start_tasks(project, f"Step 0 of {seconds // 10 - 1}.", 40 * count)
            await asyncio.sleep(seconds / 2)
            sessions = query_scalar("SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()")
            assert await count_completed(tasks) == len(tasks)
            cpu, _, size, elapsed_seconds = (
                current - initial for current, initial in zip(read_counters(), before, strict=True)
            )
            await asyncio.sleep(2)  # the server publishes its counts each second
            rows = query_scalar("SELECT (SELECT count(*) FROM perdure_actions) + (SELECT count(*) FROM perdure_tasks)")
            figures[count] = {
                "steps_a_second": round(steps / elapsed_seconds, 1),
                "worker_cpu_ms_a_step": round(1000 * cpu / steps),
                "actions_a_step": round((project.server.count_billable_actions() - before[1]) / steps, 2),
                "rows_a_step": round(rows / steps, 2),
                "bytes_a_step": size // steps,
                "connections": sessions,
            }
    return figures


async def measure_waiting(count=2000):
    """The CPU that a worker and Temporal use in 20 s, with no task and then with many that wait for approval."""
    async with start_servers() as project:
        start_model(project)
        worker = await project.start_worker()
        figures = {}
        database = sa.create_engine(project.postgres.url, poolclass=sa.NullPool)

        def list_pending_requests():
            query = "SELECT root_id, input FROM perdure_actions a JOIN perdure_tasks t ON t.key = a.task"
            with database.connect() as connection:
                return connection.execute(sa.text(f"{query} WHERE kind = 'human'")).all()

        async def measure_idle_cpu():
            await asyncio.sleep(15)
            before = get_cpu_seconds(worker), get_cpu_seconds(project.server.process)
            await asyncio.sleep(20)
            cpu_seconds = get_cpu_seconds(worker) - before[0], get_cpu_seconds(project.server.process) - before[1]
            percentages = {
                "worker_cpu_percent": round(cpu_seconds[0] * 5, 1),
                "temporal_cpu_percent": round(cpu_seconds[1] * 5, 1),
            }
            return percentages | {"worker_mb": get_memory_mb(worker)}

        figures["none"] = await measure_idle_cpu()
        await start_tasks(project, "Pay.", count)
        while len(list_pending_requests()) < count:
            await asyncio.sleep(2)
        figures[count] = await measure_idle_cpu()
        sampled_requests = [
            (project.client.task(task_id), json.loads(pending)["id"])
            for task_id, pending in list_pending_requests()[:: max(1, count // 20)]
        ]
        await asyncio.gather(*(task.respond(pending, "approve") for task, pending in sampled_requests))
        return figures | {
            "approved": len(sampled_requests),
            "completed": await count_completed(task for task, _ in sampled_requests),
        }


async def measure_ledger(rows=1_000_000):
    """Commands on a large ledger, made by copying one real task. Each time includes starting Python."""
    async with start_servers() as project:
        start_model(project)
        worker = await project.start_worker()
        await (task := await project.client.start(None, "Step 0 of 10.", user="u0")).result()
        project.kill_process(worker)
        commands = [["runs"], ["runs", "--user", "u0"], ["runs", "--state", "waiting"], ["show", task.id], ["audit"]]

        async def time_command(command):
            start_time = time.monotonic()
            assert (command_result := await project.run_command(*command)).exit_code == 0, command_result.stderr
            return time.monotonic() - start_time

        async def measure_medians():
            return [
                round(statistics.median([await time_command(command) for _ in range(3)]), 2) for command in commands
            ]

        small_ledger_seconds = await measure_medians()
        total = copy_tasks(project.postgres.url, rows)
        names = [" ".join(command).replace(task.id, "ID") for command in commands]
        return {
            "rows": total,
            "seconds_on_one_task_and_on_all": dict(
                zip(names, zip(small_ledger_seconds, await measure_medians(), strict=True), strict=True)
            ),
        }


def copy_tasks(url, rows):
    """Copy the ledger's tasks until it has about `rows` actions, and return their number."""
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    column_expressions = {name: f"md5({name} || n)" for name in ("key", "task", "root", "parent", "id", "root_id")}
    column_expressions |= {
        name: f"{name} - n * interval '1 minute'" for name in ("started_at", "ended_at", "updated_at")
    }
    column_expressions["user_id"] = "'u' || n % 1000"
    with engine.connect() as connection:
        count = sa.text("SELECT count(*) FROM perdure_actions")
        copies = rows // connection.scalar(count)
        for table in ("perdure_tasks", "perdure_actions"):
            columns = [column["name"] for column in sa.inspect(connection).get_columns(table)]
            values = ", ".join(column_expressions.get(name, f'"{name}"') for name in columns)
            connection.execute(
                sa.text(f"INSERT INTO {table} SELECT {values} FROM generate_series(1, {copies}) n, {table}")
            )
        connection.execute(sa.text("VACUUM ANALYZE"))
        return connection.scalar(count)


async def measure_fairness(flood=600):
    """Three workers under one limit of 10 calls a second. One tenant floods them; another's task needs five calls."""
    async with start_servers(requests_per_minute=600, max_activities=flood // 10) as project:
        call_times = start_model(project)
        workers = await asyncio.gather(*(project.start_worker() for _ in range(3)))

        async def time_small_task():
            start_time = time.monotonic()
            await (await project.client.start(None, "Step 0 of 4.", tenant="small")).result()
            return round(time.monotonic() - start_time, 1)

        await count_completed(await start_tasks(project, "Step 0 of 0.", 30))
        idle_seconds = await time_small_task()
        start_time = time.monotonic()
        first_call_index = len(call_times)
        tasks = await start_tasks(project, "Step 0 of 1.", flood, tenant="flood")
        contended_seconds = await time_small_task()
        remaining_call_count = 2 * flood + 5 - (len(call_times) - first_call_index)
        completed_count = await count_completed(tasks)
        calls = sorted(call_times[first_call_index:])
        return {
            "completed": completed_count,
            "flood_seconds": round(time.monotonic() - start_time),
            "calls_a_second": round((len(calls) - 1) / (calls[-1] - calls[0]), 1),
            "most_calls_in_10_s": max(
                sum(window_start <= call_time < window_start + 10 for call_time in calls) for window_start in calls
            ),
            "tasks_ended_by_worker": [worker.stderr.read_text().count("task ended") for worker in workers],
            "small_task_seconds": {"alone": idle_seconds, "in_the_flood": contended_seconds},
            "flood_calls_left_when_it_ended": remaining_call_count,
        }


async def measure_startup(rounds=5):
    """From `perdure run` to its first model call, with a new home and its own Temporal server; and an idle worker."""
    async with start_servers() as project:
        call_times = start_model(project)
        seconds = []
        for number in range(rounds):
            isolated_env = {"TEMPORAL_ADDRESS": None, "PERDURE_DATABASE_URL": None, "PERDURE_HOME": f"home{number}"}
            start_time = time.monotonic()
            assert (
                command_result := await project.run_command("run", "Hello!", "--app", "app.py", **isolated_env)
            ).exit_code == 0, command_result.stderr
            seconds.append(round(call_times[-1] - start_time, 1))
        worker = await project.start_worker()
        await count_completed(await start_tasks(project, "Step 0 of 3.", 5))
        return {"seconds_to_first_call": seconds, "idle_worker_mb": get_memory_mb(worker)}


async def measure_conversation(turns=500):
    """The last 50 turns of a long conversation, in alternation with turns 26 to 75 of a new one."""
    async with start_servers() as project:
        sizes = []

        def generate_reply(request):
            model.requests.clear()
            if request.purpose:
                return "The user asked for many steps, and got them."
            sizes.append(len(json.dumps(request.messages)))
            return "Done." if request.messages[-1]["role"] == "tool" else call("work", step=1, steps=1)

        async def time_turn(name):
            start_time = time.monotonic()
            await (task := await project.client.start(None, "Go on.", user="ann", conversation=name)).result()
            seconds = time.monotonic() - start_time
            await task.settled()
            return seconds, sizes[-1]

        model = project.script_model(generate_reply)
        await project.start_worker(project.write_file(APP))
        for name in ["long"] * (turns - 50) + ["new"] * 25:
            await time_turn(name)
        pairs = [{name: await time_turn(name) for name in ("new", "long")} for _ in range(50)]
    return {
        name: {
            "ms": round(1000 * statistics.median(pair[name][0] for pair in pairs)),
            "prompt_bytes": round(statistics.mean(pair[name][1] for pair in pairs)),
        }
        for name in ("new", "long")
    }


SCENARIOS = {
    "length": measure_length,
    "crowd": measure_concurrency,
    "fleet": measure_fleet,
    "waiting": measure_waiting,
    "ledger": measure_ledger,
    "sharing": measure_fairness,
    "start": measure_startup,
    "conversation": measure_conversation,
}

if __name__ == "__main__":
    name, *sizes = sys.argv[1:] or [""]
    if name not in SCENARIOS or len(sizes) > 1 or not all(size.isdecimal() and int(size) for size in sizes):
        sys.exit("\n".join([__doc__, *(f"  {name:8} {scenario.__doc__}" for name, scenario in SCENARIOS.items())]))
    print(json.dumps(asyncio.run(SCENARIOS[name](*map(int, sizes)))))

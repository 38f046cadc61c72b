"""`plan` against the critical path, beside `react` on the same work: `python benchmarks/plan.py`.

Each graph is seeded and uneven: a step sleeps 0.5 to 1.5 s and needs up to three earlier ones. The model is scripted
and answers at once, so the times are Perdure's and Temporal's, from starting the task to having its result.
`react` is scripted twice: one call a turn, and at its best, with all the calls that are ready in each turn.
"""

import argparse
import asyncio
import json
import logging
import random
import time
from statistics import median

import structlog

from perdure import Agent, Budget, tool
from perdure.strategies import Plan
from perdure.testing import Harness, ScriptedModel, call


@tool(name="work", effect="read")
async def run_step(name: str, seconds: float) -> str:
    """Do one piece of the work."""
    await asyncio.sleep(seconds)
    return name


def make_graph(size, seed):
    """Return a seeded graph: each step's duration and dependencies, by its id."""
    rng = random.Random(f"{size} {seed}")
    graph = {}
    for number in range(size):
        after = rng.sample(list(graph), min(len(graph), rng.choice([0, 1, 1, 2, 3])))
        graph[f"s{number}"] = round(rng.uniform(0.5, 1.5), 2), after
    return graph


def compute_critical_path(graph):
    """Return the duration of the longest path through `graph`."""
    end_times = {}
    for name, (seconds, after) in graph.items():
        end_times[name] = seconds + max((end_times[dependency] for dependency in after), default=0)
    return max(end_times.values())


def generate_reply(request):
    """Return the scripted model's plan, next calls or answer."""
    mode, size, seed = next(line for line in request.text.splitlines() if line.startswith("Run ")).split()[1:]
    graph = make_graph(int(size), int(seed))
    arguments = {name: {"name": name, "seconds": seconds} for name, (seconds, _) in graph.items()}
    if "Plan the work" in request.text:
        steps = [
            {
                "id": step_id,
                "task": step_id,
                "after": graph[step_id][1],
                "tool": "work",
                "arguments": arguments[step_id],
            }
            for step_id in graph
        ]
        return {"steps": steps}
    finished_steps = set(request.results)
    ready_calls = [
        call("work", **arguments[step_id])
        for step_id, (_, after) in graph.items()
        if step_id not in finished_steps and finished_steps >= set(after)
    ]
    return "Done." if mode == "plan" or not ready_calls else ready_calls[:1] if mode == "react" else ready_calls


async def measure_strategies(sizes, seeds):
    """Time each graph with `plan` and with `react`, and print the figures."""
    agents = [
        Agent("plan", strategy=Plan(), tools=[run_step]),
        Agent("react", tools=[run_step], budget=Budget(steps=200)),
    ]
    rows = []
    async with Harness(agents, ScriptedModel(generate_reply)) as harness:

        async def time_task(mode, size, seed):
            start_time = time.monotonic()
            result = await harness.run(f"Run {mode} {size} {seed}", agent=mode.partition("_")[0])
            seconds = time.monotonic() - start_time
            assert (result.status, result.usage.tool_calls) == ("completed", size), result
            ratio = seconds / compute_critical_path(make_graph(size, seed))
            return {"seconds": round(seconds, 2), "ratio": round(ratio, 3), "model_calls": result.usage.steps}

        await time_task("plan", 2, 0)  # the first task also pays for imports and connections
        for size in sizes:
            for seed in seeds:
                row = {
                    "steps": size,
                    "seed": seed,
                    "critical_path": round(compute_critical_path(make_graph(size, seed)), 2),
                }
                rows.append(row | {"plan": await time_task("plan", size, seed)})
                print(rows[-1], flush=True)
        # These mostly sleep, so they run side by side.
        for mode in ("react_batched", "react"):
            for row, measurement in zip(
                rows,
                await asyncio.gather(*(time_task(mode, graph_row["steps"], graph_row["seed"]) for graph_row in rows)),
                strict=True,
            ):
                row[mode] = measurement
    for size in sizes:
        for mode in ("plan", "react_batched", "react"):
            ratios, calls = (
                [row[mode][column] for row in rows if row["steps"] == size] for column in ("ratio", "model_calls")
            )
            print(f"{size} steps, {mode}: median {median(ratios):.2f}, worst {max(ratios):.2f}; {median(calls)} calls")
    print(json.dumps({"worst_plan_ratio": max(row["plan"]["ratio"] for row in rows), "graphs": rows}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--graphs", type=int, default=3, help="how many of each size")
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    asyncio.run(measure_strategies(arguments.sizes, range(arguments.graphs)))

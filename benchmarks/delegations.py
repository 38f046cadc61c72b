"""One supervisor that delegates thousands of times, on the scripted model: python benchmarks/delegations.py [COUNT]"""

import asyncio
import itertools
import json
import sys
import time
from collections import Counter

from perdure import Agent, Budget, logs
from perdure.testing import Harness, ScriptedModel

ASSIGNMENTS_PER_ROUND = 50


async def main(count):
    """Run `count` delegations, and print the figures."""
    round_numbers = itertools.count()
    run_counts = Counter()

    def generate_reply(request):
        system_prompt = request.messages[0]["content"]
        if system_prompt == "Work.":
            run_counts[request.last] += 1
        if "assignments" not in system_prompt:
            return "Done."
        first_index = next(round_numbers) * ASSIGNMENTS_PER_ROUND
        job_indexes = range(first_index, min(count, first_index + ASSIGNMENTS_PER_ROUND))
        return {
            "assignments": [{"id": str(index), "member": "worker", "task": f"Job {index}."} for index in job_indexes]
        }

    lead = Agent("lead", strategy="supervisor", members=[Agent("worker", "Work.")], budget=Budget(steps=10 * count))
    async with Harness(lead, ScriptedModel(generate_reply)) as harness:
        start_time = time.monotonic()
        result = await harness.run("Do all the jobs.")
        seconds = time.monotonic() - start_time
        runs = [run async for run in harness.client.temporal.list_workflows(f"WorkflowId = '{result.task_id}'")]
    figures = {
        "status": result.status,
        "delegations": run_counts.total(),
        "repeated": run_counts.total() - len(run_counts),
        "missing": count - len(run_counts),
        "steps": result.usage.steps,
        "runs": len(runs),
        "most_events_in_a_run": max(run.history_length for run in runs),
        "seconds": round(seconds),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    logs.configure("warning")
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 2000))

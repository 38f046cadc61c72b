"""Run a mixed workload under faults: `python -m benchmarks.chaos [--tasks N] [--faults N] [--seed N]`.

The seed fixes the workload, the faults, and how many tasks have started when each fault is injected. It cannot fix
which instruction a fault interrupts. Prints JSON, and exits with 1 if an oracle found a violation.
"""

import argparse
import asyncio
import json
import sys

from benchmarks.chaos.run import run_benchmark
from perdure import logs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tasks": 1000, "faults": 50, "seed": 1, "workers": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    logs.configure("error")
    report, _ = asyncio.run(run_benchmark(arguments.tasks, arguments.faults, arguments.seed, arguments.workers))
    print(json.dumps(report))
    sys.exit(any(report["violations"].values()))

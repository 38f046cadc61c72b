"""Archives, for every strategy, a finished task and a task that was stopped at each of its model calls.

Run `python -m tests.releases.record_strategies VERSION` once for each release, and never replace an existing archive.
If released.py does not list the version, the working tree is used.
"""

import asyncio
import sys
import tempfile
import threading
from collections import Counter
from datetime import timedelta
from pathlib import Path

from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest

from tests.releases import released, strategies_app
from tests.releases.record import create_archive, open_project
from tests.support.processes import wait_until

AGENT_NAMES = [agent.name for agent in strategies_app.AGENTS]


async def start_tasks(directory, version):
    call_counts = Counter()
    unset_event = threading.Event()

    def generate_reply(request):
        """Block the task `plan-3` from its third model call on. The task `plan-0` is never blocked."""
        call_counts[task_id := strategies_app.TASK_ID_PATTERN.search(request.text)[1]] += 1
        if 0 < int(task_id.partition("-")[2]) <= call_counts[task_id]:
            unset_event.wait()
        return strategies_app.generate_reply(request)

    async def start_task(task_id):
        return await client.start(task_id.partition("-")[0], f"Go, <{task_id}>. I keep bees.", id=task_id, user=task_id)

    async with open_project(directory, f"sqlite:///{directory}/perdure.db", generate_reply, forks=False) as (
        project,
        client,
        _,
    ):
        # With the default retention, the archived server would delete the finished tasks' histories when it starts.
        namespace_config = NamespaceConfig(workflow_execution_retention_ttl=timedelta(days=36_500))
        await project.temporal.workflow_service.update_namespace(
            UpdateNamespaceRequest(namespace="default", config=namespace_config)
        )
        release_env = (
            released.extract_release(version, directory)
            if version in released.COMMITS
            else {"PYTHONPATH": str(released.REPOSITORY)}
        )
        await project.start_worker(strategies_app.__name__, PERDURE_HISTORY_EVENTS=None, **release_env)
        for name in AGENT_NAMES:
            task = await start_task(f"{name}-0")
            assert ((await task.result()).status, await task.settled()) == ("completed", {})
        blocked_calls = {
            f"{name}-{call_number}": call_number
            for name in AGENT_NAMES
            for call_number in range(1, call_counts[f"{name}-0"] + 1)
        }
        for task_id, blocked_call_number in blocked_calls.items():
            await start_task(task_id)
            await wait_until(lambda: call_counts[task_id] >= blocked_call_number)  # noqa: B023 (awaited at once)
        await asyncio.sleep(2)  # let Temporal persist the activity results that the ledger already has
    print({name: call_counts[f"{name}-0"] for name in AGENT_NAMES})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(start_tasks(Path(temporary_directory), sys.argv[1]))
        create_archive(Path(temporary_directory), f"strategies/{sys.argv[1]}")

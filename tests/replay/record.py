"""Store the histories of a test's workflows, for test_replay.py:

    pytest --record-histories tests/workflows -k a_pipeline_stops

Add histories when a workflow gains a code path. Never replace one that a release has recorded.
"""

import asyncio
import base64
import gzip
import json
import re
import tempfile
from pathlib import Path

from perdure.store.schema import tasks

HISTORY_DIRECTORY = Path(__file__).with_name("histories")
_MACHINE_SPECIFIC_FIELDS = ("identity", "stackTrace", "binaryChecksum", "workerVersion")
_TEMPORARY_PATH = re.compile(re.escape(tempfile.gettempdir()).encode() + rb'/[^" ]*')
_VISIBILITY_DELAY_SECONDS = 2  # Temporal's workflow listing is eventually consistent.


def _remove_machine_details(value):
    """Return a copy of a history's JSON `value` without worker identities, stack traces and temporary paths."""
    if isinstance(value, list):
        return [_remove_machine_details(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
        return {**value, "name": "sticky"}
    if "metadata" in value and "data" in value:
        payload = _TEMPORARY_PATH.sub(b"file", base64.b64decode(value["data"]))
        return {**value, "data": base64.b64encode(payload).decode()}
    return {key: _remove_machine_details(item) for key, item in value.items() if key not in _MACHINE_SPECIFIC_FIELDS}


async def _fetch_runs(client):
    runs = []
    async for run in client.temporal.list_workflows(f"TaskQueue = '{client.task_queue}'"):
        if run.workflow_type.startswith("Agent"):
            history = await client.temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
            history_json = _remove_machine_details(history.to_json_dict())
            runs.append({"id": run.id, "type": run.workflow_type, "history": history_json})
    return runs


async def _list_strategies(runtime, task_queue):
    records = await runtime.tasks.find_tasks(tasks.c.task_queue == task_queue)
    return sorted({(await runtime.get_task(record.key)).spec.task_settings.strategy for record in records})


async def record_histories(harness, test_name):
    """Write the histories of all workflows on the harness's task queue to a file that is named after `test_name`."""
    await asyncio.sleep(_VISIBILITY_DELAY_SECONDS)
    recording = {
        "strategies": await _list_strategies(harness.plugin.runtime, harness.client.task_queue),
        "runs": await _fetch_runs(harness.client),
    }
    file_stem = re.sub(r"\W+", "_", test_name.removeprefix("test_"))[:100].strip("_")
    HISTORY_DIRECTORY.mkdir(exist_ok=True)
    (HISTORY_DIRECTORY / f"{file_stem}.json.gz").write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))

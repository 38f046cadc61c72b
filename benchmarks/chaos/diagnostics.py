"""Prints the state behind a violation to standard error, since the servers are deleted when a run ends."""

import json
import sys

from perdure.activities.cancellation import describe_pending_activities


async def print_diagnostics(cluster, jobs, violations):
    """Print the ledger's rows for `violations`, and every turn and workflow that has not ended."""
    items = [item for name in ("repeated", "lost", "unrecorded", "wrong_outcome") for item in violations[name]]
    _print_calls(cluster, items)
    for job in jobs:
        if job.id in violations["miscounted"]:
            _print_usage(cluster, job)
    temporal = cluster.project.temporal
    for turn in cluster.execute_sql("SELECT task, state, active_at FROM perdure_turns WHERE state IS NOT NULL"):
        print(*turn, await temporal.get_workflow_handle(turn.task).query("status"), file=sys.stderr)
    async for execution in temporal.list_workflows("ExecutionStatus = 'Running'"):
        history = await temporal.get_workflow_handle(execution.id).fetch_history()
        activities = await describe_pending_activities(temporal, execution.id)
        print(execution.id, activities, *history.events[-6:], file=sys.stderr)


def _print_calls(cluster, items):
    rows = cluster.execute_sql(
        "SELECT input, name, kind, path, status, attempts, version, decided_by, output, started_at, ended_at "
        "FROM perdure_actions WHERE kind IN ('tool', 'human') ORDER BY started_at"
    )
    for row in rows:
        if any(json.dumps(item) in row.input for item in items):
            print(*row, file=sys.stderr)


def _print_usage(cluster, job):
    print(job.id, job.result["usage"], file=sys.stderr)
    rows = cluster.execute_sql(
        "SELECT t.id, kind, path, a.status, a.input_tokens, a.output_tokens, a.started_at, a.ended_at "
        "FROM perdure_actions a JOIN perdure_tasks t ON t.key = a.task "
        f"WHERE t.root_id = '{job.id}' AND kind IN ('model', 'tool') ORDER BY 1, a.started_at"
    )
    for row in rows:
        print(*row, file=sys.stderr)

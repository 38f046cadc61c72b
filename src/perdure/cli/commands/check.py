"""`perdure check`."""

from perdure.app.loading.loader import load_app
from perdure.cli import event_loop
from perdure.cli.options import AsJson, Flag
from perdure.cli.render import terminal
from perdure.cli.render.terminal import print_json, print_line
from perdure.client.check import report
from perdure.client.check.report import CheckReport
from perdure.core.utils.clock import format_local_time

_MAX_LISTED_TASKS = 20


def check_deployment(app: str, /, *, task_queue: str | None = None, strict: Flag = False, json: AsJson = False) -> int:
    """Compare an app with its last deployment, and list the tasks in flight that it would break.

    Exits with 1 if a task would break, or if a tool has an incompatible change without a new major version.

    Args:
        app: A file or module with agents.
        task_queue: The queue that it is deployed to; by default PERDURE_TASK_QUEUE, or perdure.
        strict: Also fail for a minor change without a new version, and for an unclear description.
    """
    with terminal.reserve_stdout(json):
        check_report = event_loop.run_command(report.create_report(load_app(app), task_queue, strict=strict))
    if json:
        print_json(check_report)
    else:
        _print_report(check_report)
    return 0 if check_report.ok else 1


def _print_report(report: CheckReport) -> None:
    if report.deployed_at:
        deployment_text = f"the deployment to {report.task_queue} of {format_local_time(report.deployed_at)}"
        print_line((f"{'Changes' if report.changes else 'No changes'} since {deployment_text}", "bold"))
    else:
        print_line(f"Nothing to compare with: no deployment to {report.task_queue} is recorded in {report.database}.")
    for change in report.changes:
        name = ".".join(filter(None, [change.agent, change.tool]))
        print_line(
            "  ", (change.level, "red" if change.level == "major" else "dim"), f"  {name}: {'; '.join(change.details)}"
        )
        if change.version_fault:
            print_line((f"         {change.version_fault}", "yellow"))
    if report.in_flight:
        print_line((f"Tasks in flight that would break: {len(report.broken)} of {report.in_flight}", "bold"))
    for task in report.broken[:_MAX_LISTED_TASKS]:
        print_line(f"  {task.task_id} ({task.agent})")
        for reason in task.reasons:
            print_line(f"    {reason}")
    if unlisted_tasks := report.broken[_MAX_LISTED_TASKS:]:
        print_line(f"  and {len(unlisted_tasks)} more, which --json lists")
    if report.advice:
        print_line(("Descriptions", "bold"))
    for advice in report.advice:
        print_line(f"  {advice.agent}.{advice.tool}: {advice.text}")
    if not report.ok:
        print_line(("The check failed.", "bold red"))
    elif report.deployed_at or report.in_flight:
        print_line(("The check passed.", "green"))
    else:
        print_line(("Nothing was compared. If the app is deployed, set the workers' PERDURE_DATABASE_URL.", "yellow"))

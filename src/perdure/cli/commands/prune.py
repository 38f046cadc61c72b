"""`perdure prune`."""

from perdure.cli import event_loop
from perdure.cli.options import AsJson, Flag
from perdure.cli.render.terminal import create_throttled_printer, print_json, print_line
from perdure.cli.servers import connect_or_start_temporal
from perdure.client import retention
from perdure.core.errors import PerdureError
from perdure.core.settings import MAX_RETENTION_DAYS, Settings
from perdure.store.database import Database


def prune_tasks(
    *, days: float | None = None, abandoned: Flag = False, dry_run: Flag = False, json: AsJson = False
) -> None:
    """Remove for good the tasks that ended longer ago than the retention period, with their ledgers and turns.

    Args:
        days: The period; by default PERDURE_RETENTION_DAYS.
        abandoned: Also remove old tasks that never ended and that this Temporal server does not know.
        dry_run: Only count.
    """
    event_loop.run_command(_prune_tasks(days, abandoned, dry_run, json))


async def _prune_tasks(days: float | None, abandoned: bool, dry_run: bool, as_json: bool) -> None:
    settings = Settings.load()
    print_progress = create_throttled_printer()
    if (days := settings.retention_days if days is None else days) is None:
        raise PerdureError("There is no retention period. Give --days, or set PERDURE_RETENTION_DAYS.")
    if not 0 <= days <= MAX_RETENTION_DAYS:
        raise PerdureError(f"--days takes a number from 0 to {MAX_RETENTION_DAYS:,}, not {days:g}.")
    async with Database.open_existing(settings) as database, connect_or_start_temporal(settings) as servers:
        report = await retention.prune_tasks(
            servers.client.temporal,
            database,
            days,
            abandoned=abandoned,
            dry_run=dry_run,
            progress=lambda partial_report: print_progress(f"{partial_report.tasks:,} tasks so far"),
        )
    if as_json:
        return print_json(report)
    files = f", files {report.files:,}" if report.files else ""
    counts = f"tasks {report.tasks:,}, actions {report.actions:,}, turns {report.turns:,}{files}."
    print_line(("Would remove: " if dry_run else "Removed: ", "bold"), counts)
    if report.in_use:
        print_line(("Kept: ", "bold"), f"{report.in_use:,} running, just closed, or needed by a running task.")
    if report.abandoned:
        hint = "If it is the workers' server, remove them with --abandoned."
        print_line(
            ("Kept: ", "bold"), f"{report.abandoned:,} never ended, and not known to this Temporal server. {hint}"
        )
    return None

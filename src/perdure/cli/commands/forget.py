"""`perdure forget`."""

from perdure.cli import event_loop
from perdure.cli.options import AsJson
from perdure.cli.render.terminal import print_json, print_line
from perdure.cli.servers import connect_or_start_temporal
from perdure.core.settings import Settings
from perdure.store.database import Database


def forget_user(user: str, /, *, tenant: str | None = None, json: AsJson = False) -> None:
    """Stop a user's tasks, and remove their memories, conversations, ledger and Temporal histories for good.

    Args:
        user: Whom to forget.
        tenant: In this tenant. Without it, the user of that name who has no tenant.
    """
    event_loop.run_command(_forget_user(user, tenant, json))


async def _forget_user(user: str, tenant: str | None, as_json: bool) -> None:
    settings = Settings.load()
    async with Database.open_existing(settings), connect_or_start_temporal(settings) as servers:
        report = await servers.client.forget(user, tenant=tenant)
    if as_json:
        return print_json(report)
    counts = {name: count for name, count in vars(report).items() if isinstance(count, int) and name != "stopped"}
    if any(counts.values()):
        print_line(("Removed: ", "bold"), ", ".join(f"{name} {count:,}" for name, count in counts.items()), ".")
    else:
        print_line(f"Nothing was kept of {user!r}{f' in the tenant {tenant!r}' if tenant else ''}.")
    if report.stopped:
        print_line(("Stopped: ", "bold"), f"workflows {report.stopped:,}.")
    for call in report.interrupted:
        print_line(("Outcome unknown: ", "yellow"), call)
    print_line(("Not reached:", "bold"))
    for description in report.out_of_reach:
        print_line(f"  {description}")
    return None

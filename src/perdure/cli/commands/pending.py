"""`perdure pending`."""

import shlex
from functools import partial

from perdure.cli import event_loop
from perdure.cli.options import JSON_LIMIT, AsJson, Labels, Limit, parse_labels
from perdure.cli.render.terminal import print_json, print_line
from perdure.client import lists
from perdure.client.lists import ListReader
from perdure.client.pagination import Page, PendingItem
from perdure.client.views import formatting
from perdure.client.views.task_tree import record_stopped_tasks
from perdure.core.payloads.contract import PendingKind
from perdure.core.payloads.names import PART_HIDDEN_NOTICE
from perdure.core.settings import Settings
from perdure.core.utils.clock import format_local_time, get_utc_now
from perdure.store.database import Database
from perdure.store.listings import ListingStore, WaitFilter
from perdure.store.tasks import TaskStore


def list_pending(
    *,
    tenant: str | None = None,
    user: str | None = None,
    agent: str | None = None,
    role: str | None = None,
    kind: PendingKind | None = None,
    label: Labels = None,
    since: str | None = None,
    until: str | None = None,
    limit: Limit | None = None,
    json: AsJson = False,
) -> None:
    """List what tasks wait for, oldest first.

    Args:
        tenant: Only this tenant's.
        user: Only in this user's tasks.
        agent: Only in this agent's tasks.
        role: Only the approvals that need this role.
        kind: Only those of this kind.
        since: Asked after this time: 2026-05-01, 2026-05-01T09:30, or an age such as 90m, 12h or 7d.
        until: Asked before this time.
        limit: At most this many; by default 20, or with --json up to 10,000.
    """
    filters = lists.parse_owner_options(tenant, user) | {"agent": agent, "labels": parse_labels(label)}
    wait_filter = lists.build_wait_filter(role, kind, **filters | {"since": since, "until": until})
    event_loop.run_command(_print_pending(wait_filter, limit or (JSON_LIMIT if json else 20), json))


async def _print_pending(wait_filter: WaitFilter, limit: int, json: bool) -> None:
    settings = Settings.load()
    page = Page[PendingItem]([])
    if Database.exists(settings):
        async with Database.open(settings) as database:
            store = TaskStore(database)
            waits = await ListingStore(database).list_waits(wait_filter, limit)
            await record_stopped_tasks(
                settings, store, list((await store.get_tasks({wait.root for wait in waits})).values())
            )
            page = await lists.collect_pages(
                limit, partial(ListReader(database, masked=True).list_pending, wait_filter)
            )
    if json:
        print_json(page.items)
    for item in () if json else page.items:
        _print_item(item)
    if page.next:
        print_line((f"Only the oldest {limit:,} are listed. Raise --limit for more.", "yellow"), stderr=True)
    elif not (json or page.items):
        print_line("Nothing waits.")


def _print_item(item: PendingItem) -> None:
    details = [f"{name} {value}" for name in ("agent", "user", "tenant") if (value := getattr(item, name))]
    details.append(f"for {formatting.format_duration((get_utc_now() - item.since).total_seconds())}")
    details += [f"until {format_local_time(item.deadline)}"] if item.deadline else []
    print_line((item.task_id, "bold"), f"  {', '.join(details)}")
    for line in formatting.format_request_with_hint(
        item.respond_to, item, masked=item.text.startswith(PART_HIDDEN_NOTICE)
    ):
        print_line("  ", *line)
    if item.reference:
        tenant = ["--tenant", item.tenant] if item.tenant else []
        print_line("    ", shlex.join(["perdure", "complete", item.reference, "RESULT", *tenant]))

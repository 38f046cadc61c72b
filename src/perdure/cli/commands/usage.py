"""`perdure usage` and `perdure quota`. They use the database, and need no worker."""

from perdure.cli import event_loop
from perdure.cli.options import AsJson, Flag, Labels, parse_labels
from perdure.cli.render.terminal import print_json, print_line, print_table
from perdure.client import lists
from perdure.client.lists import ListReader
from perdure.client.views import formatting
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.ownership import OMITTED
from perdure.store.quotas import Period, QuotaStore
from perdure.store.spending import SpendingFilter


def show_usage(
    *,
    by: str | None = None,
    tenant: str | None = None,
    user: str | None = None,
    agent: str | None = None,
    label: Labels = None,
    priority: int | None = None,
    since: str | None = None,
    until: str | None = None,
    json: AsJson = False,
) -> None:
    """Add up the tokens and cost of model and embedding calls.

    Args:
        by: Group by tenant, user, agent, model, priority, day, month, or label:NAME.
        tenant: Only this tenant's.
        user: Only this user's.
        agent: Only those in this agent's tasks.
        priority: Only those in tasks of this priority.
        since: Calls after this time: 2026-05-01, 2026-05-01T09:30, or an age such as 90m, 12h or 7d.
        until: Calls before this time.
    """
    filters = lists.parse_owner_options(tenant, user) | {"agent": agent, "labels": parse_labels(label)}
    event_loop.run_command(
        _print_usage(lists.build_spending_filter(priority, **filters | {"since": since, "until": until}), by, json)
    )


def manage_quotas(
    tenant: str | None = None,
    /,
    *,
    cost_usd: float | None = None,
    tokens: int | None = None,
    per: Period = "month",
    label: Labels = None,
    remove: Flag = False,
    json: AsJson = False,
) -> None:
    """List quotas with what has been spent of each, or set or remove one.

    Args:
        tenant: Whose quotas. To set one for the tasks that have no tenant, give "".
        cost_usd: Set a limit in US dollars.
        tokens: Set a limit in tokens.
        per: The period, in UTC.
        remove: Remove the quota that has this period and these labels.
    """
    has_limit = cost_usd is not None or tokens is not None
    if (has_limit or remove) and (tenant is None or has_limit == remove):
        raise PerdureError("Name a tenant, and give either limits or --remove, as in: perdure quota acme --cost-usd 50")
    change = (per, parse_labels(label) or {}, tokens, cost_usd) if has_limit or remove else None
    event_loop.run_command(_update_and_print_quotas(tenant, change, json))


async def _print_usage(spending_filter: SpendingFilter, by: str | None, json: bool) -> None:
    async with Database.open_existing(Settings.load()) as database:
        total = await ListReader(database).get_usage(spending_filter, by)
    if json:
        return print_json(total)
    return print_table(
        [(by or "").removeprefix("label:").upper(), "STEPS", "INPUT", "CACHED", "OUTPUT", "COST", "UNPRICED CALLS"],
        (
            [
                name,
                *(
                    f"{count:,}"
                    for count in (
                        group_usage.steps,
                        group_usage.input_tokens,
                        group_usage.cached_tokens,
                        group_usage.output_tokens,
                    )
                ),
                *(formatting.format_cost(group_usage.cost_usd), group_usage.unpriced_calls or None),
            ]
            for name, group_usage in [*total.groups.items(), ("In all", total)]
        ),
    )


async def _update_and_print_quotas(
    tenant: str | None, change: tuple[Period, dict[str, str], int | None, float | None] | None, json: bool
) -> None:
    async with (Database.open if change else Database.open_existing)(Settings.load()) as database:
        if change:
            await QuotaStore(database).set_quota(tenant or None, *change)
        quotas = await QuotaStore(database).list_quotas(OMITTED if tenant is None else tenant or None)
    if json:
        return print_json(quotas)
    if not quotas:
        return print_line("No quotas.")
    return print_table(
        ["TENANT", "PER", "LABELS", "TOKENS", "COST"],
        (
            [
                *(quota_status.tenant, quota_status.per, formatting.format_labels(quota_status.labels) or None),
                f"{quota_status.spent_tokens:,}"
                + ("" if quota_status.tokens is None else f" of {quota_status.tokens:,}"),
                formatting.format_cost(quota_status.spent_usd)
                + ("" if quota_status.cost_usd is None else f" of {formatting.format_cost(quota_status.cost_usd)}"),
            ]
            for quota_status in quotas
        ),
    )

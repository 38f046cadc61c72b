"""Lists and totals, by label and priority, from the client and the commands."""

import json
from datetime import timedelta

import pytest

from perdure import Agent, PerdureError, ToolContext, tool
from perdure.core.utils.clock import get_utc_now
from perdure.testing import call
from perdure.worker.telemetry import metrics
from tests.support.at_rest import KEY, build_command_env, dump_database
from tests.support.commands import assert_refused
from tests.support.processes import wait_until
from tests.support.teams import make_agent

BATCH_LABELS = {"job": "night-run"}


async def collect_all_pages(list_page, **filters):
    items = []
    after = None
    while True:
        page = await list_page(limit=2, after=after, **filters)
        items = items + page.items
        after = page.next
        if not after:
            return items


async def list_id_suffixes(list_page, **filters):
    return " ".join(item.task_id[-2:] for item in await collect_all_pages(list_page, **filters))


@pytest.fixture
def context_labels():
    return []


@pytest.fixture
async def harness(start_harness, start_model_server, database_url, context_labels):
    """Three labelled tasks (b0 to b2), four conversation turns (c0 to c3) and three waiting tasks (p0 to p2)."""

    @tool(name="pay", approval=True)
    async def send_payment() -> None: ...

    def record_labels(ctx: ToolContext):
        context_labels.append(ctx.labels)

    team = Agent("team", strategy="pipeline", members=[Agent("clerk", record_labels)])
    model = start_model_server(lambda request: call("pay") if "Pay" in request.last else "Done.").model(price=(1, 1))
    harness = await start_harness(
        [team, make_agent("desk", tools=[send_payment])], model=model, database_url=database_url, encryption_keys=KEY
    )
    queue = harness.client.task_queue
    for index in range(3):
        await harness.run(
            "Go.",
            agent="team",
            id=f"{queue}/b{index}",
            tenant="acme",
            labels=BATCH_LABELS | {"n": str(index)},
            priority=5,
        )
    for suffix, user, name in (("c0", "ann", "x"), ("c1", None, "x"), ("c2", "ann", "y"), ("c3", "ann", "x")):
        await harness.run("Hi.", agent="desk", id=f"{queue}/{suffix}", tenant="acme", user=user, conversation=name)
    for index in range(3):
        await harness.pending(await harness.start("Pay.", agent="desk", id=f"{queue}/p{index}", tenant="zeta"))
    return harness


async def test_labels_reach_the_tool_context_and_are_encrypted_at_rest(harness, context_labels):
    assert context_labels[0] == {"job": "night-run", "n": "0"}
    assert "night-run" not in await dump_database(harness.plugin.runtime.database)


async def test_lists_are_filtered_and_paged(harness):
    client = harness.client
    assert await list_id_suffixes(client.tasks) == "p2 p1 p0 c3 c2 c1 c0 b2 b1 b0"
    assert (
        await list_id_suffixes(client.tasks, labels=BATCH_LABELS)
        == await list_id_suffixes(client.tasks, priority=5)
        == "b2 b1 b0"
    )
    assert (
        await list_id_suffixes(client.tasks, labels=BATCH_LABELS | {"n": "1"}, tenant="acme", agent="team", since="1h")
        == "b1"
    )
    assert await list_id_suffixes(client.tasks, status="waiting") == "p2 p1 p0"
    assert await list_id_suffixes(client.pending) == "p0 p1 p2"
    assert (
        await list_id_suffixes(client.pending, tenant="acme")
        == await list_id_suffixes(client.tasks, until=timedelta(hours=1))
        == ""
    )
    assert [(item.task_id[-2:], item.turns) for item in await collect_all_pages(client.conversations)] == [
        ("c3", 2),
        ("c2", 1),
        ("c1", 1),
    ]
    assert await list_id_suffixes(client.conversations, user="ann", tenant="acme", agent="desk") == "c3 c2"


async def test_usage_is_grouped_and_filtered(harness):
    client = harness.client

    async def get_steps_by_group(by, **filters):
        return {name: usage.steps for name, usage in (await client.usage(by=by, **filters)).groups.items()}

    assert await get_steps_by_group("tenant") == {"acme": 7, "zeta": 3}
    assert await get_steps_by_group("agent") == {"desk": 7, "team": 3}
    assert await get_steps_by_group("label:job") == {"night-run": 3, None: 7}
    assert await get_steps_by_group("priority") == {3: 7, 5: 3}
    assert await get_steps_by_group("user", tenant="acme") == {"ann": 3, None: 4}
    assert max(await get_steps_by_group("day")) <= get_utc_now().date().isoformat()
    assert sum((await get_steps_by_group("month")).values()) == 10
    batch = (await client.tasks(labels=BATCH_LABELS)).items
    assert (await client.usage(labels=BATCH_LABELS)).cost_usd == pytest.approx(
        sum(item.usage.cost_usd for item in batch)
    )


async def test_the_commands_filter_and_group_by_label(harness, run_cli):
    command_result = await run_cli("runs", "--label", "job=night-run", "--json", **build_command_env(harness))
    assert [(item["task_id"][-2:], item["priority"]) for item in json.loads(command_result.stdout)] == [
        ("b2", 5),
        ("b1", 5),
        ("b0", 5),
    ]
    assert "job=night-run" in (await run_cli("runs", **build_command_env(harness))).stdout
    assert "night-run" in (await run_cli("usage", "--by", "label:job", **build_command_env(harness))).stdout
    assert_refused(await run_cli("usage", "--by", "colour", **build_command_env(harness)), "label:NAME")
    assert_refused(await run_cli("runs", "--label", "job", **build_command_env(harness)), "NAME=VALUE")


@pytest.mark.parametrize(
    "filters", [{"after": "nonsense"}, {"limit": 0}, {"tenant": ""}, {"status": "done"}, {"tennant": "acme"}], ids=str
)
async def test_an_invalid_list_filter_is_refused(start_harness, filters):
    harness = await start_harness(Agent("desk"))
    with pytest.raises(PerdureError):
        await harness.client.tasks(**filters)


@pytest.mark.parametrize("options", [{"priority": 9}, {"labels": {"a b": "c"}}, {"labels": {"n": 1}}], ids=str)
async def test_an_invalid_priority_or_label_is_refused(start_harness, options):
    harness = await start_harness(Agent("desk"))
    with pytest.raises(PerdureError, match=r"priority|label"):
        await harness.start("Go.", **options)


async def test_labels_reach_metrics_in_a_bounded_number_of_series(start_harness, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LABEL_VALUES", 2)
    harness = await start_harness(Agent("a"), lambda request: "Done.", health_port=1)
    for index in range(4):
        await harness.run("Go.", labels={"order": str(index)}, priority=4)
    text = (await harness.plugin.telemetry.metrics.render_exposition()).decode()
    lines = [line for line in text.splitlines() if line.startswith('perdure_labelled_tasks_total{label="order"')]
    assert [line.partition('value="')[2] for line in lines] == ['0"} 1.0', '1"} 1.0', 'other"} 2.0']
    assert 'priority="4"' in lines[0]


async def test_an_omitted_owner_filter_matches_all_and_none_matches_no_owner(start_harness, database_url):
    payment_tool = tool(lambda: None, name="pay", approval=True)
    harness = await start_harness(
        Agent("desk", tools=[payment_tool]), lambda request: call("pay"), database_url=database_url
    )
    client = harness.client
    owners = [(None, "ann"), ("acme", "ann"), ("acme", None), (None, None)]
    for tenant, user in owners:
        await harness.pending(await harness.start("Pay.", tenant=tenant, user=user, conversation="c"))
        await client.set_quota(tenant, tokens=10**9)

    async def are_all_listed():
        return len((await client.pending()).items) == len(owners)

    await wait_until(are_all_listed)
    cases = [
        ({}, owners),
        ({"user": "ann"}, owners[:2]),
        ({"tenant": None, "user": "ann"}, [(None, "ann")]),
        ({"tenant": None}, [(None, "ann"), (None, None)]),
        ({"tenant": "acme", "user": None}, [("acme", None)]),
    ]
    for filters, expected in cases:
        for list_items in (client.tasks, client.pending, client.conversations):
            page = await list_items(**filters)
            assert {(item.tenant, item.user) for item in page.items} == set(expected), (list_items, filters)
        assert (await client.usage(**filters)).steps == len(expected), filters
    assert [quota.tenant for quota in await client.quotas()] == [None, "acme"]
    assert [quota.tenant for quota in await client.quotas(None)] == [None]

"""Behaviour behind a connection pooler, during a failover, and with a full disk."""

import asyncio
from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy as sa
import structlog.testing

from perdure import Agent, PerdureError, ToolContext, tool
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.testing import call
from tests.support import servers
from tests.support.processes import wait_until

CREATE_NOTES_TABLE = sa.text("CREATE TABLE perdure_notes (text text)")
INSERT_NOTE = sa.text("INSERT INTO perdure_notes VALUES (:text)")
LARGE_TEXT = "x" * 200_000  # more than the free pages of a small SQLite file hold


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as log_entries:
        yield log_entries


def filter_logs(logs, event):
    return [log_entry for log_entry in logs if log_entry["event"] == event]


@pytest.fixture(params=["sqlite", "postgres"])
def limited_database(request, tmp_path):
    """A database URL, and a context manager that simulates a full disk for that database."""
    if request.param == "postgres":
        postgres = request.getfixturevalue("postgres")
        url = postgres.create_database()
        yield url, lambda: postgres.simulate_full_disk(url)
        return
    page_limits = [2**30]

    def apply_page_limit(connection, *_):
        """SQLite raises a limit that is too low to the file's present size, and then reports a full disk."""
        connection.cursor().execute(f"PRAGMA max_page_count = {page_limits[-1]}")

    @contextmanager
    def simulate_full_disk():
        page_limits.append(1)
        yield
        page_limits.pop()

    sa.event.listen(sa.Pool, "checkout", apply_page_limit)
    yield f"sqlite:///{tmp_path / 'test.db'}", simulate_full_disk
    sa.event.remove(sa.Pool, "checkout", apply_page_limit)


async def test_clients_of_one_pooler_receive_the_results_of_their_own_statements(pgbouncer):
    settings = Settings(database_url=pgbouncer.create_database())
    async with Database.open(settings) as first_database, Database.open(settings) as second_database:
        for number in range(20):
            assert await first_database.execute(sa.text("SELECT 'one', :n"), {"n": number}) == [("one", number)]
            assert await second_database.execute(sa.text("SELECT 'other', :n"), {"n": number}) == [("other", number)]


async def test_two_workers_behind_a_pooler_complete_concurrent_tasks(start_harness, pgbouncer, logs):
    @tool(name="note", effect="transactional")
    async def insert_note(ctx: ToolContext, text: str) -> str:
        await ctx.db.execute(INSERT_NOTE, {"text": text})
        return text

    def generate_reply(request):
        return request.last if request.results else call("note", text=request.last)

    agent = Agent("a", tools=[insert_note])
    url = pgbouncer.create_database()
    goals = [f"job {index:02}" for index in range(16)]
    workers = [await start_harness(agent, generate_reply, database_url=url) for _ in range(2)]
    database = workers[0].plugin.runtime.database
    await database.execute(CREATE_NOTES_TABLE)
    results = await asyncio.gather(*(workers[index % 2].run(goal) for index, goal in enumerate(goals)))
    assert [result.answer for result in results] == goals
    assert sorted(text for (text,) in await database.execute(sa.text("SELECT text FROM perdure_notes"))) == goals
    assert filter_logs(logs, "activity failed") == []


async def test_a_worker_reconnects_after_a_failover_makes_its_sessions_read_only(start_harness, postgres, logs):
    url = postgres.create_database()
    payments = []
    with ExitStack() as failover_stack:

        @tool(name="pay")
        def send_payment() -> str:
            failover_stack.enter_context(postgres.simulate_failover(url))
            payments.append(1)
            return "paid"

        harness = await start_harness(Agent("a", tools=[send_payment]), call("pay"), "Done.", database_url=url)
        task = await harness.start("Pay.")
        for event in ("waiting for the database", "could not renew the lease"):
            await wait_until(
                lambda event=event: any("read-only" in log_entry["error"] for log_entry in filter_logs(logs, event))
            )
    await wait_until(lambda: filter_logs(logs, "the lease is renewed again"), 30)
    assert (await task.result()).answer == "Done."
    assert payments == [1]
    assert harness.model.requests[-1].results == ["paid"]


async def test_a_url_with_several_hosts_connects_to_the_writable_host(postgres):
    primary_url = postgres.url
    with servers.start_postgres() as standby, standby.simulate_failover(standby.url):
        url = primary_url.replace(f"127.0.0.1:{postgres.port}", "")
        url += f"?host=127.0.0.1:{standby.port}&host=127.0.0.1:{postgres.port}"
        async with Database.open(Settings(database_url=url)) as database:
            assert await database.execute(sa.text("SELECT inet_server_port()")) == [(postgres.port,)]


async def test_repeated_lease_renewal_failures_log_one_warning(postgres, logs):
    url = postgres.create_database()
    async with Database.open(Settings(database_url=url)) as database:
        lease = Lease(database, 0.3, 0)
        async with lease.keep_renewed():
            with postgres.simulate_full_disk(url):
                await wait_until(lambda: filter_logs(logs, "could not renew the lease") and not lease.is_fresh)
            await lease.wait_until_fresh()
    [log_entry] = [
        log_entry
        for log_entry in filter_logs(logs, "could not renew the lease")
        if "No space left" in log_entry["error"]
    ]
    assert log_entry["log_level"] == "warning"


@pytest.mark.parametrize("failing_step", ["the model's reply", "a write's result", "a transaction", "an undo"])
async def test_a_full_disk_is_retried_without_losing_or_repeating_a_step(
    start_harness, limited_database, logs, failing_step
):
    url, simulate_full_disk = limited_database
    completed_steps = []

    def count_retry_notices():
        return len(filter_logs(logs, "waiting for the database"))

    with ExitStack() as outage_stack:

        def record_step(step):
            if step == failing_step:
                outage_stack.enter_context(simulate_full_disk())
            completed_steps.append(step)
            return LARGE_TEXT

        @tool(name="pay", undo=lambda result: record_step("an undo"))
        def send_payment() -> str:
            return record_step("a write's result")

        @tool(name="note", effect="transactional")
        async def insert_note(ctx: ToolContext) -> str:
            await ctx.db.execute(INSERT_NOTE, {"text": LARGE_TEXT})
            return "noted"

        async def fill_disk_before_transaction(ctx: ToolContext):
            return "a transaction" not in completed_steps and not record_step("a transaction")

        tools = [send_payment, tool(insert_note, approval=fill_disk_before_transaction)]
        replies = call("pay"), call("note"), lambda _: record_step("the model's reply")
        harness = await start_harness(Agent("a", tools=tools), *replies, database_url=url)
        await harness.plugin.runtime.database.execute(CREATE_NOTES_TABLE)
        task = await harness.start("Pay.")

        async def run_and_undo():
            return await task.result(), await task.undo()

        background_task = asyncio.create_task(run_and_undo())
        await wait_until(lambda: count_retry_notices() or background_task.done())
        assert not background_task.done()
    result, undo_report = await background_task
    assert result.status == "completed"
    assert result.answer == LARGE_TEXT
    assert undo_report.failed == []
    assert undo_report.unknown == []
    assert completed_steps == ["a write's result", "a transaction", "the model's reply", "an undo"]
    assert [(action.status, action.attempts) for action in await harness.actions(task, "tool")] == [
        ("undone", 1),
        ("succeeded", 1),
    ]
    assert await harness.plugin.runtime.database.execute(sa.text("SELECT count(*) FROM perdure_notes")) == [(1,)]
    assert filter_logs(logs, "activity failed") == []


async def test_a_worker_logs_a_warning_for_a_task_from_another_database(start_harness, logs):
    agent = Agent("a", tools=[tool(lambda: "paid", name="pay", approval=True)])
    first_harness = await start_harness(agent, call("pay"))
    task = await first_harness.start("Pay.")
    [pending] = await first_harness.pending(task)
    await first_harness.__aexit__()
    await start_harness(agent, task_queue=first_harness.settings.task_queue)
    await first_harness.client.temporal.get_workflow_handle(task.id).signal(
        "respond", {"id": pending.id, "decision": "approve"}
    )
    [log_entry, *_] = await wait_until(lambda: filter_logs(logs, "a task began in another database"), 30)
    assert log_entry["log_level"] == "warning"
    assert "PERDURE_DATABASE_URL" in log_entry["error"]


async def test_a_full_disk_raises_an_error_when_outages_are_not_retried(postgres):
    url = postgres.create_database()
    async with Database.open(Settings(database_url=url)) as database:
        await database.execute(CREATE_NOTES_TABLE)
        with (
            postgres.simulate_full_disk(url),
            pytest.raises(PerdureError, match=r"No space left.*its disk has free space"),
        ):
            await database.execute(INSERT_NOTE, {"text": "a"})

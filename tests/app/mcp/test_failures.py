"""MCP server failures, and the outcome that each gives a write."""

import asyncio
import json
import logging
import sys

import psutil
import pytest
import structlog

from perdure import MCP, Agent, PerdureError, ToolContext, ToolError
from perdure.app.mcp.errors import RequestNotSentError, ResponseLostError
from perdure.testing import call
from tests.app.mcp.test_toolset import get_tools_by_name
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts

CTX = ToolContext()


async def test_a_server_that_exits_during_a_write_leaves_it_unknown_and_is_started_again(
    server_command, effects_path, start_harness
):
    replies = call("refund", amount=1, then="exit"), call("refund", amount=2), "Done."
    harness = await start_harness(Agent("a", tools=[MCP(server_command)]), *replies)
    task = await harness.start("Go")
    (pending,) = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert "closed the connection" in pending.text
    await task.respond(pending.id, "happened")
    await task.result()
    assert effects_path.read_text().splitlines() == ["refund 1", "refund 2"]


async def test_a_write_restarts_a_server_that_exited_while_idle(server_command, effects_path):
    server = MCP(server_command, roots=["."])
    async with server.connect():
        tools = await get_tools_by_name(server)
        psutil.Process((await tools["about"](CTX))["pid"]).kill()
        assert await tools["refund"](CTX, amount=1) == "refunded"
    assert effects_path.read_text() == "refund 1\n"


async def test_a_frozen_server_is_replaced(server_command, effects_path):
    server = MCP(server_command, roots=["."], effect="read")
    async with server.connect():
        tools = await get_tools_by_name(server)
        frozen_pid = (await tools["about"](CTX))["pid"]
        call_task = asyncio.create_task(tools["refund"](CTX, amount=1, then="freeze"))
        await wait_until(effects_path.read_text)
        call_task.cancel()  # simulates the tool's timeout
        await asyncio.wait([call_task])
        server._connection._connect_timeout = 0.01  # expires at once, also for a replacement server
        with pytest.raises(RequestNotSentError, match="did not answer"):
            await tools["about"](CTX)
        server._connection._connect_timeout = 60
        assert (await tools["about"](CTX))["pid"] != frozen_pid
        await wait_until(lambda: not psutil.pid_exists(frozen_pid))


async def test_a_write_that_times_out_is_unknown_and_not_repeated(http_server, start_harness):
    for seconds in iterate_timeouts():
        agent = Agent("a", tools=[MCP(http_server.url, timeout=seconds)])
        harness = await start_harness(agent, call("refund", amount=1, then="wait"), "Done.")
        (pending,) = await harness.pending(await harness.start("Go"))
        if http_server.effects:
            break
    assert pending.kind == "unknown_outcome"
    assert http_server.effects == ["refund 1"]


async def test_a_disconnect_during_a_write_raises_response_lost_and_a_refused_connection_does_not(http_server):
    server = MCP(http_server.url, tools={"key": {"effect": "idempotent"}})
    async with server.connect():
        tools = await get_tools_by_name(server)
        call_task = asyncio.create_task(tools["refund"](CTX, amount=1, then="wait"))
        await wait_until(lambda: http_server.effects)
        await http_server.stop()
        with pytest.raises(ResponseLostError):
            await call_task
        with pytest.raises(ToolError, match=r"not made.*cannot be reached"):
            await tools["refund"](CTX, amount=2)
        with pytest.raises(RequestNotSentError):  # no ToolError, since an earlier attempt may have reached the server
            await tools["key"](CTX)
        assert "refund" in await get_tools_by_name(server)
        await http_server.start()
        await tools["refund"](CTX, amount=3)
    assert http_server.effects == ["refund 1", "refund 3"]


@pytest.mark.parametrize(
    ("status", "error"), [(401, ToolError), (429, ToolError), (500, ResponseLostError), (504, ResponseLostError)]
)
async def test_only_a_4xx_status_means_that_a_write_had_no_effect(http_server, status, error):
    http_server.refuse["tools/call"] = status
    server = MCP(http_server.url, harmless_errors=True)
    async with server.connect():
        with pytest.raises(error):
            await (await get_tools_by_name(server))["refund"](CTX, amount=1)


async def test_a_write_to_a_tool_removed_without_notification_is_not_sent(http_server):
    server = MCP(http_server.url)
    async with server.connect():
        refund = (await get_tools_by_name(server))["refund"]
        http_server.server.remove_tool("refund")
        with pytest.raises(ToolError, match="no longer exists"):
            await refund(CTX, amount=1)


@pytest.mark.parametrize("options", [{"effect": "read"}, {"harmless_errors": True}, {"harmless_errors": ["get_*"]}])
async def test_an_error_goes_to_the_model_where_it_is_known_to_be_harmless(http_server, options):
    server = MCP(http_server.url, **options)
    async with server.connect():
        with pytest.raises(ToolError, match="No such order"):
            await (await get_tools_by_name(server))["get_order"](CTX, order="none")


async def test_a_write_error_is_an_unknown_outcome_with_secrets_redacted(http_server, start_harness, caplog):
    caplog.set_level(logging.WARNING, "mcp.server")  # the server's own log, which is in this process too
    caplog.set_level(logging.INFO)
    server = MCP(http_server.url, headers={"Authorization": "Bearer hunter22\n"})
    with structlog.testing.capture_logs() as logs:
        harness = await start_harness(Agent("a", tools=[server]), call("refund", amount=1, then="fail"), "Done.")
        task = await harness.start("Go")
        (pending,) = await harness.pending(task)
        await task.respond(pending.id, "happened")
        await task.result()
    assert pending.kind == "unknown_outcome"
    assert http_server.effects == ["refund 1"]
    assert "could not be sent with [secret]" in pending.text
    assert http_server.headers[-1]["authorization"] == "Bearer hunter22"
    history = await harness.client.temporal.get_workflow_handle(task.id).fetch_history()
    stored_bytes = [event.SerializeToString() for event in history.events]
    stored_bytes += [path.read_bytes() for path in harness.settings.home.rglob("*") if path.is_file()]
    stored_bytes += [f"{logs} {caplog.text} {server!r} {json.dumps(harness.model.requests[-1].body)}".encode()]
    assert b"could not be sent" in b"".join(stored_bytes)
    assert b"hunter22" not in b"".join(stored_bytes)


async def test_a_task_waits_for_an_unreachable_server_and_reports_the_cause(http_server, start_harness):
    await http_server.stop()
    harness = await start_harness(Agent("a", tools=[MCP(http_server.url)]), call("refund", amount=1), "Done.")
    task = await harness.start("Go")

    async def get_failure_message():
        description = await harness.client.temporal.get_workflow_handle(task.id).describe()
        return "".join(activity.last_failure.message for activity in description.raw_description.pending_activities)

    assert "cannot be reached" in await wait_until(get_failure_message)
    await http_server.start()
    assert (await task.result()).answer == "Done."
    assert http_server.effects == ["refund 1"]


async def test_a_configuration_error_fails_the_connection_and_names_the_cause(http_server):
    async def get_connect_error(*arguments, **options):
        with pytest.raises(PerdureError) as error_info:
            async with MCP(*arguments, **options).connect():
                pass
        return str(error_info.value)

    assert "cannot be started" in await get_connect_error("no-such-program --flag")
    crash_command = [sys.executable, "-c", "import os; exit('bad key ' + os.environ['K'])"]
    assert "last printed: bad key [secret]" in await get_connect_error(crash_command, env={"K": "hunter22"})
    assert "Check the URL" in await get_connect_error(f"{http_server.url}/wrong")
    http_server.refuse["*"] = 401
    assert "HTTP 401. Check the credentials" in await get_connect_error(http_server.url)


EARLY_SERVER = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "", "version": ""}},
    "tools/list": {"tools": [{"name": "old", "inputSchema": {"type": "object"}}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}), flush=True)
"""


async def test_the_client_falls_back_to_the_older_protocol_if_a_command_exits_on_an_unknown_method():
    server = MCP([sys.executable, "-c", EARLY_SERVER])
    async with server.connect():
        assert list(await get_tools_by_name(server)) == ["old"]


async def test_connecting_to_an_unresponsive_command_times_out():
    server = MCP([sys.executable, "-c", "import sys; sys.stdin.read()"], connect_timeout=0.2)
    async with server.connect():
        with pytest.raises(PerdureError, match="raise connect_timeout"):
            await server.list_tools()

"""The tools, resources and prompts of an MCP server."""

import json
import re
import subprocess
import sys

import psutil
import pytest
from mcp.server import MCPServer, Server
from mcp_types import CallToolResult, ImageContent, ListToolsResult, TextContent, Tool
from temporalio.worker import Replayer

from perdure import MCP, Agent, PerdureError, TaskFailed, ToolContext, tool
from perdure.app.mcp.toolset import _assign_unique_prefixes
from perdure.testing import call
from tests.support.processes import wait_until


async def get_tools_by_name(server):
    return {remote_tool.name: remote_tool for remote_tool in await server.list_tools()}


def create_server(*names, result_prefix=""):
    server = MCPServer("any", log_level="CRITICAL")

    def create_constant_tool(text):
        return lambda: text

    for name in names:
        server.add_tool(create_constant_tool(f"{result_prefix}{name}"), name=name)
    return server


async def test_a_model_uses_tools_resources_and_prompts_over_http(http_server, start_harness):
    calls = [
        call("get_order", order="A1"),
        call("refund", amount=5),
        call("list_resources"),
        call("read_resource", uri="shop://orders/A1"),
        call("list_prompts"),
        call("get_prompt", name="support", arguments={"customer": "Ada"}),
        call("read_resource", uri="shop://nothing"),
    ]
    harness = await start_harness(Agent("a", tools=[MCP(http_server.url)]), calls, "Done.")
    await harness.run("Go")
    order, refund, resources, receipt, prompts, prompt, missing = harness.model.requests[-1].results
    assert json.loads(order) == {"order": "A1", "state": "shipped"}
    assert refund == "refunded"
    assert http_server.effects == ["refund 5"]
    assert [entry.get("uri") or entry["uri_template"] for entry in json.loads(resources)] == [
        "shop://policy",
        "shop://orders/{order}",
    ]
    assert [entry["name"] for entry in json.loads(prompts)[0]["arguments"]] == ["customer", "tone"]
    assert receipt == "Receipt of A1."
    assert prompt == "Be kind to Ada."
    assert json.loads(missing)["error"] == "tool_error"
    assert "shop://policy" in json.loads(missing)["message"]


async def test_a_command_gets_its_roots_and_only_its_own_environment(server_command, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "not for servers")
    server = MCP(server_command, roots=["a b"], cwd=tmp_path, env={"MODE": "production", "API_KEY": "k-123456"})
    async with server.connect():
        process_info = await (await get_tools_by_name(server))["about"](ToolContext())
    assert process_info["roots"] == [(tmp_path / "a b").as_uri()]
    assert process_info["env"]["MODE"] == "production"
    assert process_info["env"]["API_KEY"] == "[secret]"
    assert "WORKER_SECRET" not in process_info["env"]
    assert not psutil.pid_exists(process_info["pid"])


async def test_the_published_time_server_works(start_harness):
    server = MCP([sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"], effect="read")
    convert = call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    harness = await start_harness(
        Agent("a", tools=[server]), [convert, call("get_current_time", timezone="Mars")], "Done."
    )
    await harness.run("Go")
    converted, error_result = harness.model.requests[-1].results
    assert harness.model.requests[0].tools == ["convert_time", "get_current_time"]
    assert "T21:00:00+09:00" in converted
    assert "Mars" in json.loads(error_result)["message"]


async def test_an_older_protocol_server_is_reconnected_after_it_loses_the_session(http_server):
    http_server.refuse["server/discover"] = 400
    server = MCP(http_server.url, roots=["/srv"])
    async with server.connect():
        tools = await get_tools_by_name(server)
        assert (await tools["about"](ToolContext()))["roots"] == ["file:///srv"]
        assert http_server.headers[-1]["mcp-protocol-version"] < "2026"
        await http_server.stop()
        await http_server.start()
        assert await tools["refund"](ToolContext(), amount=1) == "refunded"
    assert http_server.effects == ["refund 1"]


async def test_a_prompt_is_an_agents_instructions(http_server, start_harness):
    server = MCP(http_server.url)
    agents = [
        Agent("a", server.prompt("support", customer=lambda ctx: ctx.user, tone="brief")),
        Agent("b", server.prompt("suport")),
    ]
    harness = await start_harness(agents, "Done.")
    await harness.run("Go", agent="a", user="u17")
    assert "Be brief to u17." in harness.model.requests[0].messages[0]["content"]
    with pytest.raises(TaskFailed, match="prompt 'suport' cannot be read"):
        await harness.run("Go", agent="b")


async def test_a_resource_is_shown_before_the_goal_with_no_tool_call(http_server, start_harness):
    agents = [
        Agent("a", tools=[MCP(http_server.url, include=[], resources=["shop://policy", "shop://orders/7"])]),
        Agent("b", tools=[MCP(http_server.url, resources=["shop://polcy"])]),
    ]
    harness = await start_harness(agents, "Done.")
    await harness.run("Go", agent="a")
    [request] = harness.model.requests
    assert request.tools == []
    assert all(text in request.last for text in ("Refunds within 30 days.", "Receipt of 7."))
    with pytest.raises(TaskFailed, match=r"resource 'shop://polcy' cannot be read.*shop://policy"):
        await harness.run("Go", agent="b")


@pytest.mark.parametrize(
    ("options", "expected_effects"),
    [
        ({}, ["once", "once", "once"]),
        ({"trust_annotations": True}, ["read", "idempotent", "once"]),
        ({"trust_annotations": True, "tools": {"key": {"effect": "once"}}}, ["read", "once", "once"]),
        ({"tools": {"refund": {"effect": "once"}, "*": {"effect": "read"}}}, ["read", "read", "once"]),
    ],
)
async def test_annotations_apply_only_when_trusted_and_never_override_explicit_options(
    http_server, options, expected_effects
):
    server = MCP(http_server.url, include=["get_o*", "key", "refund", "swap"], exclude=["swap"], **options)
    async with server.connect():
        assert [remote_tool.options.effect for remote_tool in await server.list_tools()] == expected_effects


async def test_permissions_approvals_and_validation_come_before_the_server(http_server, start_harness):
    tool_options = {"refund": {"approval": lambda amount: amount > 100}, "swap": {"permission": "admin"}}
    calls = [
        call("swap"),
        call("refund", amount="lots"),
        call("refund", amount=1, tehn="x"),
        call("refund", amount=500),
    ]
    harness = await start_harness(Agent("a", tools=[MCP(http_server.url, tools=tool_options)]), calls, "Done.")
    task = await harness.start("Go")
    (pending,) = await harness.pending(task)
    assert pending.arguments["amount"] == 500
    assert http_server.effects == []
    await task.respond(pending.id, "approve")
    await task.result()
    errors = [json.loads(result)["error"] for result in harness.model.requests[-1].results[:3]]
    assert errors == ["denied", "invalid_arguments", "invalid_arguments"]
    assert http_server.effects == ["refund 500"]


async def test_an_idempotent_call_carries_its_key(http_server):
    server = MCP(http_server.url, effect="idempotent")
    async with server.connect():
        assert await (await get_tools_by_name(server))["key"](ToolContext(idempotency_key="k1")) == "k1"


async def test_a_changed_tool_list_applies_to_new_tasks_and_a_running_task_gets_an_error_and_replays(
    http_server, start_harness
):
    server = MCP(http_server.url, refresh=3600, approval=True)
    harness = await start_harness(
        Agent("a", tools=[server]), call("refund", amount=5), "Sorry.", call("credit"), "Done."
    )
    task = await harness.start("Go")
    (pending,) = await harness.pending(task)
    await (await get_tools_by_name(server))["swap"](ToolContext())

    async def is_credit_listed():
        return "credit" in await get_tools_by_name(server)

    await wait_until(is_credit_listed)
    await task.respond(pending.id, "approve")
    await task.result()
    [renamed] = await harness.pending(second_task := await harness.start("Again"))
    await second_task.respond(renamed.id, "approve")
    await second_task.result()
    _, old_request, new_request, last_request = harness.model.requests
    assert "refund no longer exists" in old_request.results[0]
    assert "credit" not in old_request.tools
    assert "credit" in new_request.tools
    assert "refund" not in new_request.tools
    assert last_request.results == ["credited"]
    assert http_server.effects == []
    history = await harness.client.temporal.get_workflow_handle(task.id).fetch_history()
    await Replayer(workflows=[], plugins=[harness.plugin]).replay_workflow(history)


async def test_a_refresh_detects_a_tool_change_without_a_notification(http_server):
    server = MCP(http_server.url, refresh=1e-6)
    async with server.connect():
        http_server.server.add_tool(lambda: "", name="quiet")
        assert "quiet" in await get_tools_by_name(server)


async def test_invalid_tool_names_are_mapped_to_valid_distinct_and_stable_names(serve_mcp):
    remote_names = ["a.b", "a_b", "a/b", "x" * 127 + "1", "x" * 127 + "2", "größe", "read_result"]
    http_server = await serve_mcp(create_server(*remote_names))
    server = MCP(http_server.url, refresh=1e-6)
    async with server.connect():
        names_before = {
            await remote_tool(ToolContext()): name for name, remote_tool in (await get_tools_by_name(server)).items()
        }
        http_server.server.remove_tool("a_b")
        names_after = {
            await remote_tool(ToolContext()): name for name, remote_tool in (await get_tools_by_name(server)).items()
        }
    assert sorted(names_before) == sorted(remote_names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names_before.values())
    assert names_before.pop("a_b") == "a_b"
    assert names_before["read_result"] == "mcp_read_result"
    assert names_after == names_before


async def test_servers_with_the_same_tool_name_get_distinct_prefixes(serve_mcp, start_harness):
    first_server, second_server, third_server = [
        await serve_mcp(create_server("search", result_prefix=f"{number} ")) for number in "123"
    ]
    servers = [MCP(first_server.url), MCP(second_server.url), MCP(third_server.url, prefix="docs")]
    names = ["mcp_search", "mcp2_search", "docs_search"]
    harness = await start_harness(Agent("a", tools=servers), [call(name) for name in names], "Done.")
    await harness.run("Go")
    assert harness.model.requests[0].tools == names
    assert harness.model.requests[-1].results == ["1 search", "2 search", "3 search"]


async def test_a_server_cannot_take_the_name_of_the_agents_own_tool(serve_mcp):
    _, server = _assign_unique_prefixes(
        [tool(lambda: "", name="search"), MCP((await serve_mcp(create_server("search", "other"))).url)]
    )
    async with server.connect():
        assert list(await get_tools_by_name(server)) == ["other", "mcp_search"]


async def test_pagination_invalid_schemas_and_images_are_handled(serve_mcp):
    schemas = {
        "broken": {"properties": {"a": {"type": "text"}}},
        "odd_default": {"properties": {"a": {"type": "integer", "default": "none"}}},
        "odd_pattern": {"properties": {"a": {"type": "string", "pattern": r"^\p{L}+$"}}},
    }

    async def list_tools(ctx, params):
        index = int((params and params.cursor) or 0)
        name = list(schemas)[index]
        has_next_page = index + 1 < len(schemas)
        listed_tool = Tool(name=name, input_schema={"type": "object", **schemas[name]})
        return ListToolsResult(tools=[listed_tool], next_cursor=str(index + 1) if has_next_page else None)

    async def call_tool(ctx, params):
        return CallToolResult(content=[TextContent(text="See:"), ImageContent(data="AAAA", mime_type="image/png")])

    server = MCP((await serve_mcp(Server("odd", on_list_tools=list_tools, on_call_tool=call_tool))).url)
    async with server.connect():
        default, pattern = await server.list_tools()
        assert default.signature.schema["properties"] == {"a": {"type": "integer"}}
        assert pattern.signature.validate_arguments({"a": "é"}) == {"a": "é"}
        assert [file.media_type for file in (await pattern(ToolContext()))["_files"]] == ["image/png"]


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ("", {}, "server is empty"),
        ("run 'it", {}, "quotes"),
        ("ws://127.0.0.1/mcp", {}, "http://"),
        ("http://127.0.0.1/mcp", {"env": {"A": "hunter22"}}, "env is for a command"),
        ("http://127.0.0.1/mcp", {"headers": {"A": "hunter22\nB: c"}}, "one line"),
        ("run", {"headers": {"A": "hunter22"}}, "headers are for a URL"),
        ("run", {"env": {"A": None}}, "env.A"),
        ("run", {"include": "one"}, "include"),
        ("run", {"effect": "transactional"}, "cannot be transactional"),
        ("run", {"tools": {"a": {"aproval": True}}}, "aproval: unknown field"),
        ("run", {"name": "shop"}, "prefix"),
    ],
)
def test_a_bad_declaration_is_refused_without_its_secrets(server, options, message):
    with pytest.raises(PerdureError, match=message) as error_info:
        MCP(server, **options)
    assert "hunter22" not in str(error_info.value)


@pytest.mark.parametrize(
    ("address", "display_name", "prefix"),
    [
        ("https://u:hunter22@mcp.tickets.example/s/hunter22?k=hunter22", "mcp.tickets.example", "tickets"),
        ("uvx mcp-server-time@1.2 --key hunter22", "mcp-server-time", "time"),
        ("npx -y @scope/server-files /srv", "server-files", "files"),
        ("docker run -i --rm -e KEY=hunter22 --token hunter22 team/crm:2", "crm", "crm"),
        ("python3 -m shop_server hunter22", "shop_server", "shop"),
    ],
)
def test_a_servers_display_name_is_only_its_host_or_program(address, display_name, prefix):
    server, _ = _assign_unique_prefixes([MCP(address), MCP("other")])
    assert repr(server) == f"<MCP {display_name}>"
    assert server._prefix == prefix


def test_declaring_a_server_does_not_import_the_sdk():
    code = "import sys, perdure; perdure.MCP('run'); assert not {'mcp', 'jsonschema'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("key", ["refnud", "shop_refund", "shop_ref*"])
async def test_a_misspelt_or_prefixed_name_does_not_bypass_approval(serve_mcp, key):
    http_server = await serve_mcp(create_server("refund", "track"))
    server = MCP(http_server.url, prefix="shop", tools={key: {"approval": True}})
    with pytest.raises(PerdureError, match="own name is 'refund'"):
        async with server.connect():
            pass
    async with server._connection.keep_open():  # as for a server that was down when the worker started
        assert list(await get_tools_by_name(server)) == []
    configured_server = MCP(
        http_server.url, tools={"refunds": {"approval": True}, "refund": {}, "later": {"approval": True}}
    )
    async with configured_server.connect():
        assert list(await get_tools_by_name(configured_server)) == ["refund"]


@pytest.mark.parametrize("entry", ["refund_order", "refund_*"])
@pytest.mark.parametrize(
    "guard",
    [{"approval": lambda amount: amount > 100}, {"permission": "pay"}, {"effect": "once"}, {"rate": 1}, "exclude"],
    ids=["approval", "permission", "effect", "rate", "exclude"],
)
async def test_only_named_tools_are_offered_while_a_guard_matches_nothing(serve_mcp, entry, guard):
    http_server = await serve_mcp(create_server("refund_order", "track", "greet", "get_order"))
    tools = {"track": {}, "get_*": {"effect": "read"}}
    options = {"tools": tools, "exclude": [entry]} if guard == "exclude" else {"tools": tools | {entry: guard}}
    server = MCP(http_server.url, include=["*", "greet"], refresh=1e-6, **options)
    async with server.connect():
        assert "get_order" in await get_tools_by_name(server)
        http_server.server.remove_tool("refund_order")
        http_server.server.add_tool(lambda: "", name="issue_credit")
        assert list(await get_tools_by_name(server)) == ["greet", "track"]
        http_server.server.remove_tool("issue_credit")
        http_server.server.add_tool(lambda: "", name="refund_order")
        assert "get_order" in await get_tools_by_name(server)


@pytest.mark.parametrize("settings", [{"effect": "read"}, {"description": "Look."}, {"approval": False}, {}])
async def test_an_unmatched_entry_that_guards_nothing_withholds_no_tool(serve_mcp, settings):
    server = MCP((await serve_mcp(create_server("track"))).url, tools={"get_order": settings})
    async with server.connect():
        assert list(await get_tools_by_name(server)) == ["track"]


async def test_a_model_cannot_call_a_renamed_tool(serve_mcp, start_harness):
    http_server = await serve_mcp(create_server("issue_credit"))
    server = MCP(http_server.url, tools={"refund_*": {"approval": True}})
    harness = await start_harness(Agent("desk", tools=[server]), call("issue_credit"), "Sorry.")
    result = await harness.run("Refund it.")
    assert harness.model.requests[0].tools == []
    assert [action.status for action in await harness.actions(result, "tool")] == ["failed"]


def test_an_address_without_a_scheme_is_not_parsed_as_a_command():
    with pytest.raises(PerdureError, match="Put http://"):
        MCP("localhost:8000/mcp")

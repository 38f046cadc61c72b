"""Schemas that providers refuse, and results that have both text and structured content."""

import base64
import json

import pytest
from mcp.server import MCPServer, Server
from mcp_types import (
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    ListToolsResult,
    TextContent,
    Tool,
)

from perdure import MCP, Agent, File, ToolContext, ToolError
from perdure.app.mcp.address import ServerAddress, redact_secrets
from perdure.app.mcp.schema import SchemaSignature
from perdure.app.signature import InvalidArgumentsError
from perdure.testing import call
from tests.support.files import build_image

BY_ID = {"properties": {"id": {"type": "integer"}, "fast": {"type": "boolean", "default": True}}, "required": ["id"]}
BY_NAME = {"properties": {"names": {"type": "array", "items": {"type": "string"}}}, "required": ["names"]}
ONE_OF_SCHEMA = {"oneOf": [{**schema, "additionalProperties": False} for schema in (BY_ID, BY_NAME)]}


def create_server(schemas, result=None):
    async def list_tools(ctx, params):
        tools = [Tool(name=name, input_schema={"type": "object", **schema}) for name, schema in schemas.items()]
        return ListToolsResult(tools=tools)

    async def call_tool(ctx, params):
        return result or CallToolResult(content=[TextContent(text=json.dumps(params.arguments))])

    return Server("odd", on_list_tools=list_tools, on_call_tool=call_tool)


async def test_a_top_level_union_is_flattened_for_the_model_and_still_validated(serve_mcp, start_harness):
    dangling = {"anyOf": [BY_ID, {"properties": {"other": {"$ref": "#/anyOf/0/properties/id"}}}]}
    http_server = await serve_mcp(create_server({"find": ONE_OF_SCHEMA, "dangling": dangling}))
    calls = [call("find", names='["a"]'), call("find", id=1, names=["a"])]
    harness = await start_harness(Agent("a", tools=[MCP(http_server.url, effect="read")]), calls, "Done.")
    await harness.run("Go.")
    [declared] = [declaration["function"] for declaration in harness.model.requests[0].body["tools"]]
    assert not declared["parameters"].keys() & {"anyOf", "oneOf", "allOf", "required"}
    assert declared["parameters"]["properties"].keys() == {"id", "fast", "names"}
    assert "id; or names" in declared["description"]
    valid_result, invalid_result = map(json.loads, harness.model.requests[1].results)
    assert valid_result == {"names": ["a"]}
    assert invalid_result["error"] == "invalid_arguments"


@pytest.mark.parametrize(
    ("schema", "required", "invalid_arguments"),
    [
        ({"anyOf": [BY_ID, BY_NAME]}, None, {}),
        ({"allOf": [BY_ID, BY_NAME]}, ["id", "names"], {"id": 1}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [BY_ID, {"type": "null"}]}}}, ["id"], {"id": "x"}),
        ({"properties": BY_ID["properties"], "anyOf": [{"required": ["id"]}, {"required": ["fast"]}]}, None, {}),
        ({**BY_ID, "not": {"properties": {"id": {"const": 0}}}}, ["id"], {"id": 0}),
    ],
    ids=["anyOf", "allOf", "$ref", "required only", "not"],
)
def test_unsupported_keywords_are_removed_from_the_schemas_top_level(schema, required, invalid_arguments):
    signature = SchemaSignature("", schema)
    assert signature.schema.keys() <= {"type", "properties", "required", "$defs"}
    assert signature.schema["properties"]["id"] == {"type": "integer"}
    assert signature.schema.get("required") == required
    with pytest.raises(InvalidArgumentsError):
        signature.validate_arguments(invalid_arguments)


IMAGE_BLOCK = ImageContent(data="AAAA", mime_type="image/png")


@pytest.mark.parametrize(
    ("blocks", "structured", "expected_result", "expected_restored"),
    [
        (["Only 2 of 5 were sent."], {"id": 7}, {"_text": "Only 2 of 5 were sent.", "id": 7}, {"id": 7}),
        (['{\n "id": 7\n}', "It is late."], {"id": 7}, {"_text": "It is late.", "id": 7}, {"id": 7}),
        (["Page 1 of 3."], {"result": [1]}, {"_text": "Page 1 of 3.", "result": [1]}, [1]),
        ([IMAGE_BLOCK], {}, {"_files": [File("image.png", data=base64.b64decode(IMAGE_BLOCK.data))]}, {}),
        (['{"id": 7}'], {"id": 7}, {"id": 7}, {"id": 7}),
    ],
)
async def test_text_that_differs_from_the_structured_content_is_preserved(
    serve_mcp, blocks, structured, expected_result, expected_restored
):
    content = [TextContent(text=block) if isinstance(block, str) else block for block in blocks]
    http_server = await serve_mcp(
        create_server({"send": {}}, CallToolResult(content=content, structured_content=structured))
    )
    server = MCP(http_server.url)
    async with server.connect():
        [send] = await server.list_tools()
        assert await send(ToolContext()) == expected_result
        assert send.signature.restore_result(expected_result) == expected_restored


async def test_text_that_duplicates_the_structured_content_is_omitted(serve_mcp):
    sdk_server = MCPServer("any", log_level="CRITICAL")

    @sdk_server.tool()
    def list_cities() -> list[str]:
        return ["Oslo", "7"]

    @sdk_server.tool()
    def list_rows() -> list[dict[str, int]]:
        return [{"a": 1}, {"a": 2}]

    @sdk_server.tool()
    def get_flag() -> bool:
        return True

    server = MCP((await serve_mcp(sdk_server)).url)
    async with server.connect():
        results = {remote_tool.name: await remote_tool(ToolContext()) for remote_tool in await server.list_tools()}
    assert results == {"list_cities": ["Oslo", "7"], "list_rows": [{"a": 1}, {"a": 2}], "get_flag": True}


async def test_an_error_keeps_its_structured_content(serve_mcp):
    error_result = CallToolResult(
        content=[TextContent(text="Declined.")], structured_content={"code": 51}, is_error=True
    )
    server = MCP((await serve_mcp(create_server({"pay": {}}, error_result))).url, effect="read")
    async with server.connect():
        with pytest.raises(ToolError, match=r"Declined.*51"):
            await (await server.list_tools())[0](ToolContext())


def test_only_credentials_from_urls_and_options_are_redacted():
    env = {"DATABASE_URL": "postgresql://shop:hunter22@db/shop", "KEYSPACE": "orders", "GIT_AUTHOR_NAME": "Robert"}
    address = ServerAddress("shop --api-key hunter33 --token=hunter44 --key-file public", {}, env, None, [])
    text = "hunter22 hunter33 hunter44 orders Robert public"
    assert (
        redact_secrets(text, address.list_secrets(include_all_values=False))
        == "[secret] [secret] [secret] orders Robert public"
    )


async def test_images_and_binary_resources_become_files_and_a_base64_argument_takes_one(serve_mcp, start_harness):
    encoded = base64.b64encode(build_image()).decode()
    blob = BlobResourceContents(uri="file:///reports/May%20sales.bin", blob=encoded)
    blocks = [
        TextContent(text="Taken."),
        ImageContent(data=encoded, mime_type="image/png"),
        EmbeddedResource(resource=blob),
    ]
    camera = await serve_mcp(create_server({"shoot": {}}, CallToolResult(content=blocks)))
    drive = await serve_mcp(
        create_server({"put": {"properties": {"body": {"type": "string", "contentEncoding": "base64"}}}})
    )
    tools = [MCP(camera.url, effect="read", prefix="camera"), MCP(drive.url, effect="read", prefix="drive")]
    upload_calls = [call("drive_put", body=file) for file in ("image.png", "AAAA", "missing.png")]
    harness = await start_harness(Agent("a", tools=tools), call("camera_shoot"), upload_calls, "Done.")
    output_files = (await harness.run("Go.")).files
    assert [(file.name, (await harness.client.file(file.id)).data) for file in output_files] == [
        ("image.png", build_image()),
        ("May sales.bin", build_image()),
    ]
    camera_result, by_name, literal_result, missing = map(json.loads, harness.model.requests[-1].results)
    assert camera_result["_text"] == "Taken."
    assert by_name == {"body": encoded}
    assert literal_result == {"body": "AAAA"}
    assert "there is no file 'missing.png'" in missing["message"]

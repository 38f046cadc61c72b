"""Starting tasks, errors, limits, outages and mounting."""

import asyncio
import json
import uuid

import pytest
import temporalio.client
from fastapi import FastAPI
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure import Agent, Client, PerdureError, ToolContext, sleep, tool
from perdure.client import connection
from perdure.core.settings import Settings
from perdure.server import backend, create_app
from perdure.testing import call
from tests.support import servers
from tests.support.api_server import AUDIENCE, SECRET, ApiClient, create_token, get_bearer_headers, serve_http
from tests.support.processes import wait_until

PUBLIC_AGENT = Agent("a", public=True)


async def test_a_task_takes_its_identity_from_the_token_and_its_id_is_scoped_to_the_caller(
    start_api_server, database_url
):
    @tool(effect="read", permission="look")
    async def get_identity(ctx: ToolContext) -> list:
        return [ctx.user, ctx.tenant, ctx.context]

    def generate_reply(request):
        return request.results[0] if request.results else call("get_identity")

    agents = [Agent("a", tools=[get_identity], public=True), Agent("private")]
    api_client = await start_api_server(agents, generate_reply, database_url=database_url)
    requested_id = uuid.uuid4().hex
    owner_token = create_token(permissions=["look"], context={"plan": "gold"})
    [task_id] = set(await asyncio.gather(*(api_client.start_task(by=owner_token, id=requested_id) for _ in range(3))))
    other_task_ids = [
        await api_client.start_task(by=token, id=requested_id)
        for token in (create_token("bob"), create_token(tenant="zeta"))
    ]
    assert len({task_id, *other_task_ids}) == 3
    await api_client.read_events(task_id)
    task = (await api_client.get(f"/v1/tasks/{task_id}")).json()
    assert task["status"] == "completed"
    assert json.loads(task["result"]["answer"]) == ["ann", "acme", {"plan": "gold"}]
    assert "gold" not in (await api_client.read_events(other_task_ids[0], create_token("bob")))[-1]["text"]
    repeated_start = await api_client.post("/v1/tasks", {"agent": "a", "goal": "Another.", "id": requested_id})
    assert repeated_start.json() == {"task_id": task_id, "status": "completed"}
    assert [item["task_id"] for item in (await api_client.get("/v1/tasks")).json()["items"]] == [task_id]
    assert (await api_client.get("/v1/agents")).json() == {"items": [{"name": "a", "description": ""}], "next": None}


async def test_an_error_is_json_that_names_the_field(start_api_server):
    api_client = await start_api_server([PUBLIC_AGENT, Agent("private")])
    for body, status, field in [
        ({"agent": "private"}, 404, "agent"),
        ({"goal": " "}, 422, "goal"),
        ({"goal": "x" * 1_000_000}, 422, "goal"),
        ({"goal": None}, 422, "goal"),
        ({"id": "a/b"}, 422, "id"),
        ({"conversation": "\x00"}, 422, "conversation"),
        ({"files": [{"name": "a.txt", "data": "not base64"}]}, 422, "files"),
        *(({name: "x"}, 422, name) for name in ("user", "tenant", "permissions", "context", "budget", "priority")),
    ]:
        response = await api_client.post("/v1/tasks", {"agent": "a", "goal": "Go.", **body})
        assert response.status_code == status, response.text[:300]
        assert response.json()["field"].split(".")[0] == field, response.text[:300]
        assert "private" not in response.text
    for path, field in {"tasks?after=x": "after", "tasks?since=soon": "since", "pending?limit=0": "limit"}.items():
        assert (await api_client.get(f"/v1/{path}")).json()["field"] == field
    malformed_response = await api_client.post("/v1/tasks", content="{", headers={"Content-Type": "application/json"})
    assert malformed_response.status_code == 422
    assert malformed_response.json()["field"] == "body"
    assert (await api_client.get("/v1/nothing")).json() == {"error": "Not Found", "field": None}


async def test_bodies_uploads_and_starts_have_limits_that_replicas_share(start_api_server, monkeypatch):
    async def generate_chunks():
        for _ in range(21):
            yield b" " * 100_000

    api_client = await start_api_server(PUBLIC_AGENT, lambda request: "Hi.", starts_per_minute=3)
    replica = await start_api_server(PUBLIC_AGENT, beside=api_client)
    assert (await api_client.post("/v1/tasks", {"goal": "x" * 2_000_000})).status_code == 413
    chunked = await api_client.post("/v1/tasks", content=generate_chunks())
    assert chunked.status_code == 413
    assert chunked.json()["field"] == "body"
    monkeypatch.setattr("perdure.server.api.MAX_FILE_BYTES", 10)
    assert (await api_client.post("/v1/files", files={"file": ("a.txt", b"x" * 11)})).status_code == 413
    await api_client.start_task()
    await replica.start_task()
    throttled_response = await replica.post("/v1/tasks", {"agent": "a", "goal": "Go."})
    assert throttled_response.status_code == 429
    assert throttled_response.headers["Retry-After"] == "20"
    await api_client.start_task(by=create_token("bob"))


async def test_lists_are_paginated_and_a_conversation_returns_its_messages(start_api_server):
    api_client = await start_api_server(PUBLIC_AGENT, lambda request: request.last.upper())
    for goal in ("one", "two", "three"):
        await api_client.read_events(task_id := await api_client.start_task(goal, conversation="a/b c"))
    first_page = (await api_client.get("/v1/tasks?limit=2")).json()
    second_page = (await api_client.get("/v1/tasks", params={"after": first_page["next"]})).json()
    assert [item["goal"] for item in first_page["items"] + second_page["items"]] == ["three", "two", "one"]
    assert second_page["next"] is None
    [conversation] = (await api_client.get("/v1/conversations")).json()["items"]
    assert conversation["conversation"] == "a/b c"
    assert conversation["turns"] == 3
    messages = (await api_client.get("/v1/conversations/a%2Fb%20c?turns=2")).json()["messages"]
    assert [message["text"] for message in messages] == ["two", "TWO", "three", "THREE"]
    assert (await api_client.post(f"/v1/tasks/{task_id}/feedback", {"score": 0, "text": "Loud."})).is_success
    assert (await api_client.harness.client.tasks(limit=1)).items[0].feedback[0]["by"] == "ann"
    usage = (await api_client.get("/v1/usage?by=user", create_token("oli", "operator"))).json()
    assert usage["groups"]["ann"]["steps"] == usage["steps"] >= 3


async def test_an_outage_of_temporal_or_the_database_returns_503_until_recovery(tmp_path, monkeypatch):
    monkeypatch.setattr(backend.enforce_temporal_timeout.__wrapped__, "__defaults__", (1,))
    temporal_server = servers.TemporalServer(tmp_path)
    start_body = {"agent": "a", "goal": "Go.", "id": "once"}
    with servers.start_postgres() as postgres:
        try:
            await temporal_server.start()
            settings = Settings(home=tmp_path, database_url=postgres.url, auth_secret=SECRET, auth_audience=AUDIENCE)
            client = Client(await temporalio.client.Client.connect(temporal_server.server.address), settings=settings)
            async with serve_http(server := create_app(PUBLIC_AGENT, client=client)) as http:
                api_client = ApiClient(http)
                task_id = await api_client.start_task(**start_body)
                assert (await api_client.get(f"/v1/tasks/{task_id}")).json()["status"] == "running"  # with no worker
                await asyncio.to_thread(postgres.stop)
                responses = [await api_client.get("/v1/tasks"), await api_client.post("/v1/tasks", start_body)]
                await asyncio.to_thread(postgres.start)
                temporal_server.kill()
                responses += [
                    await api_client.post("/v1/tasks", start_body),
                    await api_client.get(f"/v1/tasks/{task_id}/events"),
                ]
                assert [(response.status_code, response.headers["Retry-After"]) for response in responses] == [
                    (503, "5")
                ] * 4
                assert "127.0.0.1" not in str([response.text for response in responses])
                await temporal_server.start()

                async def try_start_task():
                    return (await api_client.post("/v1/tasks", start_body)).json().get("task_id")

                assert await wait_until(try_start_task) == task_id
                await server.state.backend.close()
        finally:
            temporal_server.kill()


async def test_the_app_can_be_mounted_and_cors_allows_only_configured_origins(start_harness):
    harness = await start_harness(PUBLIC_AGENT, "Hi.", auth_secret=SECRET, auth_audience=AUDIENCE)
    cors_settings = harness.settings.model_copy(update={"cors_origins": "https://shop.example/"})
    parent_app = FastAPI()
    apps = [create_app(PUBLIC_AGENT, client=harness.client, settings=settings) for settings in (None, cors_settings)]
    parent_app.mount("/closed", apps[0])
    parent_app.mount("/open", apps[1])
    async with serve_http(parent_app) as http:
        start_reply = (
            await http.post("/closed/v1/tasks", json={"agent": "a", "goal": "Go."}, headers=get_bearer_headers(None))
        ).json()
        assert (
            "Hi."
            in (
                await http.get(f"/closed/v1/tasks/{start_reply['task_id']}/events", headers=get_bearer_headers(None))
            ).text
        )
        assert (await http.get("/closed/v1/tasks")).status_code == 401
        page = await http.get("/closed/signin", params={"token": create_token()}, follow_redirects=True)
        assert page.url.path == "/closed/inbox"
        assert 'href="/closed/runs"' in page.text
        allowed_origins = []
        for mount_path, origin in [("closed", "shop"), ("open", "evil"), ("open", "shop")]:
            preflight_headers = {"Origin": f"https://{origin}.example", "Access-Control-Request-Method": "POST"}
            preflight_headers["Access-Control-Request-Headers"] = "authorization, content-type"
            response = await http.options(f"/{mount_path}/v1/tasks", headers=preflight_headers)
            allowed_origins.append(response.headers.get("Access-Control-Allow-Origin"))
            assert "Access-Control-Allow-Credentials" not in response.headers
        assert allowed_origins == [None, None, "https://shop.example"]
    for app in apps:
        await app.state.backend.close()


@pytest.mark.parametrize(
    ("settings", "error_pattern"),
    [
        ({}, "does not start without authentication"),
        ({"auth_secret": "short"}, "under 32 bytes"),
        ({"auth_issuer": "https://id.example"}, "needs PERDURE_AUTH_AUDIENCE"),
        ({"auth_secret": SECRET, "auth_claims": '{"role": "groups"}'}, "Bad PERDURE_AUTH_CLAIMS"),
        ({"auth_secret": SECRET, "auth_claims": "roles=groups"}, "Bad PERDURE_AUTH_CLAIMS"),
    ],
)
def test_create_app_rejects_invalid_authentication_settings(settings, error_pattern):
    with pytest.raises(PerdureError, match=error_pattern):
        create_app(PUBLIC_AGENT, settings=Settings(**settings))


async def test_an_id_starts_nothing_after_temporal_has_deleted_its_history(start_api_server):
    api_client = await start_api_server(PUBLIC_AGENT, "Once.")
    requested_id = uuid.uuid4().hex
    task_id = await api_client.start_task(id=requested_id)
    await api_client.read_events(task_id)
    temporal = api_client.harness.client.temporal
    execution = WorkflowExecution(workflow_id=task_id)
    await temporal.workflow_service.delete_workflow_execution(
        DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=execution)
    )

    async def is_history_deleted():
        return not await connection.describe_workflow(temporal, task_id)

    await wait_until(is_history_deleted)
    repeated_start = await api_client.post("/v1/tasks", {"agent": "a", "goal": "Go.", "id": requested_id})
    assert repeated_start.json() == {"task_id": task_id, "status": "completed"}
    assert await is_history_deleted()


async def test_an_operator_cancels_one_call_and_a_terminated_tasks_approval_leaves_the_inbox(start_api_server):
    @tool(name="pay", approval=True)
    async def send_payment() -> str:
        return "paid"

    api_client = await start_api_server(
        Agent("a", tools=[sleep, send_payment], public=True), call("sleep", seconds=999), call("pay")
    )
    task = api_client.harness.client.task(await api_client.start_task())
    operator_token = create_token("oli", "operator")

    async def get_sleeping_calls():
        return (status := await task.status()).state == "sleeping" and status.running

    body = {"action": (await wait_until(get_sleeping_calls))[0].id}
    assert [
        (await api_client.post(f"/v1/tasks/{task.id}/cancel", body, token)).status_code
        for token in (None, operator_token)
    ] == [404, 202]
    [pending] = await api_client.harness.pending(task)
    path = f"/v1/tasks/{task.id}/respond"
    assert (await api_client.post(path, {"id": pending.id, "decision": "happened"}, operator_token)).status_code == 422
    await api_client.harness.client.temporal.get_workflow_handle(task.id).terminate()
    assert (await api_client.post(path, {"id": pending.id, "decision": "approve"}, operator_token)).status_code == 409
    assert (await api_client.get("/v1/pending", operator_token)).json()["items"] == []

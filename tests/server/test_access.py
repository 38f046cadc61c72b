"""Every route, crossed with every kind of caller."""

import re

import jwt
import pytest
from pydantic import BaseModel

from perdure import Agent, Approval, Deferred, File, tool
from perdure.core.payloads.contract import Pending
from perdure.server import api, pages
from perdure.server.access import Caller, get_access
from perdure.store.files import FileOwner
from perdure.strategies import Graph
from perdure.testing import call
from tests.support.api_server import AUDIENCE, create_token
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent

TOKENS_BY_CALLER = {
    "owner": create_token("ann"),
    "another user": create_token("bob"),
    "another tenant": create_token("ann", "operator", "finance", "webhook", tenant="zeta"),
    "approver": create_token("kim", "finance"),
    "operator": create_token("oli", "operator"),
    "webhook": create_token("bank", "webhook", "offline_access"),
    "staff": create_token("sue", "operator", "finance", "webhook", tenant="staff"),
    "staff with no role": create_token("ann", tenant="staff"),
}
INVALID_TOKENS = {
    "expired": create_token("ann", "operator", lifetime_seconds=-1),
    "wrong audience": create_token("ann", "operator", audience="another"),
    "wrong key": create_token("ann", "operator", signing_secret="another secret, which is long enough too"),
    "unsigned": jwt.encode({"sub": "ann", "tenant": "acme", "aud": AUDIENCE, "exp": 2**32}, None, "none"),
    "no tenant": create_token("ann", "operator", tenant=None),
    "none": "",
}
USERS = TOKENS_BY_CALLER.keys() - {"webhook"}
VIEWERS = {"owner", "operator", "staff"}
OPERATORS = {"operator", "staff"}
APPROVERS = {"approver", "staff"}


@tool(name="look", effect="read")
async def look_up_item(what: str) -> str:
    return "private-result"


@tool(name="pay", approval=Approval(role="finance", count=9))
async def send_payment(account: str) -> str:
    return "paid"


async def test_every_route_authorizes_only_the_expected_callers(start_api_server):
    def generate_reply(request):
        if "Hello" in request.text:
            return "Hi."
        return call("pay", account="private-argument") if request.results else call("look", what="private-query")

    api_client = await start_api_server(Agent("a", tools=[look_up_item, send_payment], public=True), generate_reply)
    file_id = (await api_client.post("/v1/files", files={"file": ("invoice.txt", b"Pay me.")})).json()["id"]
    waiting_task_id = await api_client.start_task(files=[{"id": file_id}], conversation="c")
    ended_task_id = await api_client.start_task("Hello")
    task = api_client.harness.client.task(waiting_task_id)
    [pending] = await api_client.harness.pending(task)
    await task.respond(pending.id, "approve", by="lee", roles=["finance"], note="private-note")
    await api_client.harness.client.task(ended_task_id).result()

    vote = {"id": pending.id, "decision": "approve"}
    owner_query = "?tenant=acme&user=ann"
    # Maps a request to its body, the authorized callers, and a marker that only their responses contain.
    routes = {
        "GET /v1/agents": (None, USERS, None),
        "POST /v1/tasks": ({"agent": "a", "goal": "Hello"}, USERS, None),
        "POST /v1/files": (None, USERS, None),
        "GET /v1/tasks": (None, VIEWERS, waiting_task_id),
        f"GET /v1/tasks{owner_query}": (None, VIEWERS, waiting_task_id),
        f"GET /v1/tasks/{waiting_task_id}": (None, VIEWERS, None),
        f"GET /v1/tasks/{ended_task_id}/events": (None, VIEWERS, None),
        f"POST /v1/tasks/{waiting_task_id}/respond": (vote, APPROVERS, None),
        f"POST /v1/tasks/{waiting_task_id}/steer": ({"text": "Hurry."}, VIEWERS, None),
        f"POST /v1/tasks/{ended_task_id}/feedback": ({"score": 1}, VIEWERS, None),
        f"POST /v1/tasks/{ended_task_id}/cancel": ({}, VIEWERS, None),
        f"POST /v1/tasks/{ended_task_id}/undo": ({}, OPERATORS, None),
        "GET /v1/pending": (None, APPROVERS, "private-argument"),
        "POST /v1/complete?tenant=acme": ({"reference": "r", "result": 1}, {"webhook", "staff"}, None),
        f"GET /v1/files/{file_id}": (None, VIEWERS | APPROVERS, None),
        "GET /v1/conversations": (None, VIEWERS, waiting_task_id),
        f"GET /v1/conversations/c{owner_query}": (None, VIEWERS, None),
        f"GET /v1/usage{owner_query}": (None, OPERATORS, None),
        "GET /inbox": (None, APPROVERS, "private-argument"),
        f"GET /inbox/{waiting_task_id}/{pending.id}": (None, OPERATORS | APPROVERS, None),
        "GET /runs": (None, VIEWERS, waiting_task_id),
        f"GET /runs/{waiting_task_id}": (None, VIEWERS, None),
        "GET /chat/c": (None, {"owner"}, waiting_task_id),
    }
    public_paths = {"/", "/health", "/static/{name}", "/chat"}
    for route in (route for route in (*api.router.routes, *pages.router.routes) if route.path not in public_paths):
        pattern = f"{min(route.methods)} {re.sub(r'{.*?}', '[^/]+', route.path)}"
        assert any(re.fullmatch(pattern, request.partition("?")[0]) for request in routes), f"{pattern} is not tested"

    text_by_caller = dict.fromkeys(TOKENS_BY_CALLER, "")
    cookies = {
        name: (await api_client.sign_in(caller_token))["Cookie"] for name, caller_token in TOKENS_BY_CALLER.items()
    }
    for name, invalid_token in INVALID_TOKENS.items():
        assert (await api_client.http.get("/signin", params={"token": invalid_token})).status_code == 401
        cookies[name] = f"perdure_session={invalid_token}"
    for request, (body, expected_callers, marker) in routes.items():
        method, path = request.split()
        options = {"files": {"file": ("a.txt", b"a")}} if path == "/v1/files" else {"json": body}
        replies = {}
        for name, token in (TOKENS_BY_CALLER | INVALID_TOKENS).items():
            headers = {"Authorization": f"Bearer {token}"} if "/v1/" in path else {"Cookie": cookies[name]}
            replies[name] = await api_client.http.request(method, path, headers=headers if token else {}, **options)
            text_by_caller[name] = text_by_caller.get(name, "") + replies[name].text
        assert {replies[name].status_code for name in INVALID_TOKENS} == {401 if "/v1/" in path else 303}, request
        # 409 reveals that the task has ended, so it counts as authorized access.
        authorized_callers = {
            name for name in TOKENS_BY_CALLER if replies[name].is_success or replies[name].status_code == 409
        }
        assert {replies[name].status_code for name in TOKENS_BY_CALLER.keys() - authorized_callers} <= {404}, request
        assert {
            name for name in authorized_callers if not marker or marker in replies[name].text
        } == expected_callers, request
    for name in ("owner", "approver", "operator"):
        if name != "approver":
            text_by_caller[name] += str(
                await api_client.read_events(waiting_task_id, TOKENS_BY_CALLER[name], until="pending")
            )
    assert {name for name, text in text_by_caller.items() if "private-" in text} == OPERATORS | APPROVERS
    assert {name for name, text in text_by_caller.items() if "private-note" in text} == OPERATORS


@pytest.mark.parametrize(
    ("roles", "user", "pending", "can_decide"),
    [
        ([], "ann", {"kind": "question"}, True),
        ([], "ann", {"role": "user", "count": 1}, True),
        ([], "ann", {}, False),
        ([], "ann", {"kind": "deferred"}, False),
        ([], "ann", {"kind": "unknown_outcome"}, False),
        (["finance"], "ann", {"role": "finance", "count": 1}, False),
        (["finance"], "kim", {}, False),
        (["operator"], "ann", {}, False),
        (["operator"], "oli", {}, True),
        (["operator"], "oli", {"count": 2}, True),
        (["operator"], "oli", {"kind": "unknown_outcome"}, True),
        (["operator"], "oli", {"role": "finance", "count": 1}, False),
        (["operator"], "oli", {"role": "user", "count": 1}, False),
        (["webhook"], "ann", {"kind": "question"}, False),
    ],
)
def test_the_right_to_decide_depends_on_roles_user_and_request_kind(roles, user, pending, can_decide):
    caller = Caller(user=user, tenant="acme", roles=frozenset(roles), expires_at=0)
    pending_request = Pending(**{"id": "p", "kind": "approval", "text": "?", **pending})
    assert get_access(caller, FileOwner("acme", "ann"), pending_request).can_decide is can_decide
    assert not get_access(caller, FileOwner("zeta", "ann"), pending_request).can_view


async def test_a_claimed_user_role_and_a_machine_token_cannot_approve(start_api_server):
    @tool(approval=lambda role: Approval(role=role))
    async def submit_transfer(role: str) -> Deferred:
        return Deferred(role)

    def generate_reply(request):
        return request.results[0] if request.results else call("submit_transfer", role=request.last)

    api_client = await start_api_server(Agent("a", tools=[submit_transfer], public=True), generate_reply)

    async def send_decision(resource_id, by, decision="approve"):
        [pending] = await api_client.harness.pending(api_client.harness.client.task(resource_id))
        return (
            await api_client.post(f"/v1/tasks/{resource_id}/respond", {"id": pending.id, "decision": decision}, by)
        ).status_code

    user_task_id = await api_client.start_task("user")
    finance_task_id = await api_client.start_task("finance")
    assert [
        await send_decision(user_task_id, token) for token in (create_token("bob", "user"), create_token("ann"))
    ] == [404, 200]
    voter_tokens = (
        create_token("ann", "finance"),
        create_token("cron", "finance", machine=True),
        create_token("kim", "finance"),
    )
    assert [await send_decision(finance_task_id, token) for token in voter_tokens] == [404, 403, 200]

    async def are_both_calls_deferred():
        return len((await api_client.harness.client.pending(kind="deferred")).items) == 2

    await wait_until(are_both_calls_deferred)
    assert await send_decision(user_task_id, create_token("ann"), "complete") == 404
    completion = await api_client.post(
        "/v1/complete", {"reference": "user", "result": "sent"}, create_token("bank", "webhook")
    )
    assert completion.json() == {"status": "recorded"}
    assert (await api_client.read_events(user_task_id))[-1]["text"] == "sent"


async def test_a_file_is_private_to_its_owner_and_is_served_as_an_attachment(start_api_server):
    @tool(effect="read")
    async def draw_chart() -> File:
        return File("chart.svg", "image/svg+xml", b"<svg onload='alert(1)'/>")

    api_client = await start_api_server(Agent("a", tools=[draw_chart], public=True), call("draw_chart"), "Here.")
    upload = await api_client.post("/v1/files", files={"file": ('a"\r\n.html', b"<script>", "text/html")})
    [output_file] = (await api_client.read_events(await api_client.start_task()))[-1]["result"]["files"]
    for resource_id in (upload.json()["id"], output_file["id"]):
        headers = (await api_client.get(f"/v1/files/{resource_id}")).headers
        assert headers["Content-Type"] == "application/octet-stream"
        assert "sandbox" in headers["Content-Security-Policy"]
        assert headers["Content-Disposition"].startswith("attachment")
        assert headers["X-Content-Type-Options"] == "nosniff"
        response = await api_client.post(
            "/v1/tasks", {"agent": "a", "goal": "Read.", "files": [{"id": resource_id}]}, create_token("bob")
        )
        assert response.status_code == 404
        assert response.json()["field"] == "files"


async def test_a_user_gets_the_transfer_targets_text_but_no_member_text_graph_state_or_fork(start_api_server):
    class State(BaseModel):
        score: str = ""
        reply: str = ""

    nodes = {"rate": lambda ctx, state: {"score": "private-state", "reply": "Fine."}}
    graph = Agent("graph", strategy=Graph(state=State, nodes=nodes, edges=[], answer="reply"), public=True)
    coordinator = make_agent("a", tools=[make_agent("risk")], transfers=[make_agent("billing")], public=True)
    script = TeamScript(
        a=lambda request: call("transfer_to_billing") if request.results else call("risk", request="Rate."),
        risk=lambda request: "private-words",
        billing=lambda request: "Billed.",
    )
    api_client = await start_api_server([coordinator, graph], script)
    team_task_id = await api_client.start_task()
    graph_task_id = await api_client.start_task(agent="graph")
    for token, sees_details in ((create_token(), False), (TOKENS_BY_CALLER["operator"], True)):
        texts = [
            event["text"] for event in await api_client.read_events(team_task_id, token) if event["kind"] == "text"
        ]
        assert texts == ["private-words"] * sees_details + ["Billed."]
        assert ("private-state" in str(await api_client.read_events(graph_task_id, token))) is sees_details
    await (fork := await api_client.harness.client.task(team_task_id).fork(1, instructions="Debug.")).result()
    assert (await api_client.get(f"/v1/tasks/{fork.id}")).status_code == 404
    assert fork.id not in (await api_client.get("/v1/tasks")).text


async def test_an_approver_sees_no_other_roles_call_and_no_later_file(start_api_server):
    @tool(approval=Approval(role="hr"))
    async def promote_employee(salary: str) -> File:
        return File("payslip.txt", "text/plain", b"hr-only")

    @tool(name="pay", approval=Approval(role="finance"))
    async def send_payment() -> str:
        return "paid"

    replies = call("look", what="order"), call("promote_employee", salary="hr-only"), call("pay"), "Done."
    api_client = await start_api_server(
        Agent("a", tools=[look_up_item, promote_employee, send_payment], public=True), *replies
    )
    task = api_client.harness.client.task(await api_client.start_task())
    pages = {}
    for role in ("hr", "finance"):
        [pending] = await api_client.harness.pending(task)
        await api_client.post(
            f"/v1/tasks/{task.id}/respond", {"id": pending.id, "decision": "approve"}, create_token(role, role)
        )
        pages[role] = f"/inbox/{task.id}/{pending.id}", await api_client.sign_in(create_token(role, role))
    [file] = (await task.result()).files
    html_by_role = {
        role: (await api_client.http.get(path, headers=cookie)).text for role, (path, cookie) in pages.items()
    }
    assert "private-result" in html_by_role["finance"]
    assert "promote" not in html_by_role["finance"]
    assert "payslip" not in html_by_role["hr"]
    assert (await api_client.get(f"/v1/files/{file.id}", create_token("hr", "hr"))).status_code == 404

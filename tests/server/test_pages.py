"""The inbox, the runs and the chat, in Chromium."""

import pytest
from playwright.async_api import expect

from perdure import Agent, Approval, ToolContext, tool
from perdure.core.payloads.approvals import REASON_TEXTS
from perdure.testing import call
from tests.client.test_events import create_stream_response, gate  # noqa: F401
from tests.support.api_server import create_token
from tests.test_docs import DOCS, find_code_blocks

MARKUP = "<img src=x onerror=alert(1)> ![i](http://127.0.0.1:9/leak) [l](javascript:alert(2)) **bold**"
PHONE = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}


@pytest.fixture
def open_signed_in_page(browse):
    return lambda api_client, token, page="/inbox", **options: browse(
        f"{api_client.url}/signin?token={token}&next={page}", **options
    )


def echo_last_result(request):
    return request.results[-1]


async def fits_viewport(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_two_approvers_vote_and_a_vote_on_stale_arguments_is_refused(start_api_server, open_signed_in_page):
    @tool(name="pay", approval=Approval(role="finance", count=2), wait=3600)
    async def send_payment(ctx: ToolContext, amount: int, account: int, memo: str) -> str:
        return f"{amount} to {account}, by {ctx.approved_by}"

    notified_links = []
    account = 2**64 + 1
    app = Agent(
        "a", tools=[send_payment], public=True, on_pending=lambda ctx, pending: notified_links.append(pending.link)
    )
    api_client = await start_api_server(
        app, call("pay", amount=900, account=account, memo=MARKUP + "\u200b"), echo_last_result
    )
    api_client.harness.settings.server_url = api_client.url
    desktop_page = await open_signed_in_page(api_client, create_token("kim", "finance"))
    phone_page = await open_signed_in_page(api_client, create_token("lee", "finance"), **PHONE)
    await expect(desktop_page.get_by_text("All clear")).to_be_visible()
    file = (await api_client.post("/v1/files", files={"file": ("invoice.txt", b"Total: 900")})).json()
    task_id = await api_client.start_task("Pay this.", files=[{"id": file["id"]}])
    await desktop_page.get_by_role("link", name="Approve pay").click()
    for expected_text in (MARKUP + "\\u200b", str(account), "Total: 900", "0 of 2 so far"):
        await expect(desktop_page.locator("main")).to_contain_text(expected_text)
    await phone_page.goto(notified_links[0])
    assert phone_page.url == desktop_page.url
    assert await fits_viewport(phone_page)
    await phone_page.click("#approve")

    await desktop_page.click("#edit")
    await desktop_page.fill("[data-argument=amount]", '"many"')
    await desktop_page.click("#editing .primary")
    await expect(desktop_page.locator("#editing [data-fault]")).to_contain_text("valid integer")
    await desktop_page.fill("[data-argument=amount]", "800")
    await desktop_page.click("#editing .primary")
    await expect(desktop_page.locator("#outcome")).to_contain_text("You changed the arguments")

    await phone_page.click("#approving .primary")
    await expect(phone_page.locator("#approving [data-fault]")).to_contain_text("kim has changed the arguments")
    await phone_page.keyboard.press("Escape")
    await phone_page.get_by_role("link", name="See what waits now").click()
    await expect(phone_page.locator("#votes")).to_contain_text("1 of 2 so far: kim")
    await phone_page.wait_for_load_state()
    await phone_page.focus("#approve")
    await phone_page.keyboard.press("Enter")
    await phone_page.keyboard.type("I rang them.")
    await phone_page.keyboard.press("Enter")
    assert (await api_client.read_events(task_id))[-1]["text"].endswith(f"800 to {account}, by ['kim', 'lee']")
    await expect(phone_page.locator("#outcome")).to_contain_text("You approved")


async def test_an_operator_resolves_requests_and_filters_cancels_and_undoes_runs(start_api_server, open_signed_in_page):
    undone_results = []

    @tool(name="send", undo=lambda result: undone_results.append(result))
    async def send_letter() -> str:
        raise ConnectionError("reset")

    @tool(name="delete", approval=True)
    async def delete_record() -> str:
        return "deleted"

    def generate_reply(request):
        return request.results[0] if request.results else call(request.last)

    api_client = await start_api_server(
        Agent("a", tools=[send_letter, delete_record]), generate_reply, temporal_ui_url="http://127.0.0.1:1"
    )
    tasks = []
    for goal in ("send", "delete", "delete"):
        tasks.append(await api_client.harness.start(goal, tenant="acme", user="ann", labels={"job": goal}))
        await api_client.harness.pending(tasks[-1])
    page = await open_signed_in_page(api_client, create_token("oli", "operator"))
    for index, button, text in ((0, "happened", "Sent after all."), (1, "reject", "Keep it.")):
        await page.locator("#waiting li a").first.click()
        await page.click(f"#{button}")
        await page.fill("dialog[open] [name=text]", text)
        await page.locator("dialog[open] button").first.click()
        assert text in (await tasks[index].result()).answer
        await expect(page.locator("#waiting li a")).to_have_count(2 - index)

    await page.get_by_role("link", name="Runs").click()
    await page.fill("[name=since]", "soon")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("soon")
    await page.goto(f"{api_client.url}/runs?label=job%3Ddelete&status=waiting&user=ann&agent=a&since=1d")
    await page.locator("#runs tbody a").click()
    assert tasks[2].id in await page.get_attribute("#web-ui", "href")
    await page.click("#cancel-run")
    assert await tasks[2].is_running()
    await page.get_by_role("button", name="Cancel the run").click()
    await expect(page.locator("h1")).to_contain_text("Cancelled")

    await page.goto(f"{api_client.url}/runs/{tasks[0].id}")
    await page.click("#undo-run")
    await page.get_by_role("button", name="Undo the run").click()
    await expect(page.locator("#undo-run")).to_have_count(0)
    assert undone_results == ["Sent after all."]


@pytest.mark.parametrize(
    ("path_template", "card_selector"),
    [("/inbox/{task_id}/{pending_id}", "section.card"), ("/chat/refunds", "form.card")],
    ids=["inbox", "chat"],
)
async def test_a_page_shows_the_reason_for_an_automatic_approval(
    start_api_server, open_signed_in_page, path_template, card_selector
):
    @tool
    async def issue_refund(order: str) -> str:
        return "refunded"

    # The first repeat gets the recorded result. The second repeat requires an approval.
    repeated_calls = [call("issue_refund", order="A-17")] * 3
    api_client = await start_api_server(Agent("a", tools=[issue_refund], public=True), *repeated_calls)
    task_id = await api_client.start_task(conversation="refunds")
    [pending] = await api_client.harness.pending(api_client.harness.client.task(task_id))

    page = await open_signed_in_page(
        api_client, create_token(), path_template.format(task_id=task_id, pending_id=pending.id)
    )

    reason_notice = page.locator(f"{card_selector} .notice.warning")
    await expect(reason_notice).to_be_visible()
    await expect(reason_notice).to_have_text(REASON_TEXTS["duplicate_write"])


async def test_a_question_is_answered_in_the_inbox(start_api_server, open_signed_in_page):
    api_client = await start_api_server(
        Agent("a", asks=True), call("ask_person", question="Which account?"), echo_last_result
    )
    task = await api_client.harness.start("Pay.", tenant="acme", user="ann")
    page = await open_signed_in_page(api_client, create_token())
    await page.locator("#waiting li a").click()
    await expect(page.locator(".request-text")).to_have_text("Which account?")
    await page.click("#answer")
    await page.get_by_label("Your answer").fill("The savings one.")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#outcome")).to_contain_text("You answered")
    assert (await task.result()).answer == "The savings one."


async def test_the_chat_streams_confirms_records_feedback_and_restores_state_after_a_reload(
    start_api_server,
    open_signed_in_page,
    gate,  # noqa: F811
):
    @tool(approval=Approval(role="user"))
    async def book_seat(seat: str) -> str:
        return "private-result"

    replies = (
        call("book_seat", seat="14C"),
        create_stream_response("Booked. ", gate.hold, MARKUP),
        call("ask_person", question="When?"),
        echo_last_result,
    )
    api_client = await start_api_server(Agent("a", tools=[book_seat], asks=True, public=True), *replies, stream=True)
    page = await open_signed_in_page(api_client, create_token(), "/chat", **PHONE)
    await page.set_input_files("[name=files]", {"name": "ticket.txt", "mimeType": "text/plain", "buffer": b"No. 77"})
    await expect(page.locator("#attached")).to_contain_text("ticket.txt")
    await page.fill("[name=goal]", "Book <b>it</b>.")
    await page.reload()
    await page.press("[name=goal]", "Enter")
    await expect(page.locator("form.card")).to_contain_text("14C")
    await page.get_by_role("button", name="Confirm").click()
    await expect(page.locator("[data-stream]")).to_contain_text("Booked.")
    await page.reload()
    await expect(page.locator("[data-stream]")).to_contain_text("Booked.")
    gate.release()
    await expect(page.locator(".prose strong")).to_have_text("bold")
    assert await page.locator("#turns img, #turns b, #turns [href^=javascript]").count() == 0
    assert await fits_viewport(page)
    assert "No. 77" in api_client.harness.model.requests[0].text
    assert "private-result" not in await page.content()
    await page.get_by_role("button", name="Helpful", exact=True).click()
    await expect(page.locator("[aria-pressed=true]")).to_have_text("Helpful")

    await page.fill("[name=goal]", "And back?")
    await page.get_by_role("button", name="Send").click()
    await page.get_by_label("When?").fill("Friday.")
    await page.get_by_role("button", name="Answer").click()
    await expect(page.locator(".prose").last).to_have_text("Friday.")
    await page.goto(f"{api_client.url}/chat")
    await page.get_by_role("button", name="Conversations").click()
    await page.get_by_role("link", name="And back?").click()
    await expect(page.locator("[data-turn]")).to_have_count(2)
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_text("You are signed out")).to_be_visible()
    assert await page.context.cookies() == []


async def test_a_form_whose_script_did_not_load_keeps_its_text_out_of_the_url(start_api_server, open_signed_in_page):
    api_client = await start_api_server(Agent("a", public=True))
    page = await open_signed_in_page(api_client, create_token(), "/chat")
    requested_urls = []
    await page.route("**/static/chat.js*", lambda route: route.abort())
    await page.reload()
    page.on("request", lambda request: requested_urls.append(request.url))
    await page.fill("[name=goal]", "private")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("[name=goal]")).to_have_value("private")
    assert [url for url in requested_urls if "private" in url] == []


async def test_a_session_cookie_is_valid_only_for_same_origin_requests(start_api_server):
    api_client = await start_api_server(Agent("a", public=True), "Hi.")
    for next_path, expected_location in {
        "/runs?since=1d": "/runs?since=1d",
        "//evil.example": "/inbox",
        "/\\evil": "/inbox",
    }.items():
        sign_in_response = await api_client.http.get(
            "/signin", params={"token": create_token(context={"a": "x" * 6000}), "next": next_path}
        )
        assert sign_in_response.headers["Location"] == expected_location
        assert "HttpOnly" in sign_in_response.headers["Set-Cookie"]
    cross_site_response = await api_client.http.get(
        "/signin", params={"token": create_token("eve")}, headers={"Sec-Fetch-Site": "cross-site"}
    )
    assert "Sign in as someone else?" in cross_site_response.text
    assert "Set-Cookie" not in cross_site_response.headers
    body = {"agent": "a", "goal": "Go."}
    csrf_headers = {"X-Perdure-Page": "1"}
    for headers, status in (({}, 403), (csrf_headers | {"Sec-Fetch-Site": "same-site"}, 403), (csrf_headers, 202)):
        assert (await api_client.http.post("/v1/tasks", json=body, headers=headers)).status_code == status
    policy = (await api_client.http.get("/inbox")).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert "frame-ancestors 'none'" in policy


async def test_the_manuals_fetch_client_follows_a_task_past_its_tokens_expiry(start_api_server, browse, gate):  # noqa: F811
    [client] = find_code_blocks(DOCS / "guides/http.md", "js")
    api_client = await start_api_server(Agent("a", public=True), create_stream_response("One, ", gate.hold, "two."))
    page = await browse(f"{api_client.url}/signed-out")
    task_id = await api_client.start_task()
    issued_tokens = []

    def issue_token():
        if issued_tokens:
            gate.release()
        issued_tokens.append(create_token() if issued_tokens else create_token(lifetime_seconds=10))
        return issued_tokens[-1]

    await page.expose_function("newToken", issue_token)
    read_script = "const texts = []; for await (const event of streamEvents(url, newToken)) texts.push(event.text)"
    texts = await page.evaluate(
        f"async (url) => {{ {client}; {read_script}; return texts }}", f"/v1/tasks/{task_id}/events"
    )
    assert "".join(texts[:-1]) == texts[-1] == "One, two."
    assert len(issued_tokens) > 1

"""A task as Temporal's own Web UI shows it, in headless Chromium."""

import json
import os

import pytest
from playwright.async_api import async_playwright, expect

from perdure.testing import call
from tests.support.browser import launch_browser
from tests.support.refund_desk import desk as desk
from tests.support.refund_desk import refunds as refunds

MARKUP = "1. **b** _i_ a_b_c `c` <img src=x> [l](/x) ![i](/x) http://127.0.0.1/x &amp; $m$"


@pytest.fixture
async def page(temporal):
    async with async_playwright() as playwright:
        browser = await launch_browser(playwright.chromium)
        page = await browser.new_page(base_url=temporal.ui_url, viewport={"width": 1280, "height": 860})
        page.set_default_timeout(60_000)
        await page.route(lambda url: not url.startswith(temporal.ui_url), lambda route: route.abort())
        yield page
        await browser.close()


async def open_workflow_tab(page, harness, task, tab):
    run_id = (await harness.client.temporal.get_workflow_handle(task.id).describe()).run_id
    await page.goto(f"/namespaces/default/workflows/{task.id}/{run_id}/{tab}")


def locate_metadata_panels(page):
    """Return the locators of the summary and the details on the User Metadata tab."""
    return [page.locator("iframe").nth(index).content_frame.locator("main") for index in (0, 1)]


async def submit_response(page, message_type, response):
    await page.get_by_role("button", name="More Actions").click()
    await page.get_by_role("menuitem", name=f"Send {message_type}").click()
    form = page.get_by_role("dialog", name=f"Send {message_type}")
    await form.get_by_role("button", name=f"Select {message_type}").click()
    await page.get_by_role("option", name="respond").click()
    await form.locator(".cm-content").fill(json.dumps(response))
    await form.locator(".cm-content").blur()  # the editor updates the form's value only on blur
    async with page.expect_response(
        lambda http_response: http_response.request.method == "POST" and "/respond" in http_response.url
    ) as response_info:
        await form.get_by_role("button", name="Submit").click()
    assert (await response_info.value).ok


async def test_the_web_ui_displays_a_task_and_accepts_responses(start_harness, desk, refunds, page):
    """Both checks use one browser, because launching it and loading the UI take longer than the checks."""
    await check_task_details_and_approval_by_update(start_harness, desk, refunds, page)
    await check_markup_escaping_and_rejection_by_signal(start_harness, desk, page)


async def check_task_details_and_approval_by_update(start_harness, desk, refunds, page):
    """With SCREENSHOT=docs/images/web-ui.png, this also writes the screenshot for the README."""
    harness = await start_harness(
        desk,
        ["I'll look at the order first.", call("get_order", order_id="ORD-1")],
        ["It arrived broken, so a full refund is due.", call("refund", order_id="ORD-1", amount=140)],
        "I have refunded 140 EUR for the broken teapot.",
        task_queue="support",
    )
    goal = "My teapot from ORD-1 arrived broken. Please refund it."
    task = await harness.start(goal, id="ticket-4821", agent="desk", user="u17")
    [pending] = await harness.pending(task)

    await open_workflow_tab(page, harness, task, "user-metadata")
    summary, details = locate_metadata_panels(page)
    await expect(summary).to_have_text(goal)
    for expected_text in (f"Goal: {goal}", "2 of 10 steps", f"Waiting for a person, id {pending.id}: Approve refund("):
        await expect(details).to_contain_text(expected_text)

    await submit_response(page, "an Update", {"id": pending.id, "decision": "approve", "by": "ana"})
    await task.result()
    assert refunds == [140]

    await open_workflow_tab(page, harness, task, "history")
    for row_text in ("Ask: Approve refund(", "ana decided: approve", "Completed: I have refunded 140 EUR"):
        await expect(
            page.get_by_role("row").filter(has_text="Local Activity").filter(has_text=row_text)
        ).to_be_visible()
    await page.get_by_role("tab", name="Timeline").click()
    for activity_summary in (
        """get_order(order_id="ORD-1") — I'll look at the order first.""",
        """Think (step 2) after get_order(order_id="ORD-1") → ORD-1: a teapot""",
        """refund(order_id="ORD-1", amount=140) — It arrived broken""",
    ):
        await expect(page.get_by_role("button", name=activity_summary).first).to_be_attached()
    if path := os.environ.get("SCREENSHOT"):
        await page.set_viewport_size({"width": 1360, "height": 1200})
        await page.get_by_role("button", name="Descending").click()
        await expect(page.get_by_role("button", name="Ascending")).to_be_visible()
        await page.screenshot(path=path, clip={"x": 210, "y": 105, "width": 1150, "height": 945})


async def check_markup_escaping_and_rejection_by_signal(start_harness, desk, page):
    harness = await start_harness(desk, ["<img src=x>", call("refund", order_id=MARKUP, amount=1)], "No refund.")
    task = await harness.start(MARKUP)
    [pending] = await harness.pending(task)
    await open_workflow_tab(page, harness, task, "user-metadata")
    summary, details = locate_metadata_panels(page)
    await expect(summary).to_have_text(MARKUP)
    assert (await details.inner_text()).count(MARKUP) == 2
    assert await summary.locator(":not(p)").count() == 0
    assert await details.locator(":not(p)").all_inner_texts() == ["Goal:", "Used:", "Now:"]
    await page.get_by_role("tab", name="Event History").click()
    await expect(page.get_by_text("img src=x").first).to_be_visible()
    assert await page.locator("img[src=x], a[href='/x']").count() == 0

    await submit_response(page, "a Signal", {"id": pending.id, "decision": "reject", "text": "Out of warranty."})
    await task.result()
    assert "Out of warranty." in harness.model.requests[1].last

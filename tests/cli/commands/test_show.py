"""`perdure show` in its three forms, and the totals of `runs`."""

import json

import pytest
from playwright.async_api import async_playwright, expect

from perdure import ToolError, tool
from perdure.cli.commands import runs, show
from perdure.core.errors import PerdureError
from perdure.core.utils.clock import parse_time
from perdure.store.listings import TaskFilter
from perdure.testing import ScriptedModel, call
from tests.support.browser import launch_browser
from tests.support.teams import TeamScript, make_agent

MARKUP = '</dd></details><img src=x onerror="document.title=1"><script>document.title=1</script>[bold]{{ 7*7 }}\x1b[2J'
KEY = "sk-" + "a1B2" * 10


@tool(name="look", effect="read")
async def look_up_text(text: str, password: str = "") -> dict[str, str]:
    """Look."""
    if not password:
        raise ToolError("Give the password.")
    return {"found": text, "api_key": KEY}


@tool(name="refund", effect="once", approval=True)
async def issue_refund(amount: int) -> str:
    """Refund."""
    return f"Refunded {amount}."


@pytest.fixture
async def completed_team_task(start_harness, monkeypatch):
    first_reply = [MARKUP, call("look", text="x"), call("look", text=MARKUP, password="hunter2!")]
    script = TeamScript(
        clerk=[first_reply, call("refund", amount=140), f"I used {KEY}."], writer=f"Dear customer, {MARKUP}"
    )
    members = [make_agent("clerk", tools=[look_up_text, issue_refund]), make_agent("writer")]
    with ScriptedModel(script) as server:
        team = make_agent("desk", strategy="pipeline", members=members, masking=False)
        harness = await start_harness(team, model=server.model(price=(3, 15)))
        monkeypatch.setenv("PERDURE_HOME", str(harness.settings.home))
        task = await harness.start(f"My password is hunter2! {MARKUP}", user="<b>u17</b>")
        await task.respond((await harness.pending(task))[0].id, "approve", by="ana")
        yield harness, await task.result()


async def test_every_format_has_the_full_task_tree_with_secrets_redacted(completed_team_task, capsysbinary):
    _, result = completed_team_task
    outputs = {}
    for output_format in ("text", "full", "json", "html"):
        capsysbinary.readouterr()
        await show.print_task_or_conversation(
            result.task_id, output_format == "full", output_format == "json", output_format == "html", None
        )
        outputs[output_format] = output = capsysbinary.readouterr().out.decode()
        assert not [secret for secret in ("hunter2", KEY[:12], "\x1b") if secret in output], output_format
        assert all(
            expected_text in output for expected_text in ("[password]", "[key]", "Give the password.", "ana", "writer")
        ), output_format
    assert json.loads(outputs["json"])["usage"] == vars(result.usage)
    assert "[bold]{{ 7*7 }}\\x1b[2J" in outputs["text"]
    assert (
        f"4 steps, 3 tool calls, {result.usage.input_tokens + result.usage.output_tokens:,} tokens" in outputs["text"]
    )
    assert "completed  [3 steps, 3 tool calls" in outputs["text"]
    with pytest.raises(PerdureError, match=r"Cannot write .*: No such file"):
        await show.print_task_or_conversation(
            result.task_id, False, False, True, completed_team_task[0].settings.home / "no" / "page.html"
        )


async def test_the_html_page_is_self_contained_and_escapes_markup(completed_team_task, tmp_path):
    await show.print_task_or_conversation(
        completed_team_task[1].task_id, False, False, True, file := tmp_path / "task.html"
    )
    async with async_playwright() as playwright:
        browser = await launch_browser(playwright.chromium)
        requested_urls = []
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.on("request", lambda request: requested_urls.append(request.url))
        await page.goto(file.as_uri())
        step = page.locator(".step.think").first
        await expect(step.locator("dl")).to_be_hidden()
        await step.locator("summary").click()
        await expect(step.locator("dl")).to_contain_text(MARKUP.replace("\x1b", "\\x1b"))
        await page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert requested_urls == [file.as_uri()]
        assert await page.title() == completed_team_task[1].task_id
        assert await page.locator("img, script, b").count() == 0
        clerk_box, writer_box = [await bar.bounding_box() for bar in await page.locator(".step.agent .bar").all()]
        assert 2 < clerk_box["width"] <= writer_box["x"] - clerk_box["x"]
        assert writer_box["x"] + writer_box["width"] <= 1280
        await browser.close()


async def test_runs_totals_all_that_match_and_not_only_those_listed(start_harness, monkeypatch, capsys):
    with ScriptedModel(lambda request: "Hello.") as server:
        harness = await start_harness(make_agent("a"), model=server.model(price=(3000, 15_000)))
        results = [await harness.run("Hi.", user=user) for user in ("u1", "u1", "u1", "u2")]
    monkeypatch.setenv("PERDURE_HOME", str(harness.settings.home))
    await runs.print_runs(TaskFilter(user="u1", state="completed", since=parse_time("1h")), limit=2, json=False)
    totals_line = capsys.readouterr().out.splitlines()[-1]
    assert totals_line.startswith("2 listed of 3. In all: 3 steps")
    assert totals_line.endswith(f"${3 * results[0].usage.cost_usd:.4f}")

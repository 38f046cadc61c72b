import pytest
from playwright.async_api import async_playwright

from tests.support.browser import launch_browser


@pytest.fixture
async def browse():
    """Open `url` in a new browser context. A script error, a dialog or a CSP violation fails the test."""
    browser_errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            browser_errors.append(message.text)

    async with async_playwright() as playwright:
        browser = await launch_browser(playwright.chromium)

        async def open_page(url, **options):
            page = await browser.new_page(**{"viewport": {"width": 1280, "height": 860}, **options})
            page.on("pageerror", lambda error: browser_errors.append(error))
            page.on("dialog", lambda dialog: browser_errors.append(dialog.message))
            page.on("console", record_csp_violation)
            await page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
            await page.goto(url)
            return page

        yield open_page
        await browser.close()
    assert browser_errors == []

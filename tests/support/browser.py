"""Headless Chromium."""

import asyncio
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from playwright.async_api import Error, expect

# The headless shell starts with less than a third of the work.
BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
expect.set_options(timeout=60_000)


async def launch_browser(chromium):
    """The browser on PATH, or else Playwright's own, which installs without root. conda-forge has no Chromium."""
    if executable := next(filter(None, map(shutil.which, BROWSERS)), None):
        return await chromium.launch(executable_path=executable)
    with suppress(subprocess.TimeoutExpired):
        install = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
        await asyncio.to_thread(subprocess.run, install, capture_output=True, timeout=100)
    try:
        return await chromium.launch()
    except Error as error:
        pytest.skip(f"No Chromium is on PATH, and Playwright's cannot be fetched or run: {error.message[:200]}")

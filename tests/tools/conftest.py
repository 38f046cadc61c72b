"""Fixtures for the tests of tool calls."""

import pytest


@pytest.fixture
def run_across_deployments(deploy_app):
    """Run a task until it waits for a person, replace its worker, and respond. Return the new harness and the task."""

    async def run_task(old_agent, old_replies, new_agent, new_replies):
        old_harness = await deploy_app(old_agent, *old_replies)
        task = await old_harness.start("Go.")
        [pending] = await old_harness.pending(task)
        new_harness = await deploy_app(new_agent, *new_replies)
        await task.respond(pending.id, "approve" if pending.kind == "approval" else "answer", "Yes.")
        return new_harness, task

    return run_task


@pytest.fixture
def disable_hook_retries(monkeypatch):
    monkeypatch.setattr("perdure.core.hooks.calling._RETRY_DELAYS_SECONDS", ())

"""While BLOCK_CALLS is set, each call blocks at the crash point that its job names, so one SIGKILL stops them all."""

import asyncio
import os
from pathlib import Path

from sqlalchemy import text

from perdure import Agent, ToolContext, tool
from perdure.activities import tools as tool_activities
from perdure.tools import call


def append_line(file_name, line):
    with open(file_name, "a") as file:
        file.write(f"{line}\n")


def read_lines(file_name):
    return Path(file_name).read_text().splitlines() if Path(file_name).exists() else []


async def block_at_crash_point(job, crash_point):
    if os.environ.get("BLOCK_CALLS") and job.endswith(crash_point):
        append_line("blocked", job)
        await asyncio.Event().wait()


async def run_job(job, apply_effect):
    await block_at_crash_point(job, "before the effect")
    await apply_effect()
    await block_at_crash_point(job, "after the effect")
    return f"did {job}"


async def append_effect(job: str):
    return await run_job(job, lambda: asyncio.to_thread(append_line, "effects", job))


async def append_effect_idempotently(ctx: ToolContext, job: str):
    async def call_deduplicating_service():
        if ctx.idempotency_key not in read_lines("keys"):
            append_line("keys", ctx.idempotency_key)
            append_line("effects", job)

    return await run_job(job, call_deduplicating_service)


async def insert_effect(ctx: ToolContext, job: str):
    return await run_job(job, lambda: ctx.db.execute(text("INSERT INTO effects VALUES (:job)"), {"job": job}))


def find_effect(job):
    return f"did {job}" if job in read_lines("effects") else None


agent = Agent(
    "a",
    tools=[
        tool(append_effect, name="read", effect="read"),
        tool(append_effect_idempotently, name="idempotent", effect="idempotent"),
        tool(insert_effect, name="transactional", effect="transactional"),
        tool(append_effect, name="once", effect="once"),
        tool(append_effect, name="reconciled", effect="once", reconcile=find_effect),
    ],
)

_original_start_call = call._CallPipeline._start_call
_original_run_tool_call = tool_activities.run_tool_call


async def start_call(self, action, row):
    await block_at_crash_point(action.input["job"], "before the claim")
    return await _original_start_call(self, action, row)


async def run_tool_call(runtime, request, attempt):
    outcome = await _original_run_tool_call(runtime, request, attempt)
    await block_at_crash_point(outcome.text, "after the record")
    return outcome


call._CallPipeline._start_call = start_call
tool_activities.run_tool_call = run_tool_call

"""Requests that schemathesis generates from the OpenAPI document."""

import asyncio
import os
import subprocess
import sys

from perdure import Agent, tool
from perdure.testing import call
from tests.support.api_server import create_token


@tool(approval=True)
async def send_payment(amount: int) -> str:
    return "paid"


async def test_no_request_gets_a_5xx_or_a_reply_that_the_document_lacks(start_api_server, tmp_path, pytestconfig):
    api_client = await start_api_server(
        Agent("a", tools=[send_payment], public=True), lambda request: call("send_payment", amount=1)
    )
    await api_client.read_events(task_id := await api_client.start_task(), until="pending")
    [pending] = (await api_client.get(f"/v1/tasks/{task_id}")).json()["pending"]
    # Half of the requests name things that exist, so that they get past the first checks.
    existing_values = {"path.id": task_id, "body.agent": "a", "body.id": pending["id"]}
    config = [f'[dictionaries.d{index}]\nvalues = ["{value}"]' for index, value in enumerate(existing_values.values())]
    config += [
        "[parameters]",
        *(f'"{name}" = {{ dictionary = "d{index}", probability = 0.5 }}' for index, name in enumerate(existing_values)),
    ]
    (tmp_path / "schemathesis.toml").write_text("\n".join(config))
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{api_client.url}/openapi.json",
        "--seed=1",
        "--max-examples=8",
    ]
    command += ["--phases=fuzzing", "--exclude-path-regex=events$", "--generation-database=none"]
    command += ["--checks=not_a_server_error,status_code_conformance,response_schema_conformance"]
    command += ["-H", f"Authorization: Bearer {create_token('oli', 'operator', 'webhook')}"]
    # Hypothesis caches its Unicode tables in this directory.
    env = os.environ | {"HYPOTHESIS_STORAGE_DIRECTORY": str(pytestconfig.rootpath / ".hypothesis")}
    process = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Tested: 16" in process.stdout, process.stdout + process.stderr

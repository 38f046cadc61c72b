import asyncio
import sys

import pytest


@pytest.fixture
async def start_script():
    """A function that runs Python source in a new process and session, as another terminal would."""
    processes = []

    async def start_process(script, *arguments):
        pipe = asyncio.subprocess.PIPE
        command = [sys.executable, "-u", "-c", script, *map(str, arguments)]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()

"""Tools that users can add to an agent: `sleep` and `python_sandbox()`.

The docstrings of `sleep` and `run_python` are sent to the model as the tool descriptions.
"""

from typing import Annotated

import pydantic_monty as monty
from pydantic import Field

from perdure.app.tool import AnyTool, tool
from perdure.core.errors import PerdureError, ToolError

MAX_SLEEP_SECONDS = 366 * 86_400
_MAX_OUTPUT_BYTES = 1_000_000
_MAX_OUTPUT_CHARS_IN_ERROR = 2000
_STARTUP_TIMEOUT_SECONDS = 10


# A durable workflow timer implements this tool. The body runs only if user code calls the function directly.
@tool(effect="read")
async def sleep(seconds: Annotated[float, Field(gt=0, le=MAX_SLEEP_SECONDS)]) -> str:
    """Wait, and then go on. Use it when something needs time, before you check on it again.

    Args:
        seconds: How long to wait. An hour is 3600, and a day 86400.
    """
    raise ToolError("Only an agent can sleep. In your own code, use asyncio.sleep.")


def python_sandbox(*, seconds: float = 10, memory_mb: int = 256) -> AnyTool:
    """Create the tool `run_python`, which runs model-written code in Monty, an interpreter without host access.

    Args:
        seconds: The time limit for each call.
        memory_mb: The memory limit for each call, in MiB.

    Returns:
        A tool to put in an agent's `tools`.

    Raises:
        PerdureError: If a limit is not a positive number below 1,000,000.
    """
    for name, limit in (("seconds", seconds), ("memory_mb", memory_mb)):
        if not isinstance(limit, int | float) or not 0 < limit < 1e6:
            raise PerdureError(f"python_sandbox({name}={limit!r}) is invalid. Pass a positive number below 1,000,000.")

    # The tool is synchronous, so that the tool thread pool bounds the number of interpreters.
    @tool(effect="read", timeout=2 * seconds + _STARTUP_TIMEOUT_SECONDS, retries=1)
    def run_python(code: str) -> str:
        """Run Python, and get what it prints and its last expression. Use it when you need to calculate.

        It has no files, network or packages, and keeps nothing between calls.

        Args:
            code: The program. It can import math, json, re and datetime.
        """
        return _run_in_monty(code, seconds, memory_mb)

    return run_python


def _run_in_monty(code: str, timeout_seconds: float, memory_mb: int) -> str:
    """Run `code`, and return its printed output followed by the value of its last expression."""
    stdout = monty.CollectString(_MAX_OUTPUT_BYTES)
    limits = monty.ResourceLimits(
        max_feed_duration_secs=timeout_seconds, max_total_sleep_secs=timeout_seconds, max_memory=int(memory_mb * 2**20)
    )
    with monty.Monty(max_processes=1) as pool, pool.checkout(limits=limits) as session:
        try:
            value = session.feed_run(code, print_callback=stdout)
        except monty.MontyError as error:
            message = error.display() if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError) else error
            raise ToolError(f"{stdout.output[-_MAX_OUTPUT_CHARS_IN_ERROR:]}{message}") from None

    output = stdout.output if value is None else stdout.output + repr(value)
    return output or "The program printed nothing. Use print() to see a value."

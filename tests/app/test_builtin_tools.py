import socket

import pytest

from perdure import Agent, PerdureError, ToolError
from perdure.app.builtin_tools import python_sandbox
from perdure.testing import call


async def test_the_sandbox_returns_stdout_and_the_last_value_and_keeps_no_state(start_harness):
    program = "import math, json, re, datetime\nx = math.factorial(20)\nprint('x is')\nx"
    replies = call("run_python", code=program), call("run_python", code="x"), "Done."
    harness = await start_harness(Agent("a", tools=[python_sandbox()]), *replies)
    await harness.run("Calculate.")
    first_result, second_result = harness.model.requests[2].results
    assert first_result == "x is\n2432902008176640000"
    assert "NameError" in second_result
    assert "tool_error" in second_result


@pytest.mark.parametrize(
    ("code", "error_pattern"),
    [
        ("print('so far')\n1 / 0", "(?s)so far.*line 2.*ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("while True: pass", "TimeoutError"),
        ("import time\ntime.sleep(5)", "TimeoutError"),
        ("x = 'x' * 100_000_000", "MemoryError"),
        ("print('x' * 2_000_000)", "MemoryError"),
        ("def f(): f()\nf()", "RecursionError"),
    ],
)
def test_an_exception_or_an_exceeded_limit_raises_tool_error(code, error_pattern):
    with pytest.raises(ToolError, match=error_pattern):
        python_sandbox(seconds=1 if error_pattern == "TimeoutError" else 60, memory_mb=20)(code)


def test_the_sandbox_cannot_access_files_environment_variables_or_the_network(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "s3cret")
    (file := tmp_path / "file").write_text("s3cret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for code in (
            f"open({str(file)!r}).read()",
            f"from pathlib import Path\nPath({str(file)!r}).write_text('changed')",
            "import os\nos.environ['SECRET']",
            f"import socket\nsocket.create_connection({server.getsockname()})",
            "import subprocess",
        ):
            with pytest.raises(ToolError) as error_info:
                python_sandbox()(code)
            assert "s3cret" not in str(error_info.value)
    assert file.read_text() == "s3cret"


def test_a_limit_must_be_positive():
    with pytest.raises(PerdureError, match="seconds=0"):
        python_sandbox(seconds=0)

import json
import logging
import sys

import pytest
import structlog

from perdure import logs
from perdure.core.logging import log
from perdure.testing import ScriptedModel, call

KEY = "sk-live0123456789abcdefghijklmn"

APP = '''
import logging, os, sys, structlog
from perdure import Agent, tool

@tool(effect="read", retries=0)
def look() -> str:
    """Look."""
    logging.getLogger("shop").warning("connecting with %s", os.environ["SHOP_API_KEY"])
    structlog.get_logger().info("looked", headers={"X-Auth-Token": "abc"}, link=ValueError("db://u:hunter2@h"))
    only_if_needed = "opentelemetry.sdk.trace", "prometheus_client", "qdrant_client", "pypdf", "onnxruntime"
    loaded = [name for name in only_if_needed if name in sys.modules]
    raise RuntimeError(f"loaded {loaded} for password={'open' + 'sesame1'}")

agent = Agent("a", tools=[look])
'''


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.cold_start
async def test_a_run_logs_its_ids_without_secrets_and_sends_its_spans_before_it_exits(project, receiver, traced):
    with ScriptedModel(call("look"), "Seen.") as model:
        env = {**model.env, "PERDURE_LOG_LEVEL": "info", "SHOP_API_KEY": "plain-looking-value"}
        if traced:
            env |= {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url}/in", "OTEL_SERVICE_NAME": "shop"}
            env |= {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=7", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        result = await project.run_command("run", "Look.", "--app", project.write_file(APP), "--json", **env)
    lines = [line for line in result.stderr.splitlines() if line.startswith("{") and "worker shutdown" not in line]
    events = {line["event"]: line for line in map(json.loads, lines)}
    assert list(events) == ["task began", "connecting with [key]", "looked", "tool call failed", "task ended"]
    [(task_id, trace_id)] = {(line["task_id"], line["trace_id"]) for line in events.values()}
    assert task_id == json.loads(result.stdout)["task_id"]
    assert (events["looked"]["headers"], "hunter2" in result.stderr) == ({"X-Auth-Token": "[key]"}, False)
    expected_modules = ["opentelemetry.sdk.trace"] * traced
    assert events["tool call failed"]["exception"].endswith(
        f"RuntimeError: loaded {expected_modules} for password=[password]"
    )
    assert [(span.trace_id, span.resource["service.name"]) for span in receiver.spans] == [
        (trace_id, "shop")
    ] * 5 * traced
    assert [(path, headers["x-team"]) for path, headers in receiver.requests] == [("/in", "7")] * traced


def test_the_terminal_gets_neither_secrets_nor_escape_codes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(structlog, "configure", lambda **_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda handlers, **_: installed_handlers.extend(handlers))
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr(logs, "_forward_temporal_core", lambda: None)
    installed_handlers = []
    error = ValueError(f"bad {KEY} \x1b[2J")
    logs.configure("info")
    line = {"msg": "got %s", "args": ("\x1b[2J password: hunter22",), "exc_info": (ValueError, error, None)}
    installed_handlers[0].handle(logging.makeLogRecord({**line, "levelname": "ERROR"}))
    terminal_output = capsys.readouterr().err
    assert (
        "got \\x1b[2J password: [password]" in terminal_output and "ValueError: bad [key] \\x1b[2J" in terminal_output
    )


def test_without_structlog_configuration_a_line_is_logged_without_locals_or_secrets(monkeypatch, caplog, capsys):
    monkeypatch.setattr(structlog, "is_configured", lambda: False)
    local_value = "only" + "-a-local"
    try:
        raise ValueError(f"bad {KEY} {len(local_value)}")
    except ValueError:
        log.exception("activity failed", task_id="t1")
    [record] = caplog.records
    assert (record.name, record.levelname, capsys.readouterr().out) == ("perdure", "ERROR", "")
    assert "activity failed task_id='t1'\nTraceback" in caplog.text and "ValueError: bad [key]" in caplog.text
    assert local_value not in caplog.text and KEY not in caplog.text


def test_an_apps_own_structlog_configuration_gets_redacted_lines():
    password = "hunter" + "22"
    with structlog.testing.capture_logs() as lines:
        try:
            raise ValueError(f"The password is {password}")
        except ValueError as error:
            log.warning("tool call failed", error=str(error), exc_info=error)
    [line] = lines
    assert line["error"] == "The password is [password]"
    assert line["exception"].endswith("ValueError: The password is [password]")
    assert password not in str(line)

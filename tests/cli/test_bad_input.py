"""Each mistake gets one line with its cause and remedy, and a failing exit code."""

import asyncio
import socket

import pytest

from perdure.core.settings import Settings
from perdure.testing import Raw
from tests.support.commands import assert_refused
from tests.support.processes import wait_until

APP_IMPORTS = "from perdure import Agent, Budget, tool\n"
AGENT_SOURCE = "desk = Agent(name='desk')\n"


@pytest.fixture
def closed_port():
    """A port that is bound but not listening, so that connections to it are refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


@pytest.mark.parametrize(
    ("source", "expected_texts"),
    [
        ("def broken(:\n", ["app.py, line 2", "SyntaxError"]),
        ("import no_such_package\n", ["app.py, line 2", "no_such_package"]),
        ("raise SystemExit(0)\n", ["app.py, line 2", "SystemExit"]),
        ("\0", ["Cannot load", "invisible character"]),
        ("", ["has no agent", "Agent("]),
        (AGENT_SOURCE + "other = Agent(name='desk')\n", ["Two agents are called 'desk'"]),
        (AGENT_SOURCE + "other = Agent(name='faq')\n", ["agent is needed", "desk, faq"]),
        ("desk = Agent(name='desk', tols=[])\n", ["line 2", "tols: unknown field"]),
        ("desk = Agent(name='desk', budget=Budget(steps=0))\n", ["line 2", "steps must be"]),
        ("@tool(effect='reed')\ndef look(): pass\n", ["line 2", "effect", "'read'"]),
        (AGENT_SOURCE + "async def lifespan():\n    yield {}['db']\n", ["lifespan() failed", "line 4", "KeyError"]),
        (AGENT_SOURCE + "def lifespan():\n    raise SystemExit('no key')\n", ["lifespan() failed", "no key"]),
    ],
)
async def test_an_invalid_app_is_refused_with_its_cause(project, run_cli, source, expected_texts):
    project.script_model()
    assert_refused(await run_cli("run", "Hi", "--app", project.write_file(APP_IMPORTS + source)), *expected_texts)


@pytest.mark.parametrize("name", ["missing.py", "missing", "missing.module", ".", "a b", ""])
async def test_a_missing_app_is_refused(run_cli, name):
    assert_refused(await run_cli("worker", name), "There is no app")


@pytest.mark.parametrize(
    ("name", "encoding"), [("app.py", "utf-8-sig"), ("my app.v2.py", "utf-8"), ("json.py", "utf-8"), ("A.PY", "utf-16")]
)
async def test_an_app_loads_with_any_encoding_and_file_name(project, run_cli, name, encoding):
    model = project.script_model("Hello.")
    source = APP_IMPORTS + "desk = Agent(name='desk', instructions='''Café\nau lait''')\n"
    (project.directory / name).write_text(source, encoding=encoding, newline="\r\n")
    assert (await run_cli("run", "Hi", "--app", name)).exit_code == 0
    assert "Café\nau lait" in model.requests[0].text


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        (["run"], ["Give a goal"]),
        (["run", " "], ["goal is empty"]),
        (["run", "Hi", "--agent", "parcel"], ["Its agents: parcels"]),
        (["run", "Hi", "--context", "{plan"], ["--context is not JSON"]),
        (["run", "Hi", "--context", "[" * 5000], ["--context is not JSON"]),
        (["run", "Hi", "--context", "[1]"], ["context"]),
        (["run", "--resume", "task-0"], ["not known", "perdure runs"]),
        (["run", "--resume", ""], ["task id"]),
        (["steer", "task-0", " "], ["Steering takes a text"]),
        (["steer", "task-0", "x" * 256_001], ["1 to 256,000 bytes"]),
        (["cancel", "caf\udce9"], ["task id"]),
        (["runs", "--since", "yesterday"], ["not a time", "7d"]),
    ],
)
async def test_invalid_arguments_are_refused(run_cli, arguments, expected_texts):
    assert_refused(await run_cli(*arguments), *expected_texts)


@pytest.mark.parametrize(
    ("variable", "value", "expected_texts"),
    [
        ("PERDURE_DRAIN_SECONDS", "soon", ["PERDURE_DRAIN_SECONDS='soon'"]),
        ("PERDURE_ENCRYPTION_KEY", "k", ["PERDURE_ENCRYPTION_KEY is not a setting", "PERDURE_ENCRYPTION_KEYS."]),
        ("PERDURE_DATABASE_URL", "nonsense", ["PERDURE_DATABASE_URL", "postgresql+psycopg://"]),
        ("PERDURE_DATABASE_URL", "postgresql://me:hunter2@127.0.0.1:{port}/db", ["PERDURE_DATABASE_URL", "me:***@"]),
        ("PERDURE_HOME", "a-file", ["PERDURE_HOME"]),
        ("PERDURE_MODEL", "gpt-5", ["names no provider", "PERDURE_MODEL"]),
        ("PERDURE_MODEL", "anthropic:claude", ["ANTHROPIC_API_KEY"]),
        ("OPENAI_BASE_URL", "http://127.0.0.1:{port}/v1", ["Cannot reach", "OPENAI_BASE_URL"]),
        ("TEMPORAL_ADDRESS", "127.0.0.1:{port}", ["Cannot reach Temporal", "TEMPORAL_ADDRESS"]),
        ("TEMPORAL_NAMESPACE", "nowhere", ["nowhere", "TEMPORAL_NAMESPACE"]),
    ],
)
async def test_an_invalid_setting_is_refused_and_named(project, run_cli, closed_port, variable, value, expected_texts):
    project.script_model()
    project.write_file("", "a-file")
    env = {variable: value.format(port=closed_port), "PERDURE_MODEL_RETRY_SECONDS": 0.1}
    assert_refused(await run_cli("run", "Hi", **env), *expected_texts)


@pytest.mark.parametrize("command", ["worker", "check"])
async def test_a_command_on_a_named_server_needs_a_named_database(project, run_cli, command):
    project.script_model()
    command_result = await asyncio.wait_for(run_cli(command, "perdure.demo"), 30)
    assert_refused(command_result, "TEMPORAL_ADDRESS", "PERDURE_DATABASE_URL", project.sqlite_url)
    assert not (project.directory / ".perdure").exists()


async def test_a_health_port_in_use_is_refused(project, run_cli):
    project.script_model()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = {"PERDURE_HEALTH_PORT": listener.getsockname()[1], "PERDURE_DATABASE_URL": project.sqlite_url}
        command_result = await run_cli("worker", "perdure.demo", **env)
    assert_refused(command_result, "PERDURE_HEALTH_PORT")


async def test_the_real_command_reports_a_wrong_key_and_a_bad_log_level(project):
    model = project.script_model(Raw({"error": {"message": "Incorrect API key"}}, 401))
    assert_refused(await project.run_command("run", "Hi"), "refused the key", "OPENAI_API_KEY")
    assert len(model.requests) == 1
    assert_refused(await project.run_command("runs", PERDURE_LOG_LEVEL="loud"), "PERDURE_LOG_LEVEL='loud'")


def test_settings_expand_tilde_ignore_case_and_treat_empty_as_unset(monkeypatch, tmp_path):
    for name, value in {"HOME": str(tmp_path), "PERDURE_HOME": "~/state", "PERDURE_LOG_LEVEL": "DEBUG"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PERDURE_HEALTH_PORT", "")
    settings = Settings.load()
    assert settings.home == tmp_path / "state"
    assert settings.log_level == "debug"
    assert settings.health_port is None


async def test_run_warns_that_an_mcp_server_is_unavailable(project, closed_port):
    project.script_model()
    app = project.write_file(
        f"from perdure import *\na = Agent('a', tools=[MCP('http://127.0.0.1:{closed_port}/mcp')])"
    )
    process = project.spawn_command("run", "Hi", "--app", app)
    await wait_until(lambda: "Warning: MCP server unavailable" in process.stderr.read_text())


async def test_a_socks_proxy_does_not_stop_a_model_whose_host_is_exempt(project, run_cli, closed_port):
    project.script_model("Hello.")
    command_result = await run_cli(
        "run", "Hi", ALL_PROXY=f"socks5://127.0.0.1:{closed_port}", NO_PROXY="127.0.0.1", no_proxy=None
    )
    assert command_result.exit_code == 0, command_result
    assert "Hello." in command_result.stdout, command_result


async def test_a_worker_on_a_configured_server_requires_an_explicit_model(project):
    project.env |= {"PERDURE_DATABASE_URL": project.sqlite_url, "HF_HUB_OFFLINE": "1"}
    project.write_file('from perdure import Agent\ndesk = Agent("desk")')
    process = await project.run_command("worker", "app.py")
    assert process.exit_code != 0
    assert "PERDURE_MODEL is not set, and these agents have no model: desk." in process.stderr

"""The Compose file, as Compose itself reads it. No container is started."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

import pytest

from perdure.core.settings import Settings
from perdure.services.local_servers.programs import ensure_program
from perdure.services.local_servers.temporal import PERFORMANCE_CONFIG, run_ephemeral_server
from perdure.services.telemetry import destinations
from tests.support.servers import run_blocking

ROOT = Path(__file__).parents[2]
ONE_SHOT_SERVICES = {"temporal-schema", "temporal-namespace"}


def load_compose_config(dot_env: str | None = None, **variables: str) -> dict[str, Any]:
    """The resolved file, given only this .env and these variables. An unset pass-through variable is None."""
    compose = run_blocking(ensure_program("docker-compose", "docker-compose", Settings.load().cache, search_path=False))
    with tempfile.TemporaryDirectory() as directory:  # away from the developer's own .env
        shutil.copy(ROOT / "docker-compose.yml", directory)
        if dot_env is not None:
            Path(directory, ".env").write_text(dot_env)
        command = [compose, "config", "--format", "json"]
        process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stderr == ""
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def services() -> dict[str, Any]:
    return load_compose_config()["services"]


def test_every_image_is_pinned(services):
    images = [service["image"] for name, service in services.items() if name != "worker"]
    images += re.findall(r"^(?:FROM |ARG BASE_IMAGE=)([^$\s]+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert [image for image in images if not re.search(r":v?\d+\.\d+", image)] == []
    assert len({services[name]["image"].split(":")[1] for name in {"temporal", *ONE_SHOT_SERVICES}}) == 1


def test_one_variable_selects_the_version_of_temporals_server_and_schema():
    services = load_compose_config(TEMPORAL_VERSION="1.32.2")["services"]
    assert {services[name]["image"].split(":")[1] for name in {"temporal", *ONE_SHOT_SERVICES}} == {"1.32.2"}


def test_the_image_has_the_python_version_of_the_checkout():
    python_version = (ROOT / ".python-version").read_text().strip()
    assert f"ARG BASE_IMAGE=python:{python_version}." in (ROOT / "Dockerfile").read_text()


def test_only_temporal_is_published_and_only_on_loopback(services):
    ports = {(port["host_ip"], port["published"]) for service in services.values() for port in service.get("ports", [])}
    assert ports == {("127.0.0.1", port) for port in ("7233", "8233")}


def test_services_wait_for_each_other_to_be_healthy(services):
    assert {name for name, service in services.items() if "healthcheck" not in service} == ONE_SHOT_SERVICES
    for service in services.values():
        for name, dependency in service.get("depends_on", {}).items():
            assert dependency["condition"] == (
                "service_completed_successfully" if name in ONE_SHOT_SERVICES else "service_healthy"
            )


def test_state_is_kept_in_volumes(services):
    for name, directory in {
        "postgres": "/var/lib/postgresql",
        "qdrant": "/qdrant/storage",
        "worker": "/cache",
    }.items():
        assert [mount["target"] for mount in services[name]["volumes"] if mount["type"] == "volume"] == [directory]


def test_the_worker_scales_and_has_time_to_drain(services):
    worker = services["worker"]
    assert not {"ports", "container_name"} & worker.keys()
    assert int(worker["stop_grace_period"].removesuffix("s")) > int(worker["environment"]["PERDURE_DRAIN_SECONDS"])
    assert f":{worker['environment']['PERDURE_HEALTH_PORT']}/health" in worker["healthcheck"]["test"][-1]


def test_the_worker_serves_the_demo_with_settings_that_exist(services):
    worker = services["worker"]
    assert worker["command"] == ["perdure", "worker", "perdure.demo"]
    names = {name.removeprefix("PERDURE_").lower() for name in worker["environment"] if name.startswith("PERDURE_")}
    assert names <= Settings.model_fields.keys()
    assert worker["environment"].get("OPENAI_BASE_URL") is None  # an empty one would replace the provider's own


def test_variables_reach_every_service_that_needs_them():
    variables = {"PERDURE_MODEL": "anthropic:some-model", "ANTHROPIC_API_KEY": "a", "OPENAI_API_KEY": "o"}
    services = load_compose_config(APP="apps/desk.py", POSTGRES_PASSWORD="secret", **variables)["services"]
    assert services["worker"]["command"][-1] == "apps/desk.py"
    assert variables.items() <= services["worker"]["environment"].items()
    assert {
        urllib.parse.urlsplit(services["worker"]["environment"]["PERDURE_DATABASE_URL"]).password,
        services["postgres"]["environment"]["POSTGRES_PASSWORD"],
        services["temporal"]["environment"]["POSTGRES_PWD"],
        services["temporal-schema"]["environment"]["SQL_PASSWORD"],
    } == {"secret"}


@pytest.mark.parametrize("source", [".env", "shell"])
def test_every_setting_reaches_the_workers_except_the_stacks_addresses_and_paths(services, source):
    address_settings = {"HOME", "CACHE", "DATABASE_URL", "QDRANT_URL", "HEALTH_HOST", "HEALTH_PORT"}
    fixed_names = {"TEMPORAL_ADDRESS", *(f"PERDURE_{name}" for name in address_settings)}
    names = {f"PERDURE_{name.upper()}" for name in Settings.model_fields} | fixed_names | {"TEMPORAL_NAMESPACE"}
    names |= set(re.findall(r'"((?:LANGFUSE|OTEL)_\w+)"', Path(destinations.__file__).read_text()))
    if source == ".env":
        names |= {"SHOP_KEY", "PERDURE_ENCRYPTION_KEY"}  # the worker is the one to refuse a misspelt name
        config = load_compose_config("".join(f"{name}=90\n" for name in names))
    else:
        config = load_compose_config(**dict.fromkeys(names, "90"))
    worker = config["services"]["worker"]
    assert {name for name in names if worker["environment"].get(name) != "90"} == fixed_names
    assert [
        name for name in fixed_names if worker["environment"][name] != services["worker"]["environment"][name]
    ] == []
    assert worker["stop_grace_period"] == "1m45s"


def test_the_codec_profile_uses_the_workers_keys():
    services = load_compose_config(COMPOSE_PROFILES="codec", PERDURE_ENCRYPTION_KEYS="k", PERDURE_CODEC_TOKEN="t")[
        "services"
    ]
    assert services["codec"]["environment"] == {"PERDURE_ENCRYPTION_KEYS": "k", "PERDURE_CODEC_TOKEN": "t"}
    assert services["worker"]["environment"]["PERDURE_ENCRYPTION_KEYS"] == "k"
    assert [port["host_ip"] for port in services["codec"]["ports"]] == ["127.0.0.1"]


def test_the_server_profile_uses_the_workers_image_and_settings():
    services = load_compose_config("PERDURE_AUTH_SECRET=s\n", COMPOSE_PROFILES="server", APP="apps/desk.py")["services"]
    server = services["server"]
    worker = services["worker"]
    assert server["command"][:3] == ["perdure", "serve", "apps/desk.py"]
    assert server["build"] == worker["build"]
    assert server["environment"] == worker["environment"] | {"PERDURE_TEMPORAL_UI_URL": "http://127.0.0.1:8233"}
    assert server["environment"]["PERDURE_AUTH_SECRET"] == "s"
    assert [port["host_ip"] for port in server["ports"]] == ["127.0.0.1"]


def test_temporal_has_the_settings_of_the_development_server():
    lines = load_compose_config()["configs"]["temporal"]["content"].splitlines()
    assert lines == [f"{key}: [{{ value: {value} }}]" for key, value in PERFORMANCE_CONFIG.items()]


async def test_the_namespace_script_creates_a_namespace_and_can_run_again():
    job = load_compose_config(TEMPORAL_NAMESPACE="fresh")["services"]["temporal-namespace"]
    cache = Settings.load().cache
    script = job["command"][0].replace("$$", "$")
    path = f"{(await ensure_program('temporal', 'temporalio-cli', cache)).parent}:{os.defpath}"
    async with run_ephemeral_server(cache) as server:
        environment = {**os.environ, **job["environment"], "PATH": path, "TEMPORAL_ADDRESS": server.address}
        for _ in range(2):
            process = subprocess.run([*job["entrypoint"], script], env=environment, capture_output=True, text=True)
            assert process.returncode == 0, process.stderr
            assert "720h" in process.stdout


def test_the_image_runs_without_root():
    assert re.findall(r"^USER (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]

"""Settings that would otherwise be ignored, and the privacy of local state."""

import stat
import subprocess

import pytest

from perdure import Agent, PerdureError, PerdurePlugin
from perdure.core.settings import Settings
from perdure.store.database import Database


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("PERDURE_ENCRYPTION_KEY", "ENCRYPTION_KEYS"),
        ("PERDURE_DB_URL", "DATABASE_URL"),
        ("PERDURE_RETENTION", "RETENTION_DAYS"),
        ("PERDURE_PORT", "HEALTH_PORT"),
        ("perdure_preview", "PREVIEWS"),
    ],
)
def test_a_misspelt_setting_is_refused_with_the_nearest_name_and_without_its_value(monkeypatch, name, nearest):
    monkeypatch.setenv(name, "hunter2")
    for load in (Settings.load, Settings, lambda: PerdurePlugin(Agent("a"))):
        with pytest.raises(
            PerdureError, match=rf"{name} is not a setting; the nearest is PERDURE_{nearest}\."
        ) as error_info:
            load()
        assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("service", ["PERDURE", "PERDURE_WORKER"])
def test_kubernetes_service_variables_are_ignored(monkeypatch, service):
    links = {"SERVICE_HOST": "10.0.0.7", "SERVICE_PORT": "8080", "SERVICE_PORT_HEALTH": "8080"}
    links |= {"PORT": "tcp://10.0.0.7:8080", "PORT_8080_TCP": "tcp://10.0.0.7:8080", "PORT_8080_TCP_PROTO": "tcp"}
    links |= {"PORT_8080_TCP_PORT": "8080", "PORT_8080_TCP_ADDR": "10.0.0.7", "EMPTY": ""}
    for name, value in links.items():
        monkeypatch.setenv(f"{service}_{name}", value)
    assert Settings.load().health_port is None


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_staged_files(directory):
    for command in ("init", "add ."):
        subprocess.run(["git", *command.split()], cwd=directory, check=True, capture_output=True)
    return subprocess.check_output(["git", "ls-files"], cwd=directory, text=True).split()


@pytest.mark.parametrize("existed", [False, True])
async def test_the_home_directory_is_private_and_ignored_by_git(tmp_path, existed):
    home = tmp_path / ".perdure"
    if existed:
        home.mkdir(0o755)
        (home / "shop.db").touch()
        (home / "perdure.db").touch(0o644)
    async with Database.open(Settings(home=home)):
        assert get_mode(home) == 0o700
        assert {get_mode(path) for path in home.glob("perdure.db*")} == {0o600}
    assert list_staged_files(tmp_path) == []


async def test_a_home_directory_with_other_files_keeps_its_permissions(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "desk.py").touch()
    async with Database.open(Settings(home=tmp_path)):
        assert get_mode(tmp_path) == 0o755
        assert get_mode(tmp_path / "perdure.db") == 0o600
    assert "desk.py" in list_staged_files(tmp_path)

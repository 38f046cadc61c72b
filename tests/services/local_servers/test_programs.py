import asyncio
import subprocess

import pytest

from perdure.core.errors import PerdureError
from perdure.services.local_servers import programs
from perdure.services.local_servers.processes import find_free_ports, run_child_server
from perdure.services.local_servers.programs import ensure_program

# One of conda-forge's smallest packages that has an executable.
INSTALL_SCRIPT = """
import asyncio, pathlib, sys
from perdure.services.local_servers.programs import ensure_program
path = asyncio.run(ensure_program("zstd", "zstd", pathlib.Path(sys.argv[1]), search_path=False))
print(path, "rattler" in sys.modules)
"""


async def test_a_program_on_the_path_is_not_installed(tmp_path, monkeypatch):
    (tmp_path / "temporal").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert await ensure_program("temporal", "temporalio-cli", tmp_path / "cache") == tmp_path / "temporal"
    assert not (tmp_path / "cache").exists()


async def test_an_interrupted_install_is_repeated_by_only_one_of_several_concurrent_processes(tmp_path, start_script):
    executable = tmp_path / "programs/zstd/bin/zstd"
    executable.parent.mkdir(parents=True)
    executable.write_text("truncated")

    processes = [await start_script(INSTALL_SCRIPT, tmp_path) for _ in range(3)]
    outputs = await asyncio.gather(*(process.communicate() for process in processes))

    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert sum(b"Fetching zstd from conda-forge" in stderr for _, stderr in outputs) == 1
    assert "Zstandard" in subprocess.check_output([executable, "--version"], text=True)
    assert await (await start_script(INSTALL_SCRIPT, tmp_path)).communicate() == (f"{executable} False\n".encode(), b"")


async def test_an_unreachable_channel_is_reported_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "CHANNEL", f"http://127.0.0.1:{find_free_ports(1)[0]}/channel")
    with pytest.raises(PerdureError, match=r"Could not fetch zstd .* Check the network"):
        await ensure_program("zstd", "zstd", tmp_path, search_path=False)


async def test_a_package_that_is_not_built_for_this_machine_is_reported_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "channel/noarch").mkdir(parents=True)
    (tmp_path / "channel/noarch/repodata.json").write_text('{"packages": {}}')
    monkeypatch.setattr(programs, "CHANNEL", (tmp_path / "channel").as_uri())
    with pytest.raises(PerdureError, match=r"no build of llama\.cpp .* Install `llama-server` yourself"):
        await ensure_program("llama-server", "llama.cpp", tmp_path, search_path=False)


async def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PerdureError, match=r"Cannot write to .*PERDURE_CACHE"):
        await ensure_program("zstd", "zstd", tmp_path / "file", search_path=False)


async def fail_readiness_probe():
    return False


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            ["sh", "-c", "echo fatal error; exit 3"],
            r"Box stopped while starting\. Fix it\. Its log ends:\n  fatal error",
        ),
        (["./missing"], "Cannot run ./missing: No such file"),
    ],
)
async def test_a_server_that_exits_at_startup_is_reported_with_its_log(command, message):
    with pytest.raises(PerdureError, match=message):
        async with run_child_server("Box", command, fail_readiness_probe, remedy="Fix it."):
            pass


async def test_a_server_that_is_never_ready_times_out():
    with pytest.raises(PerdureError, match=r"Box was not ready after 0\.2 seconds"):
        async with run_child_server("Box", ["sleep", 600], fail_readiness_probe, remedy="Fix it.", timeout_seconds=0.2):
            pass

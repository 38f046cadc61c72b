"""`make` creates `.venv` on the Python that `.python-version` names, whichever `python3` is on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.server  # the tests install packages, which is too slow for `make test-quick`

ROOT = Path(__file__).parents[1]
RUNNING_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
OTHER_VERSION = "3.13"


@pytest.fixture
def checkout(tmp_path):
    """The files that create `.venv`, and a `bin` whose `python3` fails inside the checkout, as pyenv's can."""
    directory = tmp_path / "a checkout"
    (directory / "scripts").mkdir(parents=True)
    for name in ("Makefile", "constraints.txt", "scripts/create_venv.py"):
        shutil.copy(ROOT / name, directory / name)
    (directory / "bin").mkdir()
    for name in ("make", "cat", "touch"):
        (directory / "bin" / name).symlink_to(shutil.which(name))
    write_script(directory / "bin/python3", f'[ -e .python-version ] && exit 127\nexec "{sys.executable}" "$@"')
    return directory


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def make_venv(checkout, version):
    """Create `.venv` for `version`, and return the `sys.base_prefix` and the version of its Python."""
    (checkout / ".python-version").write_text(f"{version}\n")
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHON", "MAKEFLAGS")}
    environment["PATH"] = str(checkout / "bin")
    subprocess.run(["make", f".venv/.python-{version}"], cwd=checkout, env=environment, check=True)
    program = "import sys, sysconfig; print(sys.base_prefix); print(sysconfig.get_python_version())"
    return subprocess.check_output([checkout / ".venv/bin/python", "-c", program], text=True).splitlines()


def test_a_stale_venv_is_replaced_with_one_of_the_installed_python(checkout):
    write_script(checkout / ".venv/bin/python", "echo cpython-311-x86_64-linux-gnu")
    (checkout / ".venv/.installed").touch()
    base_prefix, version = make_venv(checkout, RUNNING_VERSION)
    assert (Path(base_prefix).resolve(), version) == (Path(sys.base_prefix).resolve(), RUNNING_VERSION)
    assert not (checkout / ".venv/.installed").exists()
    assert (checkout / ".venv/bin/uv").exists()


def test_a_python_whose_shim_does_not_run_is_fetched(checkout):
    write_script(checkout / f"bin/python{OTHER_VERSION}", "exit 127")
    assert make_venv(checkout, OTHER_VERSION) == [str(checkout / ".venv/interpreter"), OTHER_VERSION]

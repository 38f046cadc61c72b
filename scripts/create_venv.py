"""Create `.venv` on the Python version that `.python-version` names, and install uv in it.

The Makefile runs this script with whichever Python the user has, so it must work on 3.9 with the standard library only.
If the required version is not installed, it is fetched from conda-forge into `.venv/interpreter`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent
CONSTRAINTS_FILE = PROJECT_DIRECTORY / "constraints.txt"
VENV_DIRECTORY = PROJECT_DIRECTORY / ".venv"
REQUIRED_VERSION = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
# The ABI tag excludes PyPy and free-threaded builds, for which some dependencies have no wheels.
REQUIRED_ABI = "cpython-" + REQUIRED_VERSION.replace(".", "")

PRINT_ABI = "import ensurepip, sysconfig; print(sysconfig.get_config_var('SOABI'))"
INSTALL_FROM_CONDA_FORGE = """
import asyncio, pathlib, sys
import rattler

async def install(spec, prefix, cache_directory):
    gateway = rattler.Gateway(cache_dir=cache_directory / "index")
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=virtual_packages)
    await rattler.install(records, prefix, cache_dir=cache_directory / "packages", show_progress=False)

asyncio.run(install(sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])))
"""


def is_required_python(python: Path) -> bool:
    """Return whether `python` runs, has `REQUIRED_ABI`, and can create a virtual environment with pip."""
    try:
        result = subprocess.run([python, "-c", PRINT_ABI], cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    except OSError:
        return False
    return result.stdout.startswith(f"{REQUIRED_ABI}-")


def find_python(bootstrap_python: Path) -> Path | None:
    """Return an installed Python of `REQUIRED_VERSION`.

    Every match on PATH is tried, because a version manager's shim can exist and still fail to run.
    """
    candidates = [bootstrap_python]
    for directory in os.get_exec_path():
        candidates.append(Path(directory, f"python{REQUIRED_VERSION}"))
    return next(filter(is_required_python, candidates), None)


def fetch_python(bootstrap_python: Path) -> Path:
    """Install Python from conda-forge with py-rattler, and return its executable."""
    prefix = VENV_DIRECTORY / "interpreter"
    print(f"Fetching Python {REQUIRED_VERSION} from conda-forge (once) into {prefix}", file=sys.stderr)
    spec = f"python {REQUIRED_VERSION}.* *_cp{REQUIRED_VERSION.replace('.', '')}"
    # The pin is only an upper bound here, because that release may not support `bootstrap_python`.
    rattler_pin = next(line for line in CONSTRAINTS_FILE.read_text().splitlines() if line.startswith("py-rattler=="))
    with tempfile.TemporaryDirectory() as temporary_directory:
        installer_venv = Path(temporary_directory, "venv")
        subprocess.run([bootstrap_python, "-m", "venv", installer_venv], check=True)
        install_packages(installer_venv, rattler_pin.replace("==", "<="))
        command = [installer_venv / "bin/python", "-c", INSTALL_FROM_CONDA_FORGE, spec, prefix, temporary_directory]
        subprocess.run(command, check=True)
    return prefix / "bin/python"


def install_packages(venv_directory: Path, *pip_arguments: str) -> None:
    """Run `pip install` in the virtual environment at `venv_directory`."""
    pip_install = [venv_directory / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip_install, *pip_arguments], check=True)


def create_venv() -> None:
    """Create `.venv`, or reuse it if it runs the required Python, and install uv in it."""
    # Resolved first, because `sys.executable` is in `.venv` while that is activated.
    bootstrap_python = Path(sys.executable).resolve()
    venv_python = VENV_DIRECTORY / "bin/python"
    if is_required_python(venv_python):
        subprocess.run([venv_python, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    else:
        if VENV_DIRECTORY.exists():
            print(f"Replacing {VENV_DIRECTORY}, which does not run Python {REQUIRED_VERSION}", file=sys.stderr)
            shutil.rmtree(VENV_DIRECTORY)
        python = find_python(bootstrap_python) or fetch_python(bootstrap_python)
        subprocess.run([python, "-m", "venv", VENV_DIRECTORY], cwd=PROJECT_DIRECTORY, check=True)
    install_packages(VENV_DIRECTORY, "--constraint", str(CONSTRAINTS_FILE), "uv")


if __name__ == "__main__":
    try:
        create_venv()
    except subprocess.CalledProcessError:
        sys.exit(
            f"Could not create {VENV_DIRECTORY}. Fix the error above and try again, "
            f"or install Python {REQUIRED_VERSION} with its venv module and put python{REQUIRED_VERSION} on PATH."
        )

"""Finds an executable on PATH, or installs it from conda-forge into the cache. This needs neither conda nor root."""

import asyncio
import platform
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.core.errors import PerdureError
from perdure.core.utils import lazy
from perdure.core.utils.filesystem import explain_write_errors
from perdure.core.utils.progress import print_status
from perdure.services.local_servers.processes import hold_file_lock, require_unix

if TYPE_CHECKING:
    import rattler
    from rattler import exceptions
    from temporalio import testing
else:
    exceptions = lazy.import_lazily("rattler.exceptions")
    rattler = lazy.import_lazily("rattler")
    testing = lazy.import_lazily("temporalio.testing")

CHANNEL = "conda-forge"
VERSION_CONSTRAINTS = {
    "temporalio-cli": ">=1.7,<2",
    "llama.cpp": ">=9222",
    "postgresql": ">=18,<19",
    "docker-compose": ">=5,<6",
}


class _UnsupportedPlatformError(PerdureError):
    """conda-forge has no build of a package for this platform."""


async def ensure_program(name: str, package: str, cache_directory: Path, *, search_path: bool = True) -> Path:
    """Return the path of an executable, and install it first if necessary.

    Args:
        name: The executable's file name.
        package: The conda-forge package that provides it.
        cache_directory: The directory under which packages are installed. Processes can share it.
        search_path: Whether to prefer an executable on PATH.

    Raises:
        PerdureError: The installation failed, or `package` does not provide `name`.
    """
    require_unix()
    existing_path = shutil.which(name) if search_path else None
    if existing_path:
        return Path(existing_path).absolute()

    programs_directory = cache_directory.absolute() / "programs"
    prefix = programs_directory / package
    executable = prefix / "bin" / name
    # A package embeds its prefix in its files, so it cannot be installed elsewhere and then renamed atomically.
    # Instead, a marker file is written when the installation is complete.
    marker_path = prefix / "installed"
    match_spec = _build_match_spec(package)

    def is_installed() -> bool:
        return marker_path.exists() and marker_path.read_text() == match_spec and executable.exists()

    if not is_installed():
        wait_message = f"Waiting for another process to install {package}"
        async with hold_file_lock(programs_directory / f"{package}.lock", wait_message=wait_message):
            if not is_installed():
                with explain_write_errors(programs_directory):
                    marker_path.unlink(missing_ok=True)
                    await _install_package(name, package, prefix)
                    marker_path.write_text(match_spec)

    if not executable.exists():
        raise PerdureError(f"The package {package} has no program `{name}`. Install `{name}` and put it on PATH.")
    return executable


def _build_match_spec(package: str) -> str:
    match_spec = f"{package} {VERSION_CONSTRAINTS.get(package, '*')}"
    # The accelerated build of llama.cpp is small on macOS. Elsewhere it depends on gigabytes of GPU libraries.
    if package == "llama.cpp" and sys.platform != "darwin":
        return f"{match_spec} cpu*"
    return match_spec


async def _install_package(name: str, package: str, prefix: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, prefix, ignore_errors=True)
    download_directory = prefix / "downloads"
    download_directory.mkdir(parents=True, exist_ok=True)
    try:
        await _install_from_conda_forge(name, package, prefix, download_directory)
    except _UnsupportedPlatformError:
        if package != "temporalio-cli":
            raise
        await _install_with_temporal_sdk(prefix, download_directory)
    await asyncio.to_thread(shutil.rmtree, download_directory, ignore_errors=True)


async def _install_from_conda_forge(name: str, package: str, prefix: Path, download_directory: Path) -> None:
    match_spec = _build_match_spec(package)
    try:
        records = await rattler.solve(
            [CHANNEL],
            [match_spec],
            gateway=rattler.Gateway(cache_dir=download_directory / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        print_status(f"Fetching {package} from conda-forge ({megabytes:.0f} MB, once) into {prefix}")
        await rattler.install(records, prefix, cache_dir=download_directory / "packages", show_progress=False)
    except exceptions.SolverError as error:
        raise _UnsupportedPlatformError(
            f"conda-forge has no build of {match_spec} for this machine ({platform.system()} "
            f"{platform.machine()}). Install `{name}` yourself and put it on PATH."
        ) from error
    except (exceptions.GatewayError, exceptions.FetchRepoDataError, exceptions.InstallerError) as error:
        raise PerdureError(
            f"Could not fetch {package} from conda-forge: {' '.join(str(error).split())[:300]}. "
            f"Check the network and the disk and try again, or install `{name}` yourself and put it on PATH."
        ) from error


async def _install_with_temporal_sdk(prefix: Path, download_directory: Path) -> None:
    print_status(f"Fetching the Temporal CLI from Temporal (once) into {prefix}")
    try:
        # The SDK downloads the CLI only as a side effect of starting a server.
        environment = await testing.WorkflowEnvironment.start_local(download_dest_dir=str(download_directory))
    except RuntimeError as error:
        raise PerdureError(
            f"Could not fetch the Temporal CLI: {error}. "
            "Check the network and try again, or install `temporal` yourself and put it on PATH."
        ) from error
    await environment.shutdown()

    (prefix / "bin").mkdir()
    next(download_directory.glob("temporal*")).rename(prefix / "bin" / "temporal")

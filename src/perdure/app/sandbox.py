"""The `Sandbox` declaration, and the bubblewrap command that confines a tool's process."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from pathlib import Path

from pydantic import PositiveInt

from perdure.core.errors import PerdureError
from perdure.core.utils.validation import validated_dataclass

# System programs and libraries. The rest of /usr is not mounted, because images often put the app in /usr/src.
_SYSTEM_PATHS = (
    *("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime"),
    *(
        f"{prefix}/{name}"
        for prefix in ("/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64", "libexec", "share")
    ),
)
_NETWORK_CONFIG_PATHS = (
    *("/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)


@validated_dataclass
class Sandbox:
    """The resources that a tool's process can access, for `@tool(process=Sandbox(…))`. Requires Linux and bubblewrap.

    Args:
        network: Whether the process can use the worker's network, including loopback and any cloud metadata service.
        read: The files and directories that the process can read.
        write: The files and directories that the process can read and modify. If one path is inside another, the rule
            for the inner path applies.
        tmp_mb: The size of `/tmp` and also of `/dev/shm`, in MiB. Both are held in memory. A write beyond it fails.
        max_processes: The maximum number of concurrent processes and threads. Beyond it, a fork fails or the sandbox is
            killed.

    Raises:
        PerdureError: If an option is invalid.
    """

    _: KW_ONLY
    network: bool = False
    read: Sequence[str | Path] = ()
    write: Sequence[str | Path] = ()
    tmp_mb: PositiveInt = 256
    max_processes: PositiveInt = 128

    def __post_init__(self) -> None:
        self.read = [os.path.abspath(path) for path in self.read]
        self.write = [os.path.abspath(path) for path in self.write]


def build_command(sandbox: Sandbox) -> list[str]:
    """Return the command-line prefix that runs a program inside `sandbox`.

    Raises:
        PerdureError: If bubblewrap is not installed.
    """
    executable = shutil.which("bwrap")
    if not executable:
        raise PerdureError("bubblewrap is not installed; install it on Linux, so that `bwrap` is on PATH")

    command = [executable, "--unshare-all"]
    if sandbox.network:
        command.append("--share-net")
    command += ["--unshare-user", "--disable-userns"]  # a nested user namespace could mount a tmpfs of any size
    command += ["--cap-drop", "ALL", "--new-session", "--die-with-parent", "--unsetenv", "TMPDIR"]

    command += ["--proc", "/proc", "--dev", "/dev"]
    for path in ("/dev/shm", "/tmp"):
        command += ["--size", str(sandbox.tmp_mb * 2**20), "--tmpfs", path]
    command += ["--dir", os.getcwd(), "--chdir", os.getcwd()]

    # A directory sorts before its contents, so the mount for the longer path takes precedence.
    for path, bind_option in sorted(_get_bind_options(sandbox).items()):
        command += [bind_option, path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--"]


async def check_sandbox(sandbox: Sandbox, tool_name: str) -> None:
    """Verify that Python starts inside `sandbox` on this machine.

    Raises:
        PerdureError: If it does not.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            *build_command(sandbox), sys.executable, "-c", "", env={}, stderr=asyncio.subprocess.PIPE
        )
        _, stderr = await process.communicate()
        if process.returncode:
            message = stderr.decode(errors="replace").strip()
            raise PerdureError(message or f"bubblewrap exited with code {process.returncode}")
    except (PerdureError, OSError) as error:
        raise PerdureError(
            f"The sandbox of tool {tool_name!r} cannot start: {str(error).rstrip('.')}. "
            "Perdure never runs the tool unconfined. See docs/guides/isolation.md for the requirements."
        ) from None


def _get_bind_options(sandbox: Sandbox) -> dict[str, str]:
    """Map each path that is visible in `sandbox` to the bubblewrap option that mounts it."""
    runtime_paths = {*_SYSTEM_PATHS, *map(str, _iterate_python_paths())}
    if sandbox.network:
        runtime_paths.update(_NETWORK_CONFIG_PATHS)
    module_files = set(_iterate_module_files(excluded_directories=runtime_paths))

    bind_options = dict.fromkeys(runtime_paths | module_files, "--ro-bind-try")
    bind_options |= dict.fromkeys(map(str, sandbox.read), "--ro-bind")
    bind_options |= dict.fromkeys(map(str, sandbox.write), "--bind")
    return bind_options


def _iterate_python_paths() -> Iterator[Path]:
    """Yield the paths of this interpreter, its installed packages and Perdure itself."""
    for prefix in (Path(sys.prefix), Path(sys.base_prefix)):
        yield from (prefix / name for name in ("bin", "lib", "lib64", "pyvenv.cfg"))

    # A virtual environment can link to its interpreter through a directory with another name.
    executable = Path(sys.executable)
    while executable.is_symlink():
        executable = Path(os.path.abspath(executable.parent / executable.readlink()))
        yield executable.parent
        yield executable.parent.with_name("lib")

    yield from (path for path in map(Path, sys.path) if path.name in ("site-packages", "dist-packages"))
    yield Path(__file__).parents[1]


def _iterate_module_files(excluded_directories: set[str]) -> Iterator[str]:
    """Yield the files of the imported modules outside `excluded_directories`, which are the app's source files.

    They are mounted individually, because the app's directory can also contain secrets and the database.
    """
    excluded_prefixes = tuple(f"{directory}/" for directory in excluded_directories)
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not path.startswith(excluded_prefixes) and os.path.isfile(path):
            yield os.path.abspath(path)

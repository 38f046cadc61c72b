"""Enforces the limits that apply to a sandbox as a whole.

Resource limits cannot do this alone: `RLIMIT_DATA` applies to each process, and Linux exempts root from `RLIMIT_NPROC`.
The monitor runs in the worker, where the sandboxed code cannot stop it.
"""

import asyncio
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.05
_MAX_TEMPORARY_FILES = 100_000  # an empty file takes kernel memory, but none of a tmpfs's size


async def enforce_limits(bubblewrap_pid: int, max_processes: int, memory_mb: int) -> str:
    """Wait until the sandbox exceeds a limit, kill all of its processes, and return a description of that limit."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if init_pid := await asyncio.to_thread(_find_child_pid, bubblewrap_pid):
            root = Path(f"/proc/{init_pid}/root")
            while not (violation := await asyncio.to_thread(_find_violation, root, max_processes, memory_mb)):
                await asyncio.sleep(_POLL_SECONDS)
            os.kill(init_pid, signal.SIGKILL)  # the kernel then kills every process of its PID namespace
            return violation
    return ""  # the sandbox has exited


def _find_child_pid(parent_pid: int) -> int | None:
    for directory in _list_process_directories(Path("/")):
        if _sum_fields([directory], "status", "PPid") == parent_pid:
            return int(directory.name)
    return None


def _list_process_directories(root: Path) -> list[Path]:
    return [path for path in (root / "proc").iterdir() if path.name.isdecimal()]


def _find_violation(root: Path, max_processes: int, memory_mb: int) -> str | None:
    process_directories = _list_process_directories(root)
    if _sum_fields(process_directories[: max_processes + 1], "status", "Threads") > max_processes:
        return f"its sandbox exceeded max_processes={max_processes}"
    # The proportional size counts a page that forked processes share only once, but is slower to read.
    limit_kb = memory_mb * 1024
    may_exceed_memory = _sum_fields(process_directories, "status", "RssAnon|RssShmem") > limit_kb
    if may_exceed_memory and _sum_fields(process_directories, "smaps_rollup", "Pss_Anon|Pss_Shmem") > limit_kb:
        return f"the processes of its sandbox together exceeded memory_mb={memory_mb}"
    file_systems = [os.statvfs(root / path) for path in ("tmp", "dev/shm")]
    if sum(usage.f_files - usage.f_ffree for usage in file_systems) > _MAX_TEMPORARY_FILES:
        return f"its sandbox exceeded {_MAX_TEMPORARY_FILES:,} temporary files"
    return None


def _sum_fields(process_directories: list[Path], file_name: str, field_pattern: str) -> int:
    """Sum the numeric fields that match `field_pattern` in one procfs file of each process."""
    total = 0
    for directory in process_directories:
        with suppress(OSError):  # the process has exited
            text = (directory / file_name).read_text(errors="replace")
            total += sum(map(int, re.findall(rf"(?m)^(?:{field_pattern}):\s+(\d+)", text)))
    return total

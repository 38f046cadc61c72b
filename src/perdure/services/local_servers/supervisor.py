"""Runs one server for as long as any process holds a shared lock on its lease file.

A server's clients can be killed, and the process that started it can exit first, so no client can be responsible for
stopping it. This script is the server's parent, and the only process that sends it signals. It runs without
site-packages, so it imports only the standard library.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time

SHUTDOWN_GRACE_SECONDS = 5
PR_SET_PDEATHSIG = 1


def set_parent_death_signal() -> None:
    """On Linux, have the kernel kill the calling process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def supervise_server(command: list[str], lease_path: str, inherited_descriptors: list[int], user: str | None) -> int:
    """Run `command` until it exits or no process holds the lease, and return its exit code or signal number."""
    # This descriptor is never closed, so that a new client blocks on the lease until the old server has exited.
    lease_descriptor = os.open(lease_path, os.O_RDONLY)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the server would inherit an ignored SIGINT
    try:
        server = subprocess.Popen(
            command, pass_fds=inherited_descriptors, user=user, preexec_fn=set_parent_death_signal
        )
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}")
        return 1
    for descriptor in inherited_descriptors:
        os.close(descriptor)

    def stop_server_when_unused() -> None:
        fcntl.flock(lease_descriptor, fcntl.LOCK_EX)
        server.send_signal(signal.SIGINT)
        time.sleep(SHUTDOWN_GRACE_SECONDS)
        server.kill()

    threading.Thread(target=stop_server_when_unused, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: server.send_signal(signal.SIGINT))

    exit_code = server.wait()
    if exit_code < 0:
        print(f"Killed by {signal.Signals(-exit_code).name}")
    return abs(exit_code)


if __name__ == "__main__":
    sys.exit(supervise_server(**json.loads(sys.argv[1])))

"""The event loop of a command, with signal handling."""

import asyncio
import os
import signal
import sys
from collections.abc import Coroutine
from functools import cache
from typing import Any

from perdure import logs
from perdure.cli.render.terminal import print_line
from perdure.core import logging
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings

if sys.platform == "win32":
    new_event_loop = asyncio.SelectorEventLoop
else:
    from uvloop import new_event_loop


def run_command[T](coroutine: Coroutine[Any, Any, T], *, print_logs: bool = False) -> T:
    """Run `coroutine` to completion, and return its result.

    SIGINT or SIGTERM cancels the coroutine, which may then clean up. A second signal ends the process at once.

    Logs are printed only if `print_logs` or PERDURE_LOG_LEVEL is set. Otherwise each notice is printed once, as a
    warning.
    """
    try:
        settings = Settings.load()
    except PerdureError:
        coroutine.close()
        raise
    print_logs = print_logs or "log_level" in settings.model_fields_set
    logs.configure(settings.log_level if print_logs else "critical")
    logging.notice_listeners[:] = (
        [] if print_logs else [cache(lambda text: print_line(("Warning: ", "yellow"), text, stderr=True))]
    )

    async def run_with_signal_handlers() -> T:
        task = asyncio.current_task()
        assert task

        def handle_signal() -> None:
            if task.cancelling():
                os._exit(130)
            task.cancel()

        for signal_number in (signal.SIGINT, signal.SIGTERM) if sys.platform != "win32" else ():
            asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal)
        return await coroutine

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        try:
            return runner.run(run_with_signal_handlers())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None

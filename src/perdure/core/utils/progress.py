"""Progress reports for long operations, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from perdure.core.utils.text import make_preview

# Receives the name of the current item, the completed amount and the total amount.
ProgressCallback = Callable[[str, float, int], None]


def print_status(message: str) -> None:
    """Print one line to standard error, unbuffered."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Show a bar on a terminal. Anywhere else, print a line for each tenth of the work."""
    if sys.stderr.isatty():
        label = bars.TextColumn("{task.description}", markup=False)
        columns = (bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn(), label)
        bar = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task("", total=None)

        def update_bar(name: str, completed_count: float, total: int) -> None:
            bar.start()  # only now, since most work turns out to need no bar
            bar.update(task, description=make_preview(name, 60), completed=completed_count, total=total)

        try:
            yield update_bar
        finally:
            bar.stop()
        return
    printed_tenth = -1

    def print_progress_line(name: str, completed_count: float, total: int) -> None:
        nonlocal printed_tenth
        if name and total and (tenth := int(10 * completed_count / total)) != printed_tenth:
            printed_tenth = tenth
            print_status(f"{completed_count / total:4.0%} {make_preview(name)}")

    yield print_progress_line

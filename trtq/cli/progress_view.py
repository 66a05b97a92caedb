"""Progress on stderr: bars on a terminal, and plain lines in a log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress

from trtq.cli.output import err, harmless, say
from trtq.util.progress import Progress, Update

LOG_SECONDS = 10.0  # between two lines of one task


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not err.is_terminal:
        yield _Lines()
        return
    with rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=err,
        transient=True,
    ) as display:
        yield _Bars(display)


class _Bars(Progress):
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display

    @contextmanager
    def task(self, description: str) -> Iterator[Update]:
        display = self._display
        task = display.add_task(description, total=None)

        def update(doing: str, done: int, total: int) -> None:
            nonlocal task
            if not total:  # rich cannot take a bar back to having no total
                display.remove_task(task)
                task = display.add_task(description, total=None)
            label = harmless(f"{description}: {doing}")
            display.update(task, description=label, completed=done, total=total or None)

        try:
            yield update
        finally:
            display.remove_task(task)


class _Lines(Progress):
    """A timer writes each task's latest state, so a silent task shows and a busy one is brief."""

    @contextmanager
    def task(self, description: str) -> Iterator[Update]:
        start, ended, state = time.monotonic(), threading.Event(), "working"

        def update(doing: str, done: int, total: int) -> None:
            nonlocal state
            state = f"{doing}, {done:,} of {total:,}" if total else doing

        def write_lines() -> None:
            while not ended.wait(LOG_SECONDS):
                elapsed = timedelta(seconds=round(time.monotonic() - start))
                say(f"{description}: {state} ({elapsed} elapsed)", console=err)

        say(f"{description} ...", console=err)
        timer = threading.Thread(target=write_lines, daemon=True)
        timer.start()
        try:
            yield update
        finally:
            ended.set()
            timer.join()

"""The signals that ask a command to stop."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 0.1  # `timeout` and other wrappers send a signal to a process and then its group


def stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yield the list of signals that have come. A second counts only if somebody meant it."""
    numbers: list[int] = []
    first = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first
        if not numbers:
            first = time.monotonic()
        elif number == signal.SIGHUP or time.monotonic() - first < _ECHO_SECONDS:
            return  # a closing terminal sends SIGHUP twice, and systemd adds one to SIGTERM
        numbers.append(number)

    before = {number: signal.signal(number, note) for number in stop_signals()}
    try:
        yield numbers
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

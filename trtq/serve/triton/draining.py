"""How `trtq serve` has the model drain. Triton's own way cuts streams off without a word.

The server writes a deadline into a file. The model then takes no new request, fails those that
are left at the deadline, and removes the file once it has none. With a file beside that one, the
model can have the server begin.
"""

import time
from pathlib import Path

VARIABLE = "TRTQ_DRAIN_FILE"
REQUESTED = "Another node was told to stop."


def request(path: Path) -> None:
    path.with_suffix(".requested").touch()


def is_requested(path: Path) -> bool:
    return path.with_suffix(".requested").exists()


def begin(path: Path, seconds: float) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(str(time.monotonic() + seconds))  # that clock is the whole machine's
    draft.replace(path)


def seconds_left(path: Path) -> float | None:
    try:
        return float(path.read_text()) - time.monotonic()
    except FileNotFoundError:
        return None

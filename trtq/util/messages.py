"""Pieces of messages: a guess at a misspelt word, a short value, a size, a list."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)), None)


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def human_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def first_lines(faults: list[str], max_lines: int = 8) -> str:
    more = [f"and {len(faults) - max_lines:,} more"] if len(faults) > max_lines else []
    return "".join(f"\n  {line}" for line in faults[:max_lines] + more)


def spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 5 as `0-2, 5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)

"""How long work reports itself. The library is silent; the command line shows it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[str, int, int], None]  # what is being done, how much of it, out of how much


def silent(doing: str, done: int, total: int) -> None:
    """This `Update` shows nothing."""


class Progress:
    @contextmanager
    def task(self, description: str) -> Iterator[Update]:
        yield silent

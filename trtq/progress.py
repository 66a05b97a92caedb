"""How long work reports itself. The library is silent; the command line draws bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[str, int, int], None]  # what is being done, how much of it, out of how much


class Progress:
    @contextmanager
    def task(self, description: str) -> Iterator[Update]:
        yield lambda doing, done, total: None

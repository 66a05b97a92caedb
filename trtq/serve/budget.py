"""A limit on what all open requests may hold together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trtq.serve.protocol import StatusError


class Budget:
    """Any thread may use it. A `small` amount is granted even past the `most`."""

    def __init__(self, most: int, small: int, what: str) -> None:
        self.most, self._small, self._what = most, small, what
        self._lock, self._held = threading.Lock(), 0

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        with self._lock:
            if amount > self._small and self._held + amount > self.most:
                raise StatusError(429, f"Too many {self._what} are in use. Try again later.")
            self._held += amount
        try:
            yield
        finally:
            with self._lock:
                self._held -= amount

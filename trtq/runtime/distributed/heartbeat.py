"""The heartbeat, by which every rank learns that one has died, frozen or hung in a step."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ReduceOp

from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import PATIENCE

_BEAT_SECONDS = 0.25


class Heartbeat:
    def __init__(self, rank: int, timeout: int, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called once, on any thread."""
        self._rank, self._timeout, self._on_failure = rank, timeout, on_failure
        self.failure: str | None = None
        self.is_loading = True  # TensorRT may then hold the GIL, and so the heartbeat, for long
        self._working_since: float | None = None
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._all_loaded = threading.Event()

    def check(self) -> None:
        if self.failure:
            raise TrtqError(self.failure)

    def fail(self, message: str) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = message
        self._on_failure(message)

    def await_loaded(self) -> None:
        """Wait until every rank is known to have loaded. From then on the short limit holds."""
        while not self._all_loaded.wait(_BEAT_SECONDS):
            self.check()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The block needs the other ranks, and fails if it does not end in time."""
        self.check()
        outer, self._working_since = self._working_since, time.monotonic()
        try:
            yield
        finally:
            self._working_since = outer and time.monotonic()

    def stop(self) -> None:
        """Rank 0 asks for it, and `beat` returns on every rank."""
        self._stopping.set()

    def beat(self, group: Any, on_beat: Callable[[int], None] = lambda limit: None) -> None:
        """Beat until the ranks stop or fail. `on_beat` gets the next beat's limit in seconds."""
        limit = PATIENCE * self._timeout
        while not self.failure:
            on_beat(limit)
            if self._rank == 0:  # the others wait for it in the all-reduce
                self._stopping.wait(_BEAT_SECONDS)
            since, max_step = self._working_since, PATIENCE * self._timeout
            if since and time.monotonic() - since > max_step:
                return self.fail(f"A step has taken over {max_step} s on rank {self._rank}.")
            flags = torch.tensor([self._stopping.is_set(), self.is_loading], dtype=torch.int32)
            start = time.monotonic()
            try:
                group.allreduce(flags, ReduceOp.MAX, timedelta(seconds=limit)).wait()
            except RuntimeError:
                is_silent = time.monotonic() - start > limit - 2 * _BEAT_SECONDS
                return self.fail(
                    f"A rank has not answered for {limit} s." if is_silent else "A rank has ended."
                )
            if flags[0]:
                return None
            if not flags[1]:
                limit = self._timeout
                self._all_loaded.set()
        return None

"""The thread that runs a session's steps, for callers on other threads."""

import queue
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from trtq.errors import TrtqError
from trtq.runtime.batcher import Batcher, Event, Request
from trtq.serve.protocol import stopping


class Delivery(NamedTuple):
    time: float  # by `time.perf_counter`
    events: list[Event]


class Worker:
    """Every request that is submitted gets a last event, unless it is cancelled first."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._stepping_since: float | None = None
        self._lost: str | None = None
        self._inbox: queue.SimpleQueue[tuple[Request, bool] | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="trtq steps", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self._inbox.put((request, True))

    def cancel(self, request: Request) -> None:
        self._inbox.put((request, False))

    def collect(self, timeout: float) -> list[Delivery]:
        """Each step's events since the last call. It waits only if there are none."""
        deliveries = []
        with suppress(queue.Empty):
            deliveries.append(self._outbox.get(timeout=timeout))
            deliveries += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
        return deliveries

    def failure(self, most_seconds: float) -> str | None:
        """Why it will never finish another step, if that is so."""
        if (since := self._stepping_since) and time.monotonic() - since > most_seconds:
            return f"A step has taken over {most_seconds:g} s."
        return self._lost

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _deliver(self, events: list[Event]) -> None:
        if events:
            self._outbox.put(Delivery(time.perf_counter(), events))

    def _run(self) -> None:
        scheduler = self._batcher.scheduler
        while True:
            try:
                if self._inbox.empty() and not self._batcher.is_idle:
                    self._step()
                elif (message := self._inbox.get()) is None:
                    return self._fail_all(stopping())
                elif message[1]:
                    self._add(message[0])
                else:
                    scheduler.remove(message[0])
            except Exception as error:  # such as a lost GPU; a dead thread would hang every client
                self._fail_all(error)

    def _step(self) -> None:
        self._stepping_since, has_failed = time.monotonic(), True
        try:
            self._deliver(events := self._batcher.step())
            has_failed = any(event.error for event in events)
        finally:
            try:
                if has_failed:
                    self._batcher.require_device()
            except Exception as error:
                self._lost = f"The GPU takes no more work: {error}"
            self._stepping_since = None

    def _add(self, request: Request) -> None:
        try:
            self._batcher.scheduler.add(request)
        except TrtqError as error:
            self._deliver([Event(request, error=error)])

    def _fail_all(self, error: Exception) -> None:
        scheduler = self._batcher.scheduler
        for job in [*scheduler.waiting, *scheduler.running]:
            assert isinstance(job, Request)
            scheduler.remove(job, failed=True)
            self._deliver([Event(job, error=error)])

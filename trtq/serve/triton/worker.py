"""The thread that runs a session's steps, for callers on other threads."""

import queue
import threading
from collections.abc import Callable

from trtq.errors import TrtqError
from trtq.runtime.batcher import Batcher, Event, Request


class Worker:
    """Every request that is submitted gets a last event, unless it is cancelled first."""

    def __init__(self, batcher: Batcher, deliver: Callable[[Event], None]) -> None:
        self._batcher, self._deliver = batcher, deliver
        self._inbox: queue.SimpleQueue[tuple[Request, bool] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="trtq steps", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self._inbox.put((request, True))

    def cancel(self, request: Request) -> None:
        self._inbox.put((request, False))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        scheduler = self._batcher.scheduler
        while True:
            try:
                if self._inbox.empty() and not self._batcher.is_idle:
                    for event in self._batcher.step():
                        self._deliver(event)
                elif (message := self._inbox.get()) is None:
                    return self._fail_all(TrtqError("The server is stopping."))
                elif message[1]:
                    self._add(message[0])
                else:
                    scheduler.remove(message[0])
            except Exception as error:  # such as a lost GPU; a dead thread would hang every client
                self._fail_all(error)

    def _add(self, request: Request) -> None:
        try:
            self._batcher.scheduler.add(request)
        except TrtqError as error:
            self._deliver(Event(request, error=error))

    def _fail_all(self, error: Exception) -> None:
        scheduler = self._batcher.scheduler
        for job in [*scheduler.waiting, *scheduler.running]:
            assert isinstance(job, Request)
            scheduler.remove(job)
            self._deliver(Event(job, error=error))

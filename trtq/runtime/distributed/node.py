"""The workers that run on one host, as child processes that never outlive this one."""

import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import SECRET, Hosts, shared_secret
from trtq.runtime.distributed.store import LEAVING, LOADED, Store
from trtq.util import child
from trtq.util.cache import cache_folder
from trtq.util.signals import stop_signals
from trtq.util.threads import WAKE_SECONDS

_GRACE_SECONDS = 2  # for a rank to end by itself, and say why
_ASKING_SECONDS = 10


@dataclass(frozen=True)
class WorkerJob(child.ChildJob):
    bundle: str
    rank: int
    nodes: int
    address: str
    port: int

    def run(self) -> None:
        for number in stop_signals():  # they are for the process that started it, which drains
            signal.signal(number, signal.SIG_IGN)
        # Not at the top, because the process that only starts a node's ranks needs no torch.
        from trtq.runtime.distributed.worker import run_worker

        run_worker(Bundle.open(self.bundle), Hosts(self.nodes, self.address, self.port), self.rank)


class LocalWorkers:
    def __init__(
        self, bundle: Bundle, hosts: Hosts, ranks: range, on_failure: Callable[[TrtqError], None]
    ) -> None:
        self._children = child.Children(repeatable=False, secrets={SECRET: shared_secret(hosts)})
        self._on_failure = on_failure
        self._due: dict[int, float] = {}  # by when each rank must have had its next heartbeat
        self._is_stopped = False
        folder = str(bundle.folder.resolve())
        self._threads = [
            threading.Thread(target=self._run, args=(WorkerJob(folder, rank, *hosts),), daemon=True)
            for rank in ranks
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, job: WorkerJob) -> None:
        def alive(_: str, __: int, limit: int) -> None:
            self._due[job.rank] = time.monotonic() + limit + _GRACE_SECONDS

        log = cache_folder() / "logs" / f"rank-{job.rank}.log"
        try:
            self._children.run(job, f"The process of rank {job.rank}", log, alive)
        except TrtqError as error:
            if not self._is_stopped:
                self._on_failure(error)

    def frozen(self) -> int | None:
        due = self._due.copy()
        rank = min(due, key=due.__getitem__, default=None)
        return rank if time.monotonic() > due.get(rank or 0, math.inf) else None

    @property
    def is_whole(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def kill(self) -> None:
        self._is_stopped = True
        self._children.kill()

    def stop(self) -> None:
        """Once it returns, no rank of this node is left."""
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self.kill()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)


def run_node(bundle: Bundle, hosts: Hosts, ranks: range, signals: Sequence[int] = ()) -> None:
    """Run the workers of a host without rank 0, until that stops. It raises if a rank fails.

    At the first of `signals` it has node 0 drain, and at the second it stops at once.
    """
    failures: list[TrtqError] = []
    node, is_draining = LocalWorkers(bundle, hosts, ranks, failures.append), False
    try:
        while node.is_whole:
            if signals:
                is_draining = is_draining or _ask_to_drain(hosts)
                if len(signals) > 1 or not is_draining:
                    return node.kill()
            if rank := node.frozen():
                raise TrtqError(f"Rank {rank} has stopped answering, so it was killed.")
            time.sleep(WAKE_SECONDS)
    except BaseException:
        node.kill()
        raise
    finally:
        node.stop()
    if failures:
        raise failures[0]


def _ask_to_drain(hosts: Hosts) -> bool:
    """The result is False if node 0 can have no requests."""
    with suppress(TrtqError):
        store = Store(hosts, _ASKING_SECONDS, waits=False)
        if store.check([LOADED]):
            store.set(LEAVING, "")
            return True
    return False


if __name__ == "__main__":
    child.serve(WorkerJob)

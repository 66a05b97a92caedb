"""The followers that run on one host, as child processes that never outlive this one."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import SECRET, Hosts, shared_secret
from trtq.runtime.distributed.store import LEAVING, LOADED, Store
from trtq.runtime.distributed.worker import Worker
from trtq.util.cache import cache_folder
from trtq.util.child import Children
from trtq.util.threads import WAKE_SECONDS

_GRACE_SECONDS = 2  # for a rank to end by itself, and say why
_ASKING_SECONDS = 10


class LocalWorkers:
    def __init__(
        self, bundle: Bundle, hosts: Hosts, ranks: Iterable[int], on_failure: Callable[[str], None]
    ) -> None:
        self._children = Children(repeatable=False, secrets={SECRET: shared_secret(hosts)})
        self._on_failure = on_failure
        self._due: dict[int, float] = {}  # by when each rank must have had its next heartbeat
        self._is_stopped = False
        folder = str(bundle.folder.resolve())
        self._threads = [
            threading.Thread(target=self._run, args=(Worker(folder, rank, *hosts),), daemon=True)
            for rank in ranks
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, job: Worker) -> None:
        def alive(_: str, __: int, limit: int) -> None:
            self._due[job.rank] = time.monotonic() + limit + _GRACE_SECONDS

        log = cache_folder() / "logs" / f"rank-{job.rank}.log"
        try:
            self._children.run(job, f"The process of rank {job.rank}", log, alive)
        except TrtqError as error:
            if not self._is_stopped:
                self._on_failure(str(error))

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
    """A host that does not have rank 0. It returns when that stops, and raises if a rank fails.

    At the first of `signals` it has node 0 drain, and at the second it stops at once.
    """
    failures: list[str] = []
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
        raise TrtqError(failures[0])


def _ask_to_drain(hosts: Hosts) -> bool:
    """False if node 0 can have no requests."""
    with suppress(TrtqError):
        store = Store(hosts, _ASKING_SECONDS, waits=False)
        if store.check([LOADED]):
            store.set(LEAVING, "")
            return True
    return False

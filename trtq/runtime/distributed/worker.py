"""A rank other than 0. It runs as a child process, and does what rank 0 orders."""

import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import Hosts
from trtq.util import child
from trtq.util.signals import stop_signals

if TYPE_CHECKING:
    from trtq.runtime.distributed.executor import RankExecutor
    from trtq.runtime.distributed.heartbeat import Heartbeat
    from trtq.runtime.distributed.messages import Message
    from trtq.runtime.distributed.process_groups import ProcessGroup

_LAST_WORDS_SECONDS = 1  # the longest that it waits for a rank 0 that may be frozen


@dataclass(frozen=True)
class Worker(child.ChildJob):
    bundle: str
    rank: int
    nodes: int
    address: str
    port: int

    def run(self) -> None:
        for number in stop_signals():  # they are for the process that started it, which drains
            signal.signal(number, signal.SIG_IGN)
        # Not at the top, because the process that only starts a node's ranks needs no torch.
        from trtq.runtime.distributed.executor import RankExecutor
        from trtq.runtime.distributed.heartbeat import Heartbeat
        from trtq.runtime.distributed.process_groups import ProcessGroups
        from trtq.runtime.distributed.rendezvous import check_in, report_fault, report_kind
        from trtq.runtime.executors.availability import require_engine

        bundle, hosts = Bundle.open(self.bundle), Hosts(self.nodes, self.address, self.port)
        store, settings = check_in(hosts, self.rank, bundle)

        def end(message: str) -> NoReturn:
            def tell() -> None:
                with suppress(TrtqError):
                    report_fault(store, message)

            teller = threading.Thread(target=tell, daemon=True)
            teller.start()
            teller.join(_LAST_WORDS_SECONDS)
            child.fail(message)

        def beat() -> None:
            watch.beat(links.heartbeat.backend, lambda limit: child.report("alive", 0, limit))
            if not watch.failure:
                os._exit(0)

        watch = Heartbeat(self.rank, settings.timeout, end)
        try:
            if settings.executor == "engine":
                require_engine(bundle, hosts.nodes)
            parallel = bundle.manifest.contract.parallel
            links = ProcessGroups(store, hosts, parallel, self.rank, settings.timeout, watch.check)
            threading.Thread(target=beat, daemon=True).start()
            executor = RankExecutor(bundle, settings, links, watch)
            _obey(_messages(links.orders), bundle, executor, watch)
        except Exception as error:
            if "gloo" in str(error):  # another rank is gone, and the heartbeat says how
                time.sleep(_LAST_WORDS_SECONDS)
            with suppress(TrtqError):  # rank 0 may be gone
                report_kind(store, error)
            kind = "" if isinstance(error, TrtqError) else f"{type(error).__name__}: "
            watch.fail(f"Rank {self.rank} failed: {kind}{str(error)[:1500]}")
            threading.Event().wait()  # for the thread that failed first


def _messages(group: "ProcessGroup") -> Iterator["Message"]:
    """A thread receives them, so that rank 0 never waits for a rank that is busy."""
    from trtq.runtime.distributed.messages import receive

    inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(receive(group))
        except Exception as error:
            inbox.put(error)

    threading.Thread(target=listen, daemon=True).start()
    while not isinstance(message := inbox.get(), Exception):
        yield message
    raise message


def _obey(
    messages: Iterator["Message"], bundle: Bundle, executor: "RankExecutor", watch: "Heartbeat"
) -> None:
    from trtq.runtime.distributed.messages import Allocate, ChangeWeights, WarmUp
    from trtq.runtime.model_runner import ModelRunner

    runner: ModelRunner | None = None
    warming: Iterator[object] = iter(())
    for message in messages:
        with watch.working():
            if isinstance(message, Allocate):
                longest = {"max_seq_len": message.max_seq_len}
                runner = None  # its memory is needed
                contract = bundle.manifest.contract.model_copy(update=longest)
                runner = ModelRunner(contract, executor, sizes=message.sizes)
            elif isinstance(message, WarmUp) and message.longest:
                next(warming := executor.warming_up(message.longest), None)
            elif isinstance(message, WarmUp):
                deque(warming, 0)  # its shapes came as orders
            elif isinstance(message, ChangeWeights):
                executor.change_weights(*message)
            else:
                assert runner is not None
                runner.commit(runner.execute(message))


if __name__ == "__main__":
    child.serve(Worker)

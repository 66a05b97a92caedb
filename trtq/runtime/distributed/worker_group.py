"""Rank 0: it starts its host's other ranks, gives all of them their orders, and stops them."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from trtq.bundle.store import Bundle
from trtq.core.contract import Phase, Weight
from trtq.core.shapes import Shape
from trtq.errors import TrtqError
from trtq.runtime.distributed.executor import RankExecutor
from trtq.runtime.distributed.heartbeat import Heartbeat
from trtq.runtime.distributed.hosts import Hosts, identity, rank_timeout
from trtq.runtime.distributed.messages import Allocate, ChangeWeights, Message, WarmUp, send
from trtq.runtime.distributed.node import LocalWorkers
from trtq.runtime.distributed.process_groups import ProcessGroups
from trtq.runtime.distributed.rendezvous import (
    RankSettings,
    await_followers,
    open_store,
    reported_fault,
    reported_kind,
)
from trtq.runtime.distributed.store import LEAVING, LOADED
from trtq.runtime.executors.interface import Executor, RemoteWorkers
from trtq.runtime.first_use.check import Depth
from trtq.runtime.kv_cache.sizing import Sizes
from trtq.runtime.model_input import ModelInput

_CAUSE_SECONDS = 0.5  # for the rank that failed to say why, once its links have broken


class WorkerGroup(RemoteWorkers):
    """The other ranks, as rank 0 sees them."""

    def __init__(self, bundle: Bundle, hosts: Hosts, settings: RankSettings) -> None:
        parallel, ranks = bundle.manifest.contract.parallel, hosts.ranks_on(0, bundle)
        self.stages, self._timeout = parallel.pipeline, settings.timeout
        self._store = open_store(hosts, settings)
        self._ended: list[str] = []  # what this host's failed processes said
        self._cause: str | None = None
        self._is_settled = threading.Event()
        self.watch = Heartbeat(0, settings.timeout, self._on_failure)
        self._links: ProcessGroups | None = None
        self._beats: threading.Thread | None = None
        hosts = hosts._replace(port=self._store.port)
        self._node = LocalWorkers(bundle, hosts, ranks[1:], self._on_exit)
        self.executor: RankExecutor | None = None
        try:
            await_followers(self._store, parallel.gpus, settings.timeout, self.watch.check)
            links = ProcessGroups(
                self._store, hosts, parallel, 0, settings.timeout, self.watch.check
            )
            self._links = links
            self._beats = threading.Thread(
                target=self.watch.beat, args=(links.heartbeat.backend,), daemon=True
            )
            self._beats.start()
            self.executor = RankExecutor(bundle, settings, links, self.watch)
            self.watch.await_loaded()
            self._store.set(LOADED, "")
        except BaseException as error:
            try:
                self._end_with(error)
            finally:
                self.close()
            raise

    @property
    def failure(self) -> str | None:
        return self._cause

    @property
    def is_leaving(self) -> bool:
        """Another node has been told to stop, and waits for the open requests to end."""
        return LEAVING in self._store.held

    def _on_exit(self, message: str) -> None:
        self._ended.append(message := message.partition("\n")[0])  # its log has nothing more
        self.watch.fail(message)

    def _on_failure(self, message: str) -> None:
        time.sleep(_CAUSE_SECONDS)
        frozen = self._node.frozen()
        self._node.kill()
        killed = [text for text in self._ended if "it was killed" in text or "crashed" in text]
        cause = next(iter(killed), None) or reported_fault(self._store) or message
        self._cause = f"Rank {frozen} has stopped answering." if frozen else cause
        self._is_settled.set()
        if self._links:
            self._links.abandon()
            self._links.stop_gpus()

    def _end_with(self, error: BaseException) -> None:
        """After any error the ranks may be out of step, so all of them end."""
        is_own = not self.watch.failure and "gloo" not in str(error)
        kind = "" if isinstance(error, TrtqError) else f"{type(error).__name__}: "
        self.watch.fail(f"Rank 0 failed: {kind}{error}" if is_own else "A rank has ended.")
        self._is_settled.wait()
        if isinstance(error, Exception) and not is_own:
            raise reported_kind(self._store)(f"{self._cause} All ranks have stopped.") from None

    @contextmanager
    def in_step(self) -> Iterator[None]:
        try:
            with self.watch.working():
                yield
            self.watch.check()  # a GPU that was stopped leaves anything in its results
        except BaseException as error:
            self._end_with(error)
            raise

    def tell(self, message: Message) -> None:
        assert self._links is not None
        with self.in_step():
            send(self._links.orders, message)

    def allocate(self, sizes: Sizes, max_seq_len: int) -> None:
        self.tell(Allocate(sizes, max_seq_len))

    def order(self, orders: ModelInput) -> None:
        self.tell(orders)

    def close(self) -> None:
        if self.executor:  # a step that was launched ahead still needs the other ranks
            with suppress(TrtqError, RuntimeError), self.watch.working():
                self.executor.mark()()
        self.watch.stop()
        if self._beats and not self.watch.failure:
            self._beats.join(self._timeout)
        self._node.stop()
        if self.executor:
            self.executor.close()  # a traceback may keep it, and NCCL waits for its CUDA graphs
        self.executor = None
        if self._links:
            self._links.stop_gpus()
            self._links.await_stopped()


class DistributedExecutor(Executor):
    """The executor of a split bundle. The ranks stop when it is closed or freed."""

    def __init__(
        self,
        bundle: Bundle,
        executor: str,
        hosts: Hosts | None = None,
        *,
        depth: Depth = "first use",
        tapped: bool = False,
        twins: Sequence[Mapping[Phase, Path]] = (),
    ) -> None:
        hosts = hosts or Hosts()
        settings = RankSettings(
            bundle=identity(bundle),
            nodes=hosts.nodes,
            executor=executor,
            timeout=rank_timeout(),
            depth=depth,
            tapped=tapped,
            twins=[{phase: str(path) for phase, path in files.items()} for files in twins],
        )
        self.followers = self._team = WorkerGroup(bundle, hosts, settings)
        self._close = weakref.finalize(self, self._team.close)
        self.device, self.stage = self._own.device, self._own.stage
        self.checked = self._own.checked

    @property
    def _own(self) -> RankExecutor:
        if self._team.executor is None:
            raise TrtqError("The ranks have been stopped. Load the bundle again.")
        return self._team.executor

    def close(self) -> None:
        self._close()

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self._own.run(phase, feeds)

    def forget_addresses(self) -> None:
        with self._team.in_step():
            self._own.forget_addresses()

    def mark(self) -> Callable[[], object]:
        wait = self._own.mark()

        def watched() -> None:
            with self._team.in_step():
                wait()

        return watched

    def pad(self, shape: Shape) -> Shape:
        return self._own.pad(shape)

    def warming_up(self, longest: int) -> Iterator[Shape]:
        self._team.tell(WarmUp(longest))
        shapes = self._own.warming_up(longest)
        while True:
            with self._team.in_step():  # before the first and after the last, it waits for the GPU
                shape = next(shapes, None)
            if shape is None:
                break
            yield shape
        self._team.tell(WarmUp(None))

    def max_entries(self, table: str) -> int:
        return self._own.max_entries(table)

    def memory_for_caches(self) -> int:
        return self._own.memory_for_caches()

    def _change(self, weights: Sequence[Weight], factor: float | None) -> None:
        self._team.tell(change := ChangeWeights([weight.name for weight in weights], factor))
        self._own.change_weights(*change)

    def zero_weights(self, weights: Sequence[Weight]) -> None:
        self._change(weights, 0)

    def load_weights(self, weights: Sequence[Weight]) -> None:
        self._change(weights, None)

    def scale_weight(self, weight: Weight, factor: float) -> None:
        self._change([weight], factor)

"""The groups that one rank belongs to: gloo for the host, and NCCL for what an engine's GPU holds.

They are made directly and not by `init_process_group`, so that a process can load several bundles,
and have torch.distributed for itself too.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed

from trtq.core.target import Parallel
from trtq.errors import TrtqError
from trtq.runtime.distributed.hosts import PATIENCE, Hosts
from trtq.runtime.distributed.rendezvous import own_address, reported_fault
from trtq.runtime.distributed.store import Store
from trtq.util.privacy import take_no_more_connections
from trtq.util.threads import in_thread

dist: Any = torch.distributed  # which of its classes exist depends on torch's build
# A worker may be idle for any time. It is the heartbeat that finds a rank that is gone.
_FOR_EVER = timedelta(days=3650)
_POLL = timedelta(seconds=0.1)
_ABORT_SECONDS = 2


class PeerLost(torch.distributed.DistError):
    """A connection of gloo's broke. The fault is another rank's, and the heartbeat will name it."""


class ProcessGroup:
    """Tensors travel as bytes, because gloo has no FP8."""

    def __init__(self, backend: Any, on_gpu: bool, check: Callable[[], None]) -> None:
        self.backend, self._on_gpu, self._check = backend, on_gpu, check

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        self._wait(self.backend.broadcast(_as_bytes(tensor), root))

    def all_gather(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        """`whole` gets each rank's `part`, end to end."""
        self._wait(self.backend._allgather_base(_as_bytes(whole), _as_bytes(part)))

    def all_reduce(self, tensor: torch.Tensor, reduction: str) -> None:
        """It works in place, and on the current stream."""
        options = dist.AllreduceOptions()
        options.reduceOp, options.asyncOp = getattr(dist.ReduceOp, reduction.upper()), False
        if work := self.backend.allreduce([tensor], options):  # NCCL gives none
            self._wait(work)

    def gather_ints(self, own: Sequence[int]) -> list[list[int]]:
        whole = torch.empty(self.backend.size(), len(own), dtype=torch.int64)
        self.all_gather(torch.tensor(own, dtype=torch.int64), whole)
        return whole.tolist()

    def _wait(self, work: Any) -> None:
        """On the GPU it is the stream that waits. On the host, any rank's failure ends the wait."""
        while not (self._on_gpu or work.is_completed()):
            self._check()
            try:
                work.wait(_POLL)
            except RuntimeError:  # it timed out; or it failed, which the next wait raises
                continue
        try:
            work.wait()
        except RuntimeError as error:
            raise error if self._on_gpu else PeerLost(str(error)) from None


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class _TorchStore(dist.Store):  # type: ignore[misc]
    """gloo and NCCL exchange their addresses through it, and so through rank 0's store."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.set, self.get, self.add, self.check = store.set, store.get, store.add, store.check

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _listeners() -> set[int]:
    process = psutil.Process()
    find = getattr(process, "net_connections", None) or process.connections  # before psutil 6
    return {each.fd for each in find("tcp") if each.status == psutil.CONN_LISTEN}


class ProcessGroups:
    """Every rank makes them in the same order, because making one waits for its members."""

    def __init__(
        self,
        store: Store,
        hosts: Hosts,
        parallel: Parallel,
        rank: int,
        timeout: int,
        check: Callable[[], None],
    ) -> None:
        """`check` raises once any rank has failed."""
        self.parallel, self.rank, self.stage = parallel, rank, parallel.stage_of(rank)
        self._store, self._hosts, self._check = store, hosts, check
        self._patience = PATIENCE * timeout
        # A client does one thing at a time, and a group keeps it waiting until its members come.
        self._torch_store = _TorchStore(Store(hosts, 2 * self._patience))  # `_group` gives up first
        others = _listeners()
        self._interface = dist.ProcessGroupGloo.create_device(own_address(hosts), lazy_init=False)
        self._listeners = _listeners() - others
        self._groups: list[ProcessGroup] = []
        self._is_stopping, self._aborts = threading.Event(), list[threading.Thread]()
        self.heartbeat, self.messages, self.world = (
            self._group(name, range(parallel.gpus), None)
            for name in ("heartbeat", "messages", "world")
        )
        self.peers: ProcessGroup | None = None  # the ranks of its stage
        self.peers_on_host: ProcessGroup | None = None
        # Each is a pair of the same rank in two stages, with the sender first.
        self.previous_stage: ProcessGroup | None = None
        self.next_stage: ProcessGroup | None = None

    def connect(self, gpu: torch.device | None) -> None:
        """Make the groups that carry a step's tensors."""
        tensor, own = self.parallel.tensor, self.rank
        if gpu and self._hosts.nodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if gpu:  # or else torch's watchdog ends the whole process when a link breaks
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # it would poll the store
        if gpu and tensor > 1:
            self.peers_on_host = self._group("host", self.parallel.ranks_of(self.stage), None)
        if tensor > 1:
            self.peers = self._group("peers", self.parallel.ranks_of(self.stage), gpu)
        if self.stage:
            self.previous_stage = self._group("pair", (own + tensor, own), gpu)
        if self.stage < self.parallel.pipeline - 1:
            self.next_stage = self._group("pair", (own, own - tensor), gpu)
        # gloo would go on accepting anyone, and ends the process once that has no files left.
        for listener in self._listeners:
            take_no_more_connections(listener)

    def _group(self, name: str, ranks: Sequence[int], gpu: torch.device | None) -> ProcessGroup:
        """Neither library gives up on a member that never connects, so another thread waits."""
        deadline = time.monotonic() + self._patience

        def check() -> None:
            self._check()
            if fault := reported_fault(self._store):
                raise TrtqError(fault)
            if time.monotonic() > deadline:
                raise TrtqError(
                    f"The ranks met, but could not connect within {self._patience:g} s. "
                    "Let the hosts reach each other on every port, and not only that of --master."
                )

        store = dist.PrefixStore(f"{name} {ranks[0]}", self._torch_store)
        make = functools.partial(self._new_nccl, gpu) if gpu else self._new_gloo
        try:
            backend = in_thread(lambda: make(store, ranks.index(self.rank), len(ranks)), check)
        except BaseException:
            _keep(self._store)  # closing it would wake that thread, which is fatal as Python exits
            raise
        self._groups.append(group := ProcessGroup(backend, gpu is not None, self._check))
        return group

    def _new_gloo(self, *place: object) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = [self._interface], _FOR_EVER, 1
        try:
            return dist.ProcessGroupGloo(*place, options)
        except RuntimeError as error:
            raise PeerLost(str(error)) from None

    def _new_nccl(self, gpu: torch.device, *place: object) -> Any:
        torch.cuda.set_device(gpu)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _FOR_EVER
        backend = dist.ProcessGroupNCCL(*place, options)

        def abort() -> None:
            self._is_stopping.wait()
            backend.abort()

        # An abort waits for every kernel and CUDA graph, so each needs a thread of its own. It
        # starts now, because none can once Python is exiting.
        (thread := threading.Thread(target=abort, daemon=True)).start()
        self._aborts.append(thread)
        backend.allreduce([torch.zeros(1, device=gpu)]).wait()  # this makes its communicator
        return backend

    def communicator(self) -> object:
        """Wrap the NCCL communicator of this stage in the capsule that TensorRT takes.

        TensorRT holds the GIL until every peer has given it one. That would stop the heartbeat and
        the messages, so the peers first wait for each other here.
        """
        assert self.peers and self.peers_on_host
        self.peers_on_host.gather_ints([0])
        arguments = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(ctypes.py_object, *arguments)(("PyCapsule_New", ctypes.pythonapi))
        capsule: object = new(self.peers.backend._comm_ptr(), None, None)
        return capsule

    def stop_gpus(self) -> None:
        """It also ends kernels that are waiting for a rank that is gone. It returns at once."""
        self._is_stopping.set()

    def await_stopped(self) -> None:
        """Free the CUDA graphs first, since NCCL waits for those."""
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in self._aborts:
            thread.join(max(0, deadline - time.monotonic()))

    def abandon(self) -> None:
        """Never free the groups, because that would wait for a frozen rank's answer."""
        for group in self._groups:
            _keep(group.backend)


def _keep(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

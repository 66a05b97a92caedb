"""A bundle's engines in TensorRT's runtime, and the execution contexts that run them."""

import functools
import hashlib
import importlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtq.backends.interface import Backend
from trtq.core import gpus
from trtq.errors import TrtqError
from trtq.runtime.executors.kernel_cache import KernelCache
from trtq_plugins.registry import register


@functools.cache
def _logger(kind: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return kind(kind.WARNING)


class Submission(NamedTuple):
    stream: int
    graph: Hashable | None = None  # the CUDA graph that the step is for, if it is for one
    is_capturing: bool = False


class Engines:
    """They never run at once, so they share one workspace with each other and with the kernels."""

    def __init__(
        self,
        backend: Backend,
        paths: Sequence[Path],
        device: torch.device,
        min_workspace: int = 0,
        communicator: Callable[[], object] | None = None,
    ) -> None:
        trt = self._trt = importlib.import_module(backend.module)
        if backend.kernels == "plugins":
            register(trt)
        self._runtime, self._communicator = trt.Runtime(_logger(trt.Logger)), communicator
        self.loaded: dict[Path, Any] = {}
        digest = hashlib.sha256()
        for path in paths:
            digest.update(data := path.read_bytes())
            if (engine := self._runtime.deserialize_cuda_engine(data)) is None:
                raise TrtqError(
                    f"TensorRT could not load {path}. Rebuild it on this machine with "
                    "`trtq build` and the bundle's folder."
                )
            self.loaded[path] = engine
        self._kernels = None
        if backend.compiles_on_gpu:
            gpu = gpus.local_gpu()
            self._kernels = KernelCache(
                engine, digest.hexdigest(), trt.__version__, gpu and gpu.name
            )
            weakref.finalize(self, self._kernels.save)
        self.reserved = max(engine.device_memory_size_v2 for engine in self.loaded.values())
        size = max(self.reserved, min_workspace, 1)
        self.workspace = torch.empty(size, dtype=torch.uint8, device=device)

    def save_kernels(self) -> None:
        if self._kernels:
            self._kernels.save()

    def names(self, path: Path) -> list[str]:
        """An engine's inputs and outputs have these names."""
        engine = self.loaded[path]
        return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]

    def new_context(self, path: Path) -> "Context":
        trt, engine = self._trt, self.loaded[path]
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if self._kernels:
            self._kernels.attach(config)
            # Or a new shape runs on slower kernels, and a capture or a check sees only those.
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        handle = engine.create_execution_context(config)
        require(handle, f"create a context for {path.name}")
        if self._communicator:
            action = f"give {path.name} its ranks' communicator"
            require(handle.set_communicator(self._communicator()), action)
        handle.set_device_memory(self.workspace.data_ptr(), self.workspace.numel())
        return Context(handle, config, path.name)


class Context:
    """An execution context, which is told of a shape or an address only when that has changed."""

    def __init__(self, handle: Any, config: Any, label: str) -> None:
        self.handle, self._config, self._label = handle, config, label
        self._shapes: dict[str, Sequence[int]] = {}
        self._addresses: dict[str, int] = {}
        self._can_capture = True

    def shape(self, name: str, dims: Sequence[int]) -> None:
        if self._shapes.get(name) != dims:
            require(self.handle.set_input_shape(name, tuple(dims)), f"take {name} of shape {dims}")
            self._shapes[name] = dims

    def point(self, name: str, address: int) -> None:
        if self._addresses.get(name) != address:
            require(self.handle.set_tensor_address(name, address), f"bind {name}")
            self._addresses[name] = address

    def enqueue(self, launch: Submission) -> None:
        require(self._can_capture or not launch.is_capturing, f"capture {self._label}")
        require(self.handle.execute_async_v3(launch.stream), f"run {self._label}")
        # Only TensorRT-RTX can tell beforehand.
        if (
            launch.graph
            and not launch.is_capturing
            and hasattr(self.handle, "is_stream_capturable")
        ):
            self._can_capture = self.handle.is_stream_capturable(launch.stream)


def require(succeeded: object, action: str) -> None:
    """TensorRT reports a failure by its return value, and logs the cause."""
    if not succeeded:
        raise TrtqError(f"TensorRT could not {action}. Its own message is above.")

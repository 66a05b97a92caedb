"""The `engine` executor: the bundle's TensorRT engines, on the GPU."""

import functools
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from trtq.bundle import Bundle
from trtq.contract import Phase
from trtq.errors import TrtqError, require
from trtq.gpus import BACKEND_MODULES
from trtq.runtime.executor import TORCH_DTYPES
from trtq.text import human_bytes
from trtq_plugins.registry import register


def upload_weights(bundle: Bundle, device: torch.device) -> dict[str, torch.Tensor]:
    """Each weight's bytes on the device, stacked on the way and held once for both engines."""
    tensors = bundle.tensors()
    by_content: dict[object, torch.Tensor] = {}
    weights = [weight for weight in bundle.manifest.contract.weights if not weight.embedded]
    for weight in weights:
        if weight.content in by_content:
            continue
        buffer = by_content[weight.content] = torch.empty(
            weight.size, dtype=torch.uint8, device=device
        )
        offset = 0
        for piece in weight.pieces(tensors):
            with warnings.catch_warnings():  # torch warns of a read-only array, and only reads it
                warnings.simplefilter("ignore", UserWarning)
                buffer[offset : offset + piece.size].copy_(torch.from_numpy(piece))
            offset += piece.size
    return {weight.name: by_content[weight.content] for weight in weights}


def free_memory(device: torch.device) -> int:
    """With what torch holds and does not use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


@functools.cache
def _logger(kind: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return kind(kind.WARNING)


class EngineExecutor:
    device = torch.device("cuda", 0)

    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        trt = importlib.import_module(BACKEND_MODULES[manifest.target.backend])
        needed = manifest.memory.weights_bytes + (manifest.memory.scratch_bytes or 0)
        free = free_memory(self.device)
        if needed > free:
            raise TrtqError(
                f"{manifest.model} needs {human_bytes(needed)} of GPU memory for weights and "
                f"scratch, and {human_bytes(free)} are free. Free some, or use a larger GPU."
            )

        if manifest.target.has_plugins:
            require("Running plugins", "tensorrt", "cuda")
            register(trt)
        self._runtime = trt.Runtime(_logger(trt.Logger))
        self._engines: dict[Phase, Any] = {}
        for entry in manifest.engines:
            engine = self._runtime.deserialize_cuda_engine(
                (bundle.folder / entry.path).read_bytes()
            )
            if engine is None:
                raise TrtqError(
                    f"TensorRT could not load {entry.path}. Rebuild it on this machine with "
                    "`trtq build` and the bundle's folder."
                )
            self._engines[entry.phase] = engine

        # TensorRT synchronizes needlessly on the default stream.
        self._stream = torch.cuda.Stream(self.device)
        self._weights = upload_weights(bundle, self.device)
        scratch = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._scratch = torch.empty(max(scratch, 1), dtype=torch.uint8, device=self.device)
        self._outputs = {t["name"]: t["dtype"] for t in bundle.io() if t["direction"] == "output"}
        self._contexts: dict[Phase, Any] = {}
        self._inputs: dict[Phase, list[str]] = {}
        self._bound: dict[tuple[Phase, str], tuple[int, torch.Size]] = {}
        for phase, engine in self._engines.items():
            context = engine.create_execution_context(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            _require(context, f"create a context for the {phase} engine")
            context.set_device_memory(self._scratch.data_ptr(), scratch)
            names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            for name in self._weights.keys() & names:
                _require(
                    context.set_tensor_address(name, self._weights[name].data_ptr()), f"bind {name}"
                )
            self._contexts[phase] = context
            self._inputs[phase] = [
                n for n in names if n not in self._weights and n not in self._outputs
            ]

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        context = self._contexts[phase]
        for name in self._inputs[phase]:
            binding = feeds[name].data_ptr(), feeds[name].shape
            if self._bound.get((phase, name)) != binding:  # the pools never move
                shape = tuple(binding[1])
                _require(context.set_input_shape(name, shape), f"take {name} of shape {shape}")
                _require(context.set_tensor_address(name, binding[0]), f"bind {name}")
                self._bound[phase, name] = binding
        outputs = {}
        for name, dtype in self._outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            outputs[name] = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self.device)
            _require(context.set_tensor_address(name, outputs[name].data_ptr()), f"bind {name}")

        caller = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(caller)
        _require(context.execute_async_v3(self._stream.cuda_stream), f"run the {phase} engine")
        caller.wait_stream(self._stream)
        return outputs


def _require(succeeded: object, action: str) -> None:
    """TensorRT reports a failure by its return value, and logs the cause."""
    if not succeeded:
        raise TrtqError(f"TensorRT could not {action}. Its own message is above.")

"""Does this TensorRT run any engine on this GPU? One matrix product, with none of trtq's code."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

from devtools.gpu.isolated import Result
from devtools.kernels.checks import Device

_SIZE = 64


def _graph() -> bytes:
    x, weight, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT16, [_SIZE, _SIZE]) for name in "xwy"
    )
    product = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)
    graph = helper.make_graph([product], "probe", [x, weight], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return model.SerializeToString()


def _required(value: Any, action: str) -> Any:
    if not value:
        raise RuntimeError(f"TensorRT could not {action}; the log has its message")
    return value


def probe(device: Device, module: str, capability: str | None) -> Iterator[Result]:
    """`capability` names one of TensorRT-RTX's. Without one, a builder takes its own default."""
    trt = importlib.import_module(module)
    logger = trt.Logger(trt.Logger.INFO)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    _required(parser.parse(_graph()), "parse the graph")
    config = builder.create_builder_config()
    if capability:
        config.num_compute_capabilities = 1
        chosen = getattr(trt.ComputeCapability, capability, trt.ComputeCapability.CURRENT)
        _required(config.set_compute_capability(chosen, 0), f"target {chosen.name}")
    serialized = _required(builder.build_serialized_network(network, config), "build an engine")
    if device.is_rehearsal:
        yield Result("", "passed", f"{trt.__version__} built an engine, which was not run")
        return

    runtime = trt.Runtime(logger)
    engine = _required(runtime.deserialize_cuda_engine(serialized), "load its engine")
    context = _required(engine.create_execution_context(), "create a context")
    # Small whole numbers, whose products and sums float16 holds exactly.
    x, weight = np.random.default_rng(0).integers(-3, 4, (2, _SIZE, _SIZE))
    tensors = [torch.tensor(a, dtype=torch.float16, device="cuda") for a in (x, weight, 0 * x)]
    for name, tensor in zip("xwy", tensors, strict=True):
        _required(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
    _required(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "run its engine")
    if np.array_equal(tensors[2].cpu().numpy(), x @ weight.T):
        yield Result("", "passed", f"{trt.__version__} runs an engine on sm_{device.sm}")
    else:
        yield Result("", "failed", f"{trt.__version__} ran an engine, and its product is wrong")

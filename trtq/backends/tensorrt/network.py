"""One graph -> one serialized engine and its layer report, with TensorRT or TensorRT-RTX."""

import functools
import json
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx

from trtq.checkpoint.tensors import Tensors, open_tensors
from trtq.checkpoint.views import weight_bytes
from trtq.core.contract import Weight
from trtq.core.dtypes import DTYPES, Array
from trtq.core.findings import Findings
from trtq.errors import NoRoomError, TrtqError, lacks_memory

ENGINE_FILE, REPORT_FILE, _FACTS_FILE = "engine", "layers.txt", "facts.json"

Ranges = Mapping[str, tuple[int, int, int]]  # as `Contract.ranges` gives them


class BuildFacts(NamedTuple):
    scratch_bytes: int
    seconds: float  # inside TensorRT's calls

    @staticmethod
    def read(folder: Path) -> "BuildFacts":
        return BuildFacts(**json.loads((folder / _FACTS_FILE).read_text()))


def build_engine(
    trt: Any,
    model: onnx.ModelProto,
    embedded: dict[str, Array],
    ranges: Ranges,
    out: Path,
    *,
    sm: int | None,
    is_segment: bool = False,
) -> None:
    """Write an engine, its layer report and its facts into `out`. No `sm` means the local GPU."""
    serialized, logger = model.SerializeToString(), _logger(trt)
    logger.reset()
    with (out / ENGINE_FILE).open("wb") as file, ThreadPoolExecutor(1) as thread:
        # A new thread gets a new heap, so the builder's objects land at the same addresses each
        # time, whatever the imports and paths were. The engine's bytes depend on them.
        given = (trt, logger, serialized, embedded, _shapes(model, ranges), sm, is_segment, file)
        start = time.perf_counter()
        thread.submit(_run_builder, *given).result()
        seconds = time.perf_counter() - start
    if logger.ignored_inputs:
        raise TrtqError(f"the builder ignored an input of the graph: {logger.ignored_inputs[0]}")
    report, scratch = logger.layers, logger.scratch_bytes
    if not report:
        report, scratch = _inspect(trt, logger, out / ENGINE_FILE)
    (out / REPORT_FILE).write_text(report)
    (out / _FACTS_FILE).write_text(json.dumps(BuildFacts(scratch, seconds)._asdict()))


def _inspect(trt: Any, logger: Any, path: Path) -> tuple[str, int]:
    """The log's report is no documented interface. The inspector is one, but it needs the GPU."""
    runtime = trt.Runtime(logger)
    if (engine := runtime.deserialize_cuda_engine(path.read_bytes())) is None:
        raise TrtqError(f"{trt.__name__} {trt.__version__} gave no layer report to audit.")
    inspector = engine.create_engine_inspector()
    report = inspector.get_engine_information(trt.LayerInformationFormat.ONELINE)
    return report, engine.device_memory_size_v2


def _run_builder(
    trt: Any,
    logger: Any,
    serialized: bytes,
    embedded: dict[str, Array],
    shapes: dict[str, list[tuple[int, ...]]],
    rtx_sm: int | None,
    is_segment: bool,
    file: BinaryIO,
) -> None:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    parsed = (
        parser.load_model_proto(serialized)
        and all(parser.load_initializer(n, a.ctypes.data, a.nbytes) for n, a in embedded.items())
        and parser.parse_model_proto()
    )
    if not parsed:
        reason = parser.get_error(0) if parser.num_errors else logger.first_error()
        raise TrtqError(f"{trt.__name__} {trt.__version__} refused the graph: {reason}")
    for layer in network:
        # Where there is no fused kernel (float32, an odd head size), separate ones will do.
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 is asked for only where 10 bits are too few
    if is_segment:
        config.max_aux_streams = 0  # the runtime's kernels come between, on one stream
    if rtx_sm:  # an engine that allocates as it runs cannot be captured
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    profile = builder.create_optimization_profile()
    for name, min_opt_max in shapes.items():
        profile.set_shape(name, *min_opt_max)
    config.add_optimization_profile(profile)
    if rtx_sm:  # TensorRT proper builds for the GPU that it finds
        config.num_compute_capabilities = 1
        # Only scripts/gpu_check.py asks for a GPU that TensorRT-RTX does not list.
        capabilities = trt.ComputeCapability
        config.set_compute_capability(getattr(capabilities, f"SM{rtx_sm}", capabilities.CURRENT), 0)

    writer = _writer(trt, file)
    built = builder.build_serialized_network_to_stream(network, config, writer)
    if writer.error:
        raise writer.error
    if not built:
        kind = NoRoomError if any(map(lacks_memory, logger.errors)) else TrtqError
        raise kind(f"{trt.__name__} {trt.__version__} built no engine: {logger.first_error()}")


def embed_weights(
    model: onnx.ModelProto,
    weights: Mapping[str, Weight],
    checkpoint: str,
    by_rank: str | None = None,
) -> dict[str, Array]:
    """Turn these inputs into constants whose bytes stay outside the model."""
    if not weights:
        return {}
    tensors = _tensors_in(checkpoint)
    if by_rank:
        tensors = tensors.with_file(Path(by_rank))
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    for name, weight in weights.items():
        constant = model.graph.initializer.add(
            name=name,
            dims=weight.shape,
            data_type=DTYPES[weight.dtype].onnx,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        constant.external_data.add(key="location", value="memory")
    return {name: weight_bytes(weight, tensors) for name, weight in weights.items()}


@functools.cache
def _tensors_in(checkpoint: str) -> Tensors:
    tensors = open_tensors(Path(checkpoint), Findings())
    assert tensors is not None
    return tensors


def _shapes(model: onnx.ModelProto, ranges: Ranges) -> dict[str, list[tuple[int, ...]]]:
    """Each input that varies has a min, an opt and a max shape."""
    shapes = {}
    for value in model.graph.input:
        axes = value.type.tensor_type.shape.dim
        if any(axis.dim_param for axis in axes):
            spans = [ranges[a.dim_param] if a.dim_param else (a.dim_value,) * 3 for a in axes]
            shapes[value.name] = list(zip(*spans, strict=True))
    return shapes


@functools.cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def reset(self) -> None:
            self.layers = ""
            self.scratch_bytes = 0
            self.errors: list[str] = []
            self.ignored_inputs: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if message.startswith("Layers:"):
                self.layers = message
            elif message.startswith("Total Activation Memory"):
                self.scratch_bytes = int(re.findall(r"\d+", message)[0])
            elif int(severity) <= int(trt.ILogger.WARNING):
                print(message)
                if int(severity) <= int(trt.ILogger.ERROR):
                    self.errors.append(message)
                if "Unused Input" in message:
                    self.ignored_inputs.append(message)

        def first_error(self) -> str:
            # Without a GPU, any failure is followed by a complaint about the CUDA driver.
            causes = [error for error in self.errors if "catchCudaError" not in error]
            return next(iter(causes + self.errors), "it gave no reason.")

    return Logger()


def _writer(trt: Any, file: BinaryIO) -> Any:
    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        error: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # it cannot cross TensorRT's C++ frames
                self.error = error
                return -1

    return Writer()

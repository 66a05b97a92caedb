"""Plugins on the CPU: their own `enqueue`, with Triton's interpreter in the place of each cubin.

The interpreter holds bfloat16 and FP8 as integers, and converts and multiplies them wrongly. Those
three operations are done here with ml_dtypes.
"""

import ctypes

import ml_dtypes
import numpy as np
import onnx
import torch
import triton.language as tl
from kernel_cases import DTYPES, Case
from kernel_check import bind
from onnx.reference.op_run import OpRun
from triton.runtime import interpreter

from trtq import dtypes
from trtq.bundle import graph_path
from trtq.contract import PHASES
from trtq.graph.plugins import with_plugins
from trtq.graph.tensor import described
from trtq.runtime import evaluator
from trtq.runtime.executor import Executor, to_numpy, to_torch
from trtq_plugins.compiler import function_of
from trtq_plugins.ops import OPS
from trtq_plugins.plugin import Plugin
from trtq_plugins.program import Program

_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
_Builder = interpreter.InterpreterBuilder
_binary_op = _Builder.binary_op


def _values(handle):
    narrow = _NARROW.get(handle.dtype.scalar.name)
    return handle.data.view(narrow).astype(np.float32) if narrow else handle.data


def _handle(values, dtype):
    stored = interpreter._get_np_dtype(dtype)
    return interpreter.TensorHandle(
        values.astype(_NARROW.get(dtype.name, stored)).view(stored), dtype
    )


def _cast(builder, source, kind, rounding=None):
    return _handle(_values(source), kind.scalar)


def _dot(builder, a, b, total, *precision):
    return _handle(np.matmul(_values(a), _values(b), dtype=np.float32) + total.data, tl.float32)


def _binary(builder, a, b, op):
    if a.dtype.scalar.name in _NARROW:
        return _handle(op(_values(a), _values(b)), a.dtype.scalar)
    return _binary_op(builder, a, b, op)


_Builder.cast_impl = _Builder.create_fp_to_fp = _cast
_Builder.create_dot, _Builder.binary_op = _dot, _binary


# Each call of a device function would patch the language anew, which takes most of the time.
_patched = set()


def _call(function, *arguments, **keywords):
    if function.fn.__module__ not in _patched:
        _patched.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **keywords)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """It takes `int` of an array of one number, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter.InterpretedFunction.__call__ = _call
interpreter._patch_lang_tensor = _patch_tensor


def _function(kernel):
    def at(address, kind):
        dtype = torch.int32 if kind == "*fp4" else DTYPES[kind[1:]]
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)

    def launch(grid, arguments, stream):
        passed = {
            name: value if kernel.types[name] == "int32" else at(value, kernel.types[name])
            for name, value in arguments.items()
        }
        _patched.clear()
        with np.errstate(all="ignore"):
            function_of(kernel)[tuple(grid)](**passed, **kernel.constants)

    return launch


def interpreted(program):
    plugin = Plugin(program, {})
    plugin.functions = [_function(entry.kernel) for entry in program.launches]
    return plugin


class _Node(OpRun):
    op_domain = "trtq"

    def _run(self, *arrays, program, plugin_namespace, plugin_version):
        plugin = interpreted(Program.from_json(program))
        inputs = {}
        for buffer, array in zip(plugin.program.inputs, arrays, strict=True):
            assert (
                array.dtype
                == dtypes.DTYPES["int32" if buffer.dtype == "fp4" else buffer.dtype].numpy
            )
            in_place = buffer.name == "pool"
            inputs[buffer.name] = to_torch(array) if in_place else to_torch(array).clone()
        enqueue, y = bind(plugin, Case("", inputs))
        enqueue()
        return (to_numpy(y),)


class PluginExecutor(Executor):
    """Runs the graph that the tensorrt backend builds, with its plugins interpreted."""

    def __init__(self, bundle):
        contract, tensors, self.programs = bundle.manifest.contract, bundle.tensors(), {}
        for phase in PHASES:
            graph, _ = with_plugins(onnx.load(bundle.folder / graph_path(phase)), contract, phase)
            declared = {value.name: described(value.type) for value in graph.graph.input}
            weights = {  # the same bytes, as this graph declares them
                w.name: (
                    w.name,
                    lambda w=w, d=declared: dtypes.from_bytes(w.raw(tensors), *d[w.name]),
                )
                for w in contract.weights
            }
            nodes = [type(op, (_Node,), {}) for op in OPS]
            self.programs[phase] = evaluator.Program(
                graph, weights, evaluator.Constants(2**30), "as_typed", nodes
            )

    def run(self, phase, feeds):
        program = self.programs[phase]
        outputs = program.run({name: to_numpy(feeds[name]) for name in program.inputs})
        return {name: to_torch(array) for name, array in outputs.items()}

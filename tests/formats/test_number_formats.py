"""FP8 and NVFP4 in the graph, against their definitions and against ModelOpt."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from modelopt.torch.quantization.tensor_quant import fp8_eager

from devtools import producers
from trtq.core.dtypes import from_bytes
from trtq.formats.fp8 import dequantize
from trtq.graph.packed import Packed
from trtq.graph.quantization import quantize, round_to_fp4
from trtq.graph.tensor import Graph
from trtq.runtime.executors.evaluator import Constants, Evaluator

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROWS = arrays(np.float32, (3, 32), elements=st.floats(-1000, 1000, width=32))
POWERS_OF_TWO = st.integers(-10, 3).map(lambda exponent: np.float32(2.0**exponent))


def e4m3(code):
    sign, exponent, mantissa = code >> 7, (code >> 3) & 15, code & 7
    magnitude = (
        mantissa / 8 * 2.0**-6 if exponent == 0 else (1 + mantissa / 8) * 2.0 ** (exponent - 7)
    )
    return -magnitude if sign else magnitude


def evaluate(function, **inputs):
    graph = Graph()
    tensors = [graph.input(name, dtype, array.shape) for name, (dtype, array) in inputs.items()]
    graph.output("y", function(*tensors))
    program = Evaluator(graph.to_model("test"), {}, Constants(0), "as_typed")
    return program.run({name: array for name, (_, array) in inputs.items()})["y"]


def test_every_fp4_code_times_every_finite_scale_is_exact():
    scale_codes = np.array([code for code in range(256) if code & 127 != 127], np.uint8)
    row = np.array([low | (low + 1) << 4 for low in range(0, 16, 2)], np.uint8)
    rows = len(scale_codes)
    actual = evaluate(
        lambda codes, scales: Packed(codes, scales, (1, 16)).unpack(),
        codes=("fp4", from_bytes(np.tile(row, rows), "fp4", (rows, 16))),
        scales=("fp8", from_bytes(scale_codes, "fp8", (rows, 1))),
    )
    np.testing.assert_array_equal(actual, np.outer([e4m3(int(c)) for c in scale_codes], E2M1))


@given(ROWS, POWERS_OF_TWO)
def test_fp8_rounding_is_modelopts(x, scale):
    def round_trip(x):
        return dequantize(quantize(x, x.like(scale)), x.like(scale), "float32")

    expected = fp8_eager(torch.tensor(x), torch.tensor(scale * 448))
    np.testing.assert_array_equal(evaluate(round_trip, x=("float32", x)), expected)


@given(ROWS, POWERS_OF_TWO)
def test_nvfp4_rounding_is_modelopts(x, scale):
    x = x * scale
    x[:, ::16] = 2 * scale  # ModelOpt gives a block of zeros a scale of its own choosing
    expected = producers.round_to_nvfp4(torch.tensor(x), torch.tensor(scale))
    np.testing.assert_array_equal(
        evaluate(lambda x: round_to_fp4(x, x.like(scale)), x=("float32", x)), expected
    )


def test_nvfp4_saturates_and_keeps_zeros():
    x = np.zeros((1, 32), np.float32)
    x[0, 16:18] = 1e9, -1e9
    actual = evaluate(lambda x: round_to_fp4(x, x.like(0.5)), x=("float32", x))
    np.testing.assert_array_equal(actual, np.sign(x) * 6 * 448 * 0.5)

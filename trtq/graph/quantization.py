"""Rounding activations to FP8 and NVFP4, in forms that TensorRT turns into quantized kernels."""

from trtq.core.dtypes import DTYPES
from trtq.formats.fp8 import FP8_MAX, dequantize
from trtq.formats.nvfp4 import NVFP4_BLOCK, dequantize_nvfp4
from trtq.graph.collectives import all_reduce
from trtq.graph.tensor import Tensor


def quantize(x: Tensor, step: float = 1.0) -> Tensor:
    """Round float32 to FP8. TensorRT takes only a constant scale, so a model's own goes before."""
    return x.op("QuantizeLinear", x.like(step), output_dtype=DTYPES["fp8"].onnx)


def fp8_values(codes: Tensor, dtype: str) -> Tensor:
    """Every type of float holds the unscaled values exactly."""
    return dequantize(codes, codes.graph.constant(1, "float32"), dtype)


def token_scales(x: Tensor, ranks: int) -> Tensor:
    """Each row's own FP8 scale. With several `ranks`, each of them has a part of every row."""
    return (all_reduce(x.op("Abs").max(-1, keep=True), ranks, "max") / FP8_MAX).at_least(2.0**-100)


def to_fp8_codes(x: Tensor, scale: Tensor, step: float = 1.0) -> Tensor:
    """Round float32 rows over their scales. `step` is a power of two that DQ must get too."""
    ratios = x / scale
    return quantize(ratios if step == 1 else ratios * step, step)


def round_to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return fp8_values(to_fp8_codes(x, scale), "float32")


def round_in_groups(x: Tensor, group: int) -> Tensor:
    """Round float32 rows to FP8 and back. Each `group` of columns has a scale of its own."""
    width = x.width()
    groups = -(-width // group)
    parts = x.pad(-1, groups * group - width).reshape(-1, group)
    scale = token_scales(parts, ranks=1)
    rounded = round_to_fp8(parts, scale) * scale
    rows = rounded.reshape(*map(x.size, range(len(x.shape) - 1)), groups * group)
    return rows.slice(0, width)


def round_to_fp4(x: Tensor, scale: Tensor) -> Tensor:
    """Quantize [..., width] to NVFP4, with block scales found at run time, and back."""
    blocks = (*x.shape[:-1], x.width() // NVFP4_BLOCK)
    codes, block_scales = x.graph.node(
        "TRT_FP4DynamicQuantize",
        [x, scale],
        domain="trt",
        types=[("fp4", x.shape), ("fp8", blocks)],
        axis=-1,
        block_size=NVFP4_BLOCK,
        scale_type=DTYPES["fp8"].onnx,
    )
    return dequantize_nvfp4(codes, block_scales, scale)

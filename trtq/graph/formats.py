"""FP8 and NVFP4 as graph nodes, in the forms that TensorRT turns into quantized kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtq.checkpoint.stored import Stored
from trtq.dtypes import DTYPES, FP8_MAX, NVFP4_BLOCK
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor


def quantize(x: Tensor, scale: Tensor) -> Tensor:
    return x.op("QuantizeLinear", scale, output_dtype=DTYPES["fp8"].onnx)


def dequantize(codes: Tensor, scale: Tensor, dtype: str) -> Tensor:
    """FP8 with one scale, or one for each row. Scales stay float32 whatever `dtype` is."""
    per_row = {"axis": 0} if scale.shape else {}
    return codes.op("DequantizeLinear", scale, output_dtype=DTYPES[dtype].onnx, **per_row)


def round_to_fp8(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Float32 rows over their scales, rounded to FP8; and those scales, by default each row's own.

    Q and DQ take only constant scales, so one that varies goes around them.
    """
    scale = scale or (x.op("Abs").max(-1, keep=True) / FP8_MAX).at_least(2.0**-100)
    one = x.like(1.0)
    return dequantize(quantize(x / scale, one), one, "float32"), scale


def dequantize_fp4(codes: Tensor, block_scales: Tensor, scale: Tensor) -> Tensor:
    """To float32: the builder has no rule for an FP4 DequantizeLinear straight to 16 bits."""
    scales = dequantize(block_scales, scale, "float32")
    return codes.op("DequantizeLinear", scales, axis=len(codes.shape) - 1, block_size=NVFP4_BLOCK)


def round_to_fp4(x: Tensor, scale: Tensor) -> Tensor:
    """Quantize [tokens, width] to NVFP4, with block scales found at run time, and back."""
    blocks = (x.shape[0], x.width() // NVFP4_BLOCK)
    codes, block_scales = x.graph.node(
        "TRT_FP4DynamicQuantize",
        [x, scale],
        domain="trt",
        types=[("fp4", x.shape), ("fp8", blocks)],
        axis=-1,
        block_size=NVFP4_BLOCK,
        scale_type=DTYPES["fp8"].onnx,
    )
    return dequantize_fp4(codes, block_scales, scale)


class Packed(NamedTuple):
    """A weight as it lies in GPU memory: [rows, columns], or a bank [experts, rows, columns]."""

    codes: Tensor
    scales: Tensor | None  # one for each block
    block: tuple[int, int] | None

    def unpack(self, pick: Tensor | None = None) -> Tensor:
        """Its values before any global scale; with `pick`, only those experts'.

        TensorRT fuses a Gather that follows DequantizeLinear, and refuses one that precedes it.
        """
        codes, scales = self.codes, self.scales
        one = codes.graph.constant(1, "float32")
        if codes.dtype == "fp4":
            assert scales is not None
            values, scales = dequantize_fp4(codes, scales, one), None
        else:
            values = dequantize(codes, one, "float32") if codes.dtype == "fp8" else codes
        if pick:
            values, scales = values.take(pick), scales and scales.take(pick)
        if scales and self.block:
            for axis, span in zip((-2, -1), self.block, strict=True):
                if 1 < span < codes.width(axis):  # a last block may be partial
                    blocks = codes.graph.constant(np.arange(codes.width(axis)) // span, "int32")
                    scales = scales.take(blocks, axis)
            values = values * scales
        return values


def packed(
    step: Step,
    name: str,
    parts: Sequence[Stored],
    dtype: str,
    *,
    experts: int = 0,
    embed_scales: bool = False,
) -> Packed:
    """The input that holds `parts` stacked row on row. With `experts`, their names hold `{}`."""
    first = parts[0]
    bank = [experts] if experts else list(first.shape[:-2])
    rows, columns = sum(part.shape[-2] for part in parts), first.shape[-1]
    stored_as = {"nvfp4": "fp4", "fp8": "fp8"}.get(first.format, dtype)
    tensors = [part.weight for part in parts]
    codes = step.weight(
        f"{name}.weight", stored_as, [*bank, rows, columns], tensors, experts=experts
    )
    if first.block is None:
        return Packed(codes, None, None)
    grid = [-(-rows // first.block[0]), -(-columns // first.block[1])]
    scales = step.weight(
        f"{name}.weight_scale",
        "fp8" if first.format == "nvfp4" else "float32",
        bank + grid,
        [part.scales or "" for part in parts],
        experts=experts,
        embedded=embed_scales,
    )
    return Packed(codes, scales, first.block)

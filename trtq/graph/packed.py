"""Weights as inputs of a graph, in the format that they have in GPU memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtq.formats import FORMATS, format_with
from trtq.formats.stored import Stored
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor


class Packed(NamedTuple):
    """A weight as it lies in GPU memory: [rows, columns], or a bank [experts, rows, columns]."""

    codes: Tensor
    scales: Tensor | None  # one for each block
    block: tuple[int, int] | None

    def unpack(self, pick: Tensor | None = None) -> Tensor:
        """Unpack the values before any global scale; with `pick`, only those experts'.

        TensorRT fuses a Gather that follows DequantizeLinear, and refuses one that precedes it.
        """
        codes, scales = self.codes, self.scales
        one = codes.graph.constant(1, "float32")
        values = codes
        if format_ := format_with(codes.dtype, scales.dtype if scales else None):
            values, scales = format_.unpack(codes, scales, one)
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
    format_ = FORMATS.get(first.format)
    stored_as = format_.codes if format_ else dtype
    tensors = [part.weight for part in parts]
    codes = step.weight(
        f"{name}.weight",
        stored_as,
        [*bank, rows, columns],
        tensors,
        experts=experts,
        shard_specs=[part.weight_shard for part in parts],
        transposed=first.transposed,
    )
    if format_ is None or first.block is None:
        return Packed(codes, None, None)
    grid = [-(-rows // first.block[0]), -(-columns // first.block[1])]
    scales = step.weight(
        f"{name}.weight_scale",
        format_.scales,
        bank + grid,
        [part.scales or "" for part in parts],
        experts=experts,
        embedded=embed_scales,
        shard_specs=[part.scales_shard for part in parts],
        transposed=first.transposed,
    )
    return Packed(codes, scales, first.block)

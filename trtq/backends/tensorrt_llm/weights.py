"""A module's tensors for TensorRT-LLM: cut to a rank, rounded to a shared scale, or wide."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtq.checkpoint import numbers
from trtq.checkpoint.stored import Stored
from trtq.checkpoint.tensors import Tensors
from trtq.dtypes import DTYPES, NVFP4_BLOCK, Array
from trtq.precision.convert import Conversion
from trtq.precision.plan import Plan

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(DTYPES["fp8"].numpy).astype(np.float32)
_SAMPLE = 2**20  # values of a weight that is measured and not rewritten


@dataclass(frozen=True)
class Part:
    """Some rows and columns of a stored weight, under the global scale `scale`."""

    tensors: Tensors
    stored: Stored
    rows: range
    columns: range
    scale: float

    @staticmethod
    def whole(plan: Plan, tensors: Tensors, name: str) -> "Part":
        stored = plan.modules[name].stored
        assert stored is not None and plan.route is not None
        shared = plan.route.shared.get(name)
        scale = shared.weight if shared else stored.weight_scale
        return Part(tensors, stored, range(stored.shape[0]), range(stored.shape[-1]), scale)

    def _table(self) -> Array:
        """Each FP8 code, rounded again for the new scale."""
        return numbers.to_fp8(_FP8_VALUES * (self.stored.weight_scale / self.scale), 1.0)

    def _bytes(self, tensor: str, values_a_byte: int, *, rescale: bool) -> Iterator[Array]:
        first, last = self.columns.start // values_a_byte, self.columns.stop // values_a_byte
        stored = self.tensors.raw(tensor).reshape(self.stored.shape[0], -1)
        table = self._table() if rescale and self.scale != self.stored.weight_scale else None
        for rows in numbers.pieces(self.rows, len(self.columns)):
            piece = stored[rows.start : rows.stop, first:last]
            yield piece if table is None else table[piece]

    def codes(self) -> Iterator[Array]:
        is_fp8 = self.stored.format == "fp8"
        return self._bytes(self.stored.weight, 1 if is_fp8 else 2, rescale=is_fp8)

    def block_scales(self) -> Iterator[Array]:
        """NVFP4's. They take up a change of the global scale, so the codes stay."""
        assert self.stored.scales is not None
        return self._bytes(self.stored.scales, NVFP4_BLOCK, rescale=True)

    def values(self, dtype: str) -> Iterator[Array]:
        for rows in numbers.pieces(self.rows, self.stored.shape[-1]):
            piece = numbers.dequantize(self.stored, self.tensors, rows)
            yield piece[:, self.columns.start : self.columns.stop].astype(DTYPES[dtype].numpy)

    def rounding_error(self, rows: range) -> float:
        """The L2 norm of what the new scale changes in these rows, over that of the rows."""
        stored, old = self.stored, _FP8_VALUES * self.stored.weight_scale
        new = self._table().astype(np.float32) * self.scale
        change = np.divide(new - old, old, out=np.zeros_like(old), where=old != 0)
        codes = self.tensors.raw(stored.scales or stored.weight).reshape(stored.shape[0], -1)
        difference = norm = 0.0
        for some in numbers.pieces(rows, stored.shape[1]):
            squares = np.square(numbers.dequantize(stored, self.tensors, some))
            squares = squares.reshape(len(some), codes.shape[1], -1).sum(-1, dtype=np.float64)
            difference += float((squares * change[codes[some.start : some.stop]] ** 2).sum())
            norm += float(squares.sum())
        return float((difference / norm) ** 0.5) if norm else 0.0


def input_scale(plan: Plan, name: str) -> float:
    stored = plan.modules[name].stored
    assert stored is not None and plan.route is not None
    return shared.input if (shared := plan.route.shared.get(name)) else stored.input_scale or 0.0


def roundings(plan: Plan, tensors: Tensors) -> Iterator[Conversion]:
    """What sharing a scale costs each module."""
    assert plan.route is not None
    for name, shared in plan.route.shared.items():
        part = Part.whole(plan, tensors, name)
        if part.scale != part.stored.weight_scale:
            most = -(-_SAMPLE // len(part.columns)) if shared.by_loader else None
            yield Conversion(
                name=name,
                stored=part.stored.format,
                built=f"{part.stored.format} with a shared scale",
                error=part.rounding_error(part.rows[:most]),
            )

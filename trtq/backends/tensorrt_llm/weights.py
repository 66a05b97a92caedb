"""A module's tensors for TensorRT-LLM: cut to a rank, rounded to a shared scale, or wide."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trtq.backends.tensorrt_llm.route import route_of
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.values import read_values, whole_view
from trtq.checkpoint.views import WeightView
from trtq.core.dtypes import DTYPES, Array
from trtq.formats.fp8 import to_fp8
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.formats.stored import Stored
from trtq.planning.convert import Conversion
from trtq.planning.plan import Plan

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(DTYPES["fp8"].numpy).astype(np.float32)
_SAMPLE = 2**20  # values of a weight that is measured and not rewritten


@dataclass(frozen=True)
class WeightPart:
    """Some rows and columns of a stored weight, under the global scale `scale`."""

    tensors: Tensors
    stored: Stored
    view: WeightView
    scale: float

    @staticmethod
    def whole(plan: Plan, tensors: Tensors, name: str) -> "WeightPart":
        stored = plan.modules[name].stored
        assert stored is not None
        shared = route_of(plan).shared.get(name)
        scale = shared.weight if shared else stored.weight_scale
        return WeightPart(tensors, stored, whole_view(stored), scale)

    @property
    def rows(self) -> range:
        return self.view.rows

    @property
    def columns(self) -> range:
        return self.view.columns

    def narrowed(self, rows: range | None = None, columns: range | None = None) -> "WeightPart":
        rows = self.rows if rows is None else rows
        columns = self.columns if columns is None else columns
        return replace(self, view=self.view._replace(rows=rows, columns=columns))

    def _table(self) -> Array:
        """Each FP8 code, rounded again for the new scale."""
        return to_fp8(_FP8_VALUES * (self.stored.weight_scale / self.scale), 1.0)

    def _bytes(self, tensor: str, values_a_byte: int, *, rescale: bool) -> Iterator[Array]:
        table = self._table() if rescale and self.scale != self.stored.weight_scale else None
        for view in self.view.pieces():
            piece = view.in_blocks(tensor, values_a_byte).read(self.tensors).view(np.uint8)
            yield piece if table is None else table[piece]

    def codes(self) -> Iterator[Array]:
        is_fp8 = self.stored.format == "fp8"
        return self._bytes(self.stored.weight, 1 if is_fp8 else 2, rescale=is_fp8)

    def block_scales(self) -> Iterator[Array]:
        """NVFP4's block scales take up a change of the global scale, so the codes stay."""
        assert self.stored.scales is not None
        return self._bytes(self.stored.scales, NVFP4_BLOCK, rescale=True)

    def values(self, dtype: str) -> Iterator[Array]:
        for view in self.view.pieces():
            yield read_values(self.stored, self.tensors, view).astype(DTYPES[dtype].numpy)

    def rounding_error(self, rows: range) -> float:
        """The L2 norm of what the new scale changes in these rows, over that of the rows."""
        stored, old = self.stored, _FP8_VALUES * self.stored.weight_scale
        new = self._table().astype(np.float32) * self.scale
        change = np.divide(new - old, old, out=np.zeros_like(old), where=old != 0)
        rounded = stored.scales or stored.weight
        width = self.tensors.table[rounded].size // stored.shape[0]
        difference = norm = 0.0
        for view in self.narrowed(rows).view.pieces():
            some, squares = view.rows, np.square(read_values(stored, self.tensors, view))
            squares = squares.reshape(len(some), width, -1).sum(-1, dtype=np.float64)
            codes = self.tensors.raw(rounded, some.start * width, some.stop * width)
            difference += float((squares * change[codes.reshape(-1, width)] ** 2).sum())
            norm += float(squares.sum())
        return float((difference / norm) ** 0.5) if norm else 0.0


def input_scale(plan: Plan, name: str) -> float:
    stored = plan.modules[name].stored
    assert stored is not None
    return (
        shared.input if (shared := route_of(plan).shared.get(name)) else stored.input_scale or 0.0
    )


def roundings(plan: Plan, tensors: Tensors) -> Iterator[Conversion]:
    """What sharing a scale costs each module."""
    for name, shared in route_of(plan).shared.items():
        part = WeightPart.whole(plan, tensors, name)
        if part.scale != part.stored.weight_scale:
            max_rows = -(-_SAMPLE // len(part.columns)) if shared.by_loader else None
            yield Conversion(
                name=name,
                stored=part.stored.format,
                built=f"{part.stored.format} with a shared scale",
                error=part.rounding_error(part.rows[:max_rows]),
            )

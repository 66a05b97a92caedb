"""The tensor of the graph that each temporary in a layer report stands for.

The report shows a length that varies as -1, and gives temporaries names of the builder's own. But
it lists the nodes that each kernel covers. So a temporary is a tensor which those nodes pass from
its writer to its readers, and whose fixed lengths are the reported ones.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trtq.backends.tensorrt.cost.shapes import ShapeNode, Shapes
from trtq.backends.tensorrt.cost.step_graph import REARRANGEMENTS, StepGraph
from trtq.backends.tensorrt.layer_report import ReportedKernel, ReportedTensor
from trtq.core.dtypes import UNQUANTIZED

_FLOATS = (*UNQUANTIZED, "fp8", "fp4")
_SCALE_TILE_ROWS = 128


class Extent(NamedTuple):
    """How many elements an operand has: a fixed number, times some lengths of a graph's tensor."""

    fixed: int
    tensor: str = ""
    axes: tuple[int, ...] = ()
    tile: int = 1  # the lengths are counted in tiles of so many

    def elements(self, shapes: Shapes) -> int:
        if not self.axes:
            return self.fixed
        shape = shapes[self.tensor].shape
        return self.fixed * -(-math.prod(shape[axis] for axis in self.axes) // self.tile)


class _View(NamedTuple):
    """A shape that the builder may give a tensor."""

    tensor: str
    shape: tuple[int, ...]  # as a report shows it
    fixed: int  # the product of its fixed lengths
    axes: tuple[int, ...]  # those of the tensor that make up its varying ones


def _squeezed(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _fixed(shape: Iterable[int]) -> int:
    return math.prod(length for length in shape if length >= 0)


class Operands:
    def __init__(self, graph: StepGraph, kernels: list[ReportedKernel]) -> None:
        self._graph = graph
        self._nodes = {node.name: node for node in graph.nodes}
        # A family is a tensor with its reshaped and converted forms. The report leaves out many
        # of the nodes between them.
        self._family: dict[str, str] = {}
        for node in graph.nodes:
            if node.kind in REARRANGEMENTS or node.kind == "TRT_FP4DynamicQuantize":
                self._family[node.outputs[0]] = self._family_of(node.inputs[0])
        self._members = defaultdict(list)
        for name in graph.largest:
            self._members[self._family_of(name)].append(name)
        self._views: dict[str, list[_View]] = {}
        self._writers, self._readers = defaultdict(list), defaultdict(list)
        for kernel in kernels:
            for operand in kernel.outputs:
                self._writers[operand.name].append(kernel)
            for operand in kernel.inputs:
                self._readers[operand.name].append(kernel)

    def _family_of(self, tensor: str) -> str:
        return self._family.get(tensor, tensor)

    def nodes(self, kernel: ReportedKernel) -> list[ShapeNode]:
        return [self._nodes[name] for name in kernel.nodes if name in self._nodes]

    def extent(self, operand: ReportedTensor, kernel: ReportedKernel) -> Extent:
        """A reader of whole rows takes all that was written."""
        if -1 in operand.shape and operand not in kernel.outputs:
            for writer in self._writers[operand.name]:
                written = next(o for o in writer.outputs if o.name == operand.name)
                same = _fixed(written.shape) == _fixed(operand.shape)
                if same or written.shape[-1] == operand.shape[-1]:
                    return self._matched(written, writer)
        return self._matched(operand, kernel)

    def _matched(self, operand: ReportedTensor, kernel: ReportedKernel) -> Extent:
        fixed, varying = _fixed(operand.shape), operand.shape.count(-1)
        is_written = operand in kernel.outputs
        writers = [kernel] if is_written else self._writers[operand.name]
        readers = self._readers[operand.name] if is_written else [kernel]
        made = self._families(n.outputs for k in writers for n in self.nodes(k))
        taken = self._families(n.inputs for k in readers for n in self.nodes(k))
        # A kernel that pads an operand for a product is listed under the product's node.
        passed = self._families(n.inputs for k in writers for n in self.nodes(k))
        # An FP4 GEMM's block scales lie in tiles of 128 rows, as [.., tiles, 4, 32, n, 4].
        is_tiled = operand.dtype == "fp8" and operand.shape[-5:-2] == (-1, 4, 32)

        def likeness(view: _View) -> tuple[int, ...]:
            family, shaped = self._family_of(view.tensor), self._graph.largest[view.tensor]
            same_size = view.fixed == fixed
            return (
                same_size and view.shape.count(-1) == varying,
                same_size,
                view.shape.count(-1) == varying,
                (shaped.dtype in _FLOATS) == (operand.dtype is not None),
                (family in taken) * (1 + (family in made or family in passed)) + (family in made),
                view.shape == operand.shape,
                _squeezed(view.shape) == _squeezed(operand.shape),
                shaped.dtype == operand.dtype,
                shaped.elements,  # where nothing tells two apart, the model errs on the high side
            )

        def views(families: Iterable[str]) -> list[_View]:
            found = (view for family in families for view in self._views_of(family))
            # The builder may not know that a length never varies.
            return [v for v in found if (varying if v.axes else v.fixed == fixed)]

        near = views(made | taken | passed | self._families([[operand.name]]))
        best = max(near or (views(self._members) if varying else []), key=likeness, default=None)
        if best is None:
            return Extent(fixed)
        return Extent(fixed, best.tensor, best.axes, _SCALE_TILE_ROWS if is_tiled else 1)

    def _families(self, groups: Iterable[Iterable[str]]) -> dict[str, None]:
        """The order is fixed, so that a tie always goes the same way."""
        names = (name for group in groups for name in group if name in self._graph.largest)
        return dict.fromkeys(map(self._family_of, names))

    def _views_of(self, family: str) -> list[_View]:
        if family not in self._views:
            members = self._members[family]
            self._views[family] = [view for name in members for view in self._shapes_of(name)]
        return self._views[family]

    def _shapes_of(self, tensor: str) -> Iterator[_View]:
        graph = self._graph
        lengths = zip(graph.smallest[tensor].shape, graph.largest[tensor].shape, strict=True)
        shape = [high if low == high else -1 for low, high in lengths]
        axes = tuple(axis for axis, length in enumerate(shape) if length < 0)
        yield _View(tensor, tuple(shape), _fixed(shape), axes)
        # A product's kernel takes the leading axes as one.
        users = [*graph.consumers[tensor], graph.producers.get(tensor)]
        if any(node and node.kind in ("MatMul", "Attention") for node in users):
            for end in range(2, len(shape)):
                if -1 in shape[:end]:
                    merged = (*range(end), *(axis for axis in axes if axis >= end))
                    yield _View(tensor, (-1, *shape[end:]), _fixed(shape[end:]), merged)

"""The cost of a step from the builder's layer report, with its lengths taken from the graph."""

from collections import Counter
from typing import NamedTuple

from trtq.backends.tensorrt.cost.arithmetic import Arithmetic
from trtq.backends.tensorrt.cost.operands import Extent, Operands
from trtq.backends.tensorrt.cost.shapes import ShapeNode, Shapes
from trtq.backends.tensorrt.cost.step_graph import MATMULS, Load, StepGraph, selected_share
from trtq.backends.tensorrt.cost.tally import BY_TOKEN, COPIES, OTHER, WEIGHTS, Tally
from trtq.backends.tensorrt.layer_report import ReportedKernel, ReportedTensor, plain


class _Access(NamedTuple):
    source: str
    bits: int
    extent: Extent
    selections: list[ShapeNode]  # that pick the part which is read

    def bytes(self, shapes: Shapes) -> float:
        whole = self.extent.elements(shapes) * self.bits / 8
        return whole * selected_share(self.selections, shapes)


class _Kernel(NamedTuple):
    operation: str
    reads: list[_Access]
    writes: list[_Access]


class ReportedStep:
    basis = "a model from the builder's layer report, not a measurement"

    def __init__(self, graph: StepGraph, report: list[ReportedKernel]) -> None:
        launched = [kernel for kernel in report if kernel.is_launch]
        self.graph, self._operands = graph, Operands(graph, launched)
        self._inputs = {plain(name): name for name in graph.inputs}
        self._kernels = list(map(self._kernel, launched))
        built = {
            node.name: kernel.operand_precision
            for kernel in launched
            for node in self._operands.nodes(kernel)
            if kernel.is_gemm and node.kind in MATMULS and kernel.operand_precision
        }
        self._arithmetic = Arithmetic(graph, graph.nodes, built)

    def _kernel(self, kernel: ReportedKernel) -> _Kernel:
        nodes = self._operands.nodes(kernel)
        matmuls = [node for node in nodes if node.kind in MATMULS and kernel.is_gemm]
        votes = Counter(map(self.graph.operation, matmuls or nodes))
        distinct = {operand.name: operand for operand in kernel.inputs}
        constants = {operand.name: operand for operand in kernel.constants}
        return _Kernel(
            max(votes, key=lambda name: (name != OTHER, votes[name]), default=OTHER),
            [self._access(operand, kernel) for operand in distinct.values()]
            + [_Access(WEIGHTS, c.bits, Extent(c.fixed_elements), []) for c in constants.values()],
            [self._access(operand, kernel) for operand in kernel.outputs],
        )

    def _access(self, operand: ReportedTensor, kernel: ReportedKernel) -> _Access:
        graph = self.graph
        if (name := self._inputs.get(plain(operand.name))) is None:
            extent = self._operands.extent(operand, kernel)
            return _Access(self._source_of(extent.tensor), operand.bits, extent, [])
        whole = graph.largest[name]
        if -1 not in operand.shape and operand.fixed_elements < whole.elements:  # a part, in place
            return _Access(graph.source(name), operand.bits, Extent(operand.fixed_elements), [])
        extent = Extent(1, name, tuple(range(len(whole.shape))))
        is_large = name in graph.weights or name in graph.pools
        selections = graph.selections(name, kernel.nodes) if is_large else []
        return _Access(graph.source(name), operand.bits, extent, selections)

    def _source_of(self, tensor: str) -> str:
        """Classify a temporary that stands for this tensor."""
        if not tensor or tensor in self.graph.constants:
            return BY_TOKEN
        return COPIES if tensor in self.graph.weights else self.graph.source(tensor)

    def add(self, tally: Tally, shapes: Shapes, load: Load) -> None:
        for operation, reads, writes in self._kernels:
            if writes and not any(access.extent.elements(shapes) for access in writes):
                continue  # it has nothing to compute
            tally.launch(operation)
            for access in (*reads, *writes):
                tally.move(operation, access.source, access.bytes(shapes))
        self._arithmetic.add(tally, shapes, load)

"""The kernels that a builder would make of the nodes around the plugins, when there is no report.

Each matrix product is one kernel, which takes quantized operands as they are. All the other nodes
that the same product or plugin is the first to need are one more.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trtq.backends.tensorrt.cost.shapes import ShapeNode, Shapes
from trtq.backends.tensorrt.cost.step_graph import MATMULS, RESHAPES, StepGraph, selected_share
from trtq.backends.tensorrt.cost.tally import COLLECTIVES, LINEAR, OTHER, Tally
from trtq.graph.collectives import COLLECTIVE

_FREE = RESHAPES | {"Transpose"}  # a reader can take these as strides


class Fused(NamedTuple):
    operation: str
    reads: list[tuple[str, list[ShapeNode]]]  # each tensor, and the nodes that pick a part of it
    writes: list[str]

    def add(self, tally: Tally, graph: StepGraph, shapes: Shapes) -> None:
        if not any(shapes[name].elements for name in self.writes):
            return
        tally.launch(self.operation)
        for name, selections in (*self.reads, *((name, []) for name in self.writes)):
            size = shapes[name].bytes * selected_share(selections, shapes)
            tally.move(self.operation, graph.source(name), size)


def fuse(graph: StepGraph, nodes: list[ShapeNode], outputs: Collection[str]) -> list[Fused]:
    """`nodes` are in order, and include the plugins' own, for which there is no kernel here."""
    nodes = [node for node in nodes if graph.largest[node.outputs[0]].values is None]  # on the host
    inside = _inside_readers(graph, nodes)
    stored_as: dict[str, list[str]] = {}  # the tensors in memory that a reader finds another in

    def stored(names: Collection[str]) -> list[str]:
        return [found for name in names if name for found in stored_as.get(name, [name])]

    for node in nodes:
        if node.name in inside:
            data = node.inputs[: 2 if node.kind == "DequantizeLinear" else 1]
            stored_as[node.outputs[0]] = stored(data)

    # A product or a plugin has an even number, and what prepares its inputs the odd one before.
    groups: dict[int, list[ShapeNode]] = defaultdict(list)
    group_of: dict[str, int] = {}
    first_need: dict[str, int] = defaultdict(lambda: 2 * len(nodes) + 1)
    for index, node in reversed([pair for pair in enumerate(nodes) if pair[1].name not in inside]):
        stands_alone = node.kind in (*MATMULS, COLLECTIVE) or node.name in graph.calls
        group = 2 * index if stands_alone else min(first_need[name] for name in node.outputs)
        groups[group].insert(0, node)
        group_of.update(dict.fromkeys(node.outputs, group))
        for name in stored(node.inputs):
            first_need[name] = min(first_need[name], group - stands_alone)

    reads = {
        group: dict.fromkeys(
            name
            for node in members
            for name in stored(node.inputs)
            if group_of.get(name) != group and graph.largest[name].values is None
        )
        for group, members in groups.items()
    }
    needed = {*stored(outputs), *(name for names in reads.values() for name in names)}
    kernels = []
    for group, members in sorted(groups.items()):
        if members[0].name in graph.calls:
            continue
        covered = {node.name for node in members}
        operations = set(map(graph.operation, members))
        operation = next((name for name in (LINEAR, COLLECTIVES) if name in operations), OTHER)
        parts = [(name, graph.selections(name, covered)) for name in reads[group]]
        writes = [name for node in members for name in node.outputs if name in needed]
        kernels.append(Fused(operation, parts, writes))
    return kernels


def _inside_readers(graph: StepGraph, nodes: list[ShapeNode]) -> set[str]:
    """The nodes that are no work of their own: views, and the unpacking that a GEMM does."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    unpacking: set[str] = set()  # the nodes whose results only products take
    for node in reversed(nodes):
        before = graph.producers.get(node.inputs[0])
        unpacks = node.kind == "DequantizeLinear" or (
            node.kind == "Cast" and before is not None and before.kind == "DequantizeLinear"
        )
        slices_a_weight = node.kind == "Slice" and _is_weight(graph, node.inputs[0])
        after = readers[node.outputs[0]]
        is_for_matmuls = after and all(n.kind in MATMULS or n.name in unpacking for n in after)
        if is_for_matmuls and (unpacks or slices_a_weight or node.kind in _FREE):
            unpacking.add(node.name)
    return unpacking | {node.name for node in nodes if node.kind in _FREE}


def _is_weight(graph: StepGraph, tensor: str) -> bool:
    while (node := graph.producers.get(tensor)) and node.kind in _FREE:
        tensor = node.inputs[0]
    return tensor in graph.weights

"""The kernels that a builder would make of the nodes that trtq's own kernels leave to it.

Each matrix product is one kernel, which takes quantized operands as they are. All the other nodes
that the same product or fused op is the first to need are one more.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trtq.backends.tensorrt.cost.arithmetic import node_flops, operand_type
from trtq.backends.tensorrt.cost.shapes import ShapeNode, Shapes, is_gather
from trtq.backends.tensorrt.cost.speeds import LAUNCH_SECONDS, Card
from trtq.backends.tensorrt.cost.step_graph import MATMULS, RESHAPES, StepGraph, selected_share
from trtq.backends.tensorrt.cost.tally import OTHER, Tally
from trtq.graph.collectives import COLLECTIVE

_PRODUCTS = MATMULS | {"Attention"}
_FREE = RESHAPES | {"Transpose"}  # a reader can take these as strides


class Fused(NamedTuple):
    operation: str
    reads: list[tuple[str, list[ShapeNode]]]  # each tensor, and the nodes that pick a part of it
    writes: list[str]
    products: list[tuple[ShapeNode, str]]  # each with the type of its operands
    collective: ShapeNode | None

    def add(self, tally: Tally, graph: StepGraph, shapes: Shapes, card: Card) -> None:
        """The builder's tiles are not known, so only memory or arithmetic sets the time."""
        if not any(shapes[name].elements for name in self.writes):
            return
        moved = seconds = 0.0
        for name, selections in (*self.reads, *((name, []) for name in self.writes)):
            size = shapes[name].bytes * selected_share(selections, shapes)
            tally.move(self.operation, graph.source(name), size)
            moved += size
        for node, operands in self.products:
            tally.compute(self.operation, operands, flops := node_flops(node, shapes))
            seconds += flops / card.flops(operands)
        if self.collective:
            # In a ring, a rank sends all of a result but its own part, and twice to reduce.
            ranks = graph.contract.tensor_parallel
            hops = (ranks - 1) * (1 if is_gather(self.collective) else 2)
            tally.collective_bytes += (sent := hops / ranks * shapes[self.writes[0]].bytes)
            seconds = card.link_seconds(sent, hops)
        tally.launch(self.operation, LAUNCH_SECONDS + max(seconds, card.memory_seconds(moved)))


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
        stands_alone = node.kind in (*_PRODUCTS, COLLECTIVE) or node.name in graph.calls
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
        operation = next((n for n in map(graph.operation, members) if n != OTHER), OTHER)
        parts = [(name, graph.selections(name, covered)) for name in reads[group]]
        writes = [name for node in members for name in node.outputs if name in needed]
        products = [n for n in members if n.kind in _PRODUCTS or graph.is_summed_product(n)]
        typed = [(node, operand_type(graph, node)) for node in products]
        collective = members[0] if members[0].kind == COLLECTIVE else None
        kernels.append(Fused(operation, parts, writes, typed, collective))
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

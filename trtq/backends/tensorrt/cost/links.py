"""The bytes that a step sends from one GPU to another."""

from trtq.backends.tensorrt.cost.shapes import Shapes, is_gather
from trtq.backends.tensorrt.cost.step_graph import StepGraph
from trtq.backends.tensorrt.cost.tally import Tally
from trtq.core.contract import STAGE_INPUT
from trtq.graph.collectives import COLLECTIVE


def add_links(tally: Tally, graph: StepGraph, shapes: Shapes) -> None:
    """In a ring, a rank sends all of a result but its own part, and twice to reduce."""
    ranks = graph.contract.tensor_parallel
    others = (ranks - 1) / ranks
    for node in graph.nodes:
        if node.kind == COLLECTIVE:
            passes = 1 if is_gather(node) else 2
            tally.collective_bytes += passes * others * shapes[node.outputs[0]].bytes
    if stream := shapes.get(STAGE_INPUT):  # each rank receives a part, and gathers the rest
        tally.pipeline_bytes += stream.bytes
        tally.collective_bytes += others * stream.bytes

"""The audit of collectives: an engine has each of its graph's, for the right number of ranks."""

from collections import Counter

import onnx

from trtq.backends.tensorrt.layer_report import ReportedKernel
from trtq.core.contract import Contract
from trtq.graph.collectives import COLLECTIVE
from trtq.graph.inline import inline_bodies
from trtq.graph.tensor import attributes_of

_KINDS = {"all_reduce": "comm_allreduce", "all_gather": "comm_allgather"}


def in_order(kernels: list[ReportedKernel]) -> list[list[str]]:
    """The nodes of each collective. Ranks whose engines differ in this would mix their sums up."""
    return [kernel.nodes for kernel in kernels if kernel.is_collective]


def collective_faults(
    model: onnx.ModelProto, contract: Contract, kernels: list[ReportedKernel]
) -> list[str]:
    """The builder takes an all-reduce with no rank count or a wrong one, and does not report it."""
    faults, expected = [], Counter[str]()
    for node in inline_bodies(model).graph.node:
        if node.op_type == COLLECTIVE:
            attributes = attributes_of(node)
            expected[_KINDS[str(attributes["collective_operation"])]] += 1
            if (ranks := attributes.get("nb_rank", "no")) != contract.tensor_parallel:
                faults.append(f"{node.name} is for {ranks} ranks, not {contract.tensor_parallel}")
    built = Counter(kernel.kind for kernel in kernels if kernel.is_collective)
    return faults + [
        f"the graph has {expected[kind]} of {kind}, and the engine {built[kind]}"
        for kind in sorted(expected | built)
        if expected[kind] != built[kind]
    ]

"""Plan -> strongly typed ONNX graphs for prefill and decode, from one model definition."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from trtq.checkpoint.tensors import Tensors
from trtq.config import LimitsSection
from trtq.core.contract import PAGE_SIZE, PHASES, Contract, Phase
from trtq.core.declarations import Inventory
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor
from trtq.planning.plan import Plan


@dataclass(frozen=True)
class Graphs:
    by_phase: dict[Phase, onnx.ModelProto]
    contract: Contract


def lower(
    model: Callable[[Step], Tensor],
    inventory: Inventory,
    plan: Plan,
    tensors: Tensors,
    limits: LimitsSection,
) -> Graphs:
    """`model` records a step, and returns its logits."""
    # The builder reserves scratch for the largest prefill step. Portable experts need it for every
    # token times every expert, and recurrences for every pair of tokens, so they get less.
    costly = not plan.target.has_plugins and (
        inventory.states or any(m.kind == "expert" for m in inventory.modules.values())
    )
    max_chunk = max(2, min(limits.max_seq_len, 256 if costly else 512))
    graphs = {}
    for phase in PHASES:
        step = Step(plan, tensors, phase, limits.max_batch_size, max_chunk)
        pools = step.finish(model(step))
        graphs[phase] = step.to_model(phase)

    contract = Contract(
        dtype=plan.dtype,
        vocab_size=inventory.vocab_size,
        page_size=PAGE_SIZE,
        max_batch_size=limits.max_batch_size,
        max_seq_len=limits.max_seq_len,
        max_chunk=max_chunk,
        max_prefill_batch=min(limits.max_batch_size, 1 if costly else 4),
        weights=list(step.weights.values()),
        pools=pools,
        products=step.products,
    )
    return Graphs(graphs, contract)

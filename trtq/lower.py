"""Plan -> strongly typed ONNX graphs for prefill and decode, from one model definition."""

from dataclasses import dataclass

import onnx

from trtq.checkpoint.tensors import Tensors
from trtq.config import LimitsSection
from trtq.contract import PHASES, Contract, Phase
from trtq.graph.step import Step
from trtq.models.layers import Decoder
from trtq.precision.memory import PAGE_SIZE
from trtq.precision.plan import Plan


@dataclass(frozen=True)
class Lowered:
    graphs: dict[Phase, onnx.ModelProto]
    contract: Contract


def lower(model: Decoder, plan: Plan, tensors: Tensors, limits: LimitsSection) -> Lowered:
    # The builder reserves scratch for the largest prefill step. Portable experts need it for every
    # token times every expert, and recurrences for every pair of tokens, so they get less.
    costly = not plan.target.has_plugins and (
        model.inventory.states or any(m.kind == "expert" for m in model.inventory.modules.values())
    )
    max_chunk = max(2, min(limits.max_seq_len, 256 if costly else 512))
    graphs = {}
    for phase in PHASES:
        step = Step(plan, tensors, phase, limits.max_batch_size, max_chunk)
        pools = step.finish(model(step))
        graphs[phase] = step.to_model(phase)

    contract = Contract(
        dtype=plan.dtype,
        vocab_size=model.inventory.vocab_size,
        page_size=PAGE_SIZE,
        max_batch_size=limits.max_batch_size,
        max_seq_len=limits.max_seq_len,
        max_chunk=max_chunk,
        max_prefill_batch=min(limits.max_batch_size, 1 if costly else 4),
        weights=list(step.weights.values()),
        pools=pools,
        products=step.products,
    )
    return Lowered(graphs, contract)

"""Plan -> strongly typed ONNX graphs for prefill and decode, from one model definition."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from trtq.checkpoint.tensors import Tensors
from trtq.config import LimitsSection
from trtq.core.contract import PAGE_SIZE, Contract, Phase, Pool, Product
from trtq.core.declarations import Inventory
from trtq.core.dtypes import Array
from trtq.core.target import Parallel
from trtq.graph.step import Placement, Step
from trtq.graph.tensor import Tensor
from trtq.planning.plan import Plan
from trtq.planning.stages import layers_by_stage
from trtq.planning.steps import prefill_size


@dataclass(frozen=True)
class Graphs:
    by_stage: list[dict[Phase, onnx.ModelProto]]
    contract: Contract
    by_rank: dict[str, Array]  # the tensors that the contract's weights need beside the checkpoint


def lower(
    model: Callable[[Step], Tensor],
    inventory: Inventory,
    plan: Plan,
    tensors: Tensors,
    limits: LimitsSection,
    parallel: Parallel = Parallel(),  # noqa: B008
) -> Graphs:
    """`model` records a step, and returns its result."""
    rows, max_chunk = prefill_size(inventory, plan.target, limits)
    stages = layers_by_stage(plan.modules.values(), inventory, parallel.pipeline)
    places = [
        Placement(parallel.tensor, stage, slice(layers.start, layers.stop), layers is stages[-1])
        for stage, layers in enumerate(stages)
    ]
    steps: dict[Phase, list[Step]] = {}  # one for each stage
    pools: dict[Phase, list[Pool]] = {}

    def record(phase: Phase, batch: int) -> None:
        steps[phase] = [Step(plan, tensors, phase, batch, max_chunk, place) for place in places]
        pools[phase] = [pool for step in steps[phase] for pool in step.finish(model(step))]

    record("prefill", rows)
    # A plugin chooses its launches for each step. A portable body has one form for all of them,
    # so `decode` is made for one sequence, and a larger batch than it suits gets another graph.
    record("decode", limits.max_batch_size if plan.target.has_plugins else 1)
    few = min(step.most_few_tokens for step in steps["decode"])
    if few < limits.max_batch_size and not plan.target.has_plugins:
        record("batch_decode", limits.max_batch_size)

    every = [step for phase in steps.values() for step in phase]
    weights = {name: weight for step in every for name, weight in step.weights.items()}
    embedding = next(module for module in inventory.modules.values() if module.kind == "embedding")
    contract = Contract(
        dtype=plan.dtype,
        vocab_size=inventory.vocab_size,
        page_size=PAGE_SIZE,
        max_batch_size=limits.max_batch_size,
        max_seq_len=limits.max_seq_len,
        max_chunk=max_chunk,
        max_prefill_batch=rows,
        may_skip_logits=parallel.tensor == 1,  # an all-gather of nothing has never been tried
        batch_decode_above=few if "batch_decode" in steps else None,
        tensor_parallel=parallel.tensor,
        pipeline_parallel=parallel.pipeline,
        needs_format_2=any(step.needs_format_2 for step in every),
        picked_keys=next((cache.picked for cache in inventory.caches if cache.picked), None),
        hidden_size=embedding.shape[1],
        weights=list(weights.values()),
        pools=pools["decode"],
        products=_merged(
            [[p for step in phase for p in step.products] for phase in steps.values()]
        ),
    )
    return Graphs(
        [{phase: steps[phase][place.stage].to_model(phase) for phase in steps} for place in places],
        contract,
        {name: table for step in every for name, table in step.by_rank.items()},
    )


def _merged(by_phase: list[list[Product]]) -> list[Product]:
    """Every phase records the same products, each with what its own engine may do."""
    return [
        same[0].model_copy(
            update={
                key: [phase for product in same for phase in getattr(product, key)]
                for key in ("expands_in", "summed_in", "exact_fp8_in")
            }
        )
        for same in zip(*by_phase, strict=True)
    ]

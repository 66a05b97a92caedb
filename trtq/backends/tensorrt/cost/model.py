"""The cost of a decode step, and of a whole prompt, in the steps that the runtime would take."""

import functools
from collections.abc import Callable, Iterator

from trtq.backends.interface import (
    Cost,
    CostModel,
    DecodeStep,
    OperandFlops,
    Operation,
    Prefill,
    TrafficSource,
)
from trtq.backends.tensorrt.cost.floor import floor_of
from trtq.backends.tensorrt.cost.launched import LaunchedStep
from trtq.backends.tensorrt.cost.links import add_links
from trtq.backends.tensorrt.cost.reported import ReportedStep
from trtq.backends.tensorrt.cost.step_graph import Load
from trtq.backends.tensorrt.cost.tally import RUNTIME, STORES, Tally
from trtq.core.contract import Contract, Phase
from trtq.core.dtypes import byte_size
from trtq.core.shapes import ShapeBuckets
from trtq.core.step_inputs import width_axis
from trtq.core.target import Kernels
from trtq.errors import TrtqError

ModelledStep = ReportedStep | LaunchedStep
_DEFAULT_CONTEXT = 1024
_PASSES_OVER_LOGITS = 3  # a copy reads and writes them, and finding the largest reads them


class StepCosts(CostModel):
    def __init__(
        self, contract: Contract, kernels: Kernels, *stages: Callable[[Phase], ModelledStep]
    ) -> None:
        self._contract, self._kernels = contract, kernels
        self._steps = functools.cache(lambda phase: [load(phase) for load in stages])

    def decode_step(self, batch: int, context: int | None) -> DecodeStep:
        contract = self._contract
        context = context or min(_DEFAULT_CONTEXT, contract.max_seq_len - 1)
        if not (1 <= batch <= contract.max_batch_size and 1 <= context < contract.max_seq_len):
            raise TrtqError(
                f"The bundle decodes up to {contract.max_batch_size} sequences after up to "
                f"{contract.max_seq_len - 1:,} tokens. Lower --batch or --context, or raise its "
                "limits."
            )
        load, spent = Load(batch, 1, context, batch), Tally()
        self._add(spent, load, sampled=batch)
        return DecodeStep(**vars(self._cost(spent, load)), batch=batch, context=context)

    def prefill(self, tokens: int) -> Prefill:
        if not 1 <= tokens < self._contract.max_seq_len:
            raise TrtqError(
                f"The bundle takes prompts of up to {self._contract.max_seq_len - 1:,} tokens. "
                "Lower --prompt, or build it with a larger limits.max_seq_len."
            )
        chunks, spent = list(self._chunks(tokens)), Tally()
        for load in chunks:
            self._add(spent, load, sampled=int(load is chunks[-1]))
        cost = self._cost(spent, Load(1, tokens, 0, 1))
        return Prefill(**vars(cost), tokens=tokens, steps=len(chunks))

    def _cost(self, spent: Tally, load: Load) -> Cost:
        floor = Tally()
        for decode in self._steps("decode"):
            floor_of(decode.graph, load, floor)
        return Cost(
            basis=decode.basis,
            kernels=_engine_launches(spent),
            runtime_kernels=round(spent.launches[RUNTIME]),
            bytes=spent.bytes,
            floor_bytes=floor.bytes,
            ratio=spent.bytes / floor.bytes,
            flops=spent.flops,
            floor_flops=floor.flops,
            flops_ratio=spent.flops / floor.flops,
            sources=_sources(spent, floor),
            arithmetic=_arithmetic(spent, floor),
            operations=_operations(spent, floor),
            collective_bytes=round(spent.collective_bytes),
            pipeline_bytes=spent.pipeline_bytes,
        )

    def _chunks(self, tokens: int) -> Iterator[Load]:
        """A lone prompt's. All but the last ask for as few logits as the engine allows."""
        size, min_logits = self._contract.max_chunk, self._contract.ranges("prefill")["logits"][0]
        for start in range(0, tokens, size):
            is_last = start + size >= tokens
            yield Load(1, min(size, tokens - start), start, 1 if is_last else min_logits)

    def _add(self, tally: Tally, load: Load, sampled: int) -> None:
        """Add one step, padded as the runtime pads it."""
        contract, padding = self._contract, ShapeBuckets(self._contract, self._kernels)
        exact = padding.exact(load.rows, load.tokens, load.context, load.logits)
        shape = padding.padded(exact)
        load = load._replace(rows=shape.batch, tokens=shape.tokens, logits=shape.logits)
        phase = shape.phase
        lengths = {axis: high for axis, (_, _, high) in contract.ranges(phase).items()}
        lengths |= {"batch": load.rows, "tokens": load.tokens, "logits": load.logits}
        for pool in contract.pools:
            max_pages = contract.entries(pool, contract.max_seq_len)
            lengths[width_axis(pool.table)] = min(shape.pages, max_pages)
        for step in self._steps(phase):
            step.add(tally, shapes := step.graph.shapes(lengths), load)
            add_links(tally, step.graph, shapes)

        # The runtime scatters the new rows into the pools. A plugin has updated its state already.
        for pool in contract.pools:
            if self._kernels == "portable" or pool.role != "state":
                rows = load.rows * (1 if pool.role == "state" else load.tokens)
                size = rows * len(pool.inputs) * byte_size(pool.dtype, pool.row)
                # Between segments, each attention op stores its own keys and values.
                for _ in pool.inputs[::2] if self._kernels == "segments" else [pool]:
                    tally.launch(RUNTIME)
                tally.move(RUNTIME, STORES, 2 * size)
        logits = byte_size("float32", [sampled, contract.vocab_size])
        tally.move(RUNTIME, STORES, _PASSES_OVER_LOGITS * logits)


def _engine_launches(spent: Tally) -> int:
    return round(sum(count for name, count in spent.launches.items() if name != RUNTIME))


def _by_excess(spent: dict[str, float], floor: dict[str, float]) -> list[str]:
    return sorted(spent | floor, key=lambda name: floor.get(name, 0) - spent.get(name, 0))


def _sources(spent: Tally, floor: Tally) -> list[TrafficSource]:
    moved, needed = spent.bytes_by_source, floor.bytes_by_source
    return [TrafficSource(n, round(moved[n]), round(needed[n])) for n in _by_excess(moved, needed)]


def _arithmetic(spent: Tally, floor: Tally) -> list[OperandFlops]:
    done, needed = spent.flops_by_type, floor.flops_by_type
    return [OperandFlops(n, round(done[n]), round(needed[n])) for n in _by_excess(done, needed)]


def _operations(spent: Tally, floor: Tally) -> list[Operation]:
    return [
        Operation(
            name,
            round(spent.launches[name]),
            round(spent.bytes_by_operation[name]),
            round(floor.bytes_by_operation[name]),
            round(spent.flops_by_operation[name]),
            round(floor.flops_by_operation[name]),
        )
        for name in _by_excess(spent.bytes_by_operation, floor.bytes_by_operation)
    ]

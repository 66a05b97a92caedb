"""The `reference` executor: the bundle's own graphs, on the CPU."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import torch

from trtq.bundle.store import Bundle
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.views import weight_array
from trtq.core.contract import Contract, Phase, Weight
from trtq.graph.stream import Stream, Tap
from trtq.runtime.executors.collectives import Gather, alone, collective_operator
from trtq.runtime.executors.evaluator import Constants, Evaluator, Mode
from trtq.runtime.executors.experts import by_expert
from trtq.runtime.executors.interface import Executor, to_numpy, to_torch
from trtq.util.memory import available_memory

# A layer whose experts have more values than this runs them one by one, and not by their body.
LARGEST_WHOLE_BANKS = 2**24


def load_graph(bundle: Bundle, phase: Phase) -> onnx.ModelProto:
    return onnx.load(bundle.graph(phase), load_external_data=False)


class Tapped(NamedTuple):
    """A pipeline stage's graphs, which also return what goes into and comes out of each block."""

    graphs: dict[Phase, onnx.ModelProto]
    taps: list[Tap]


def tapped_graphs(bundle: Bundle) -> list[Tapped]:
    stages, first = [], 0
    for own in bundle.of_each_stage():
        streams = {phase: Stream(load_graph(own, phase)) for phase in own.manifest.contract.phases}
        tapped = {phase: stream.tapped(first) for phase, stream in streams.items()}
        stages.append(Tapped({p: graph for p, (graph, _) in tapped.items()}, tapped["prefill"][1]))
        first += streams["prefill"].blocks
    return stages


def evaluator_for(
    model: onnx.ModelProto,
    weights: Sequence[Weight],
    tensors: Tensors,
    constants: Constants,
    mode: Mode,
    dtype: str,
    *,
    one_by_one: bool = False,
    gather: Gather = alone,
) -> Evaluator:
    """It reads each weight from `tensors` when it first needs it. `dtype` is the graph's.

    With `one_by_one`, even small banks of experts do without their body.
    """
    lazy = {
        weight.name: (
            (weight.content, *weight.shape),
            functools.partial(weight_array, weight, tensors),
        )
        for weight in weights
    }
    model, operators = by_expert(
        model,
        {weight.name: weight for weight in weights},
        tensors,
        constants,
        above=0 if one_by_one else LARGEST_WHOLE_BANKS,
        mode=mode,
        dtype=dtype,
        gather=gather,
    )
    return Evaluator(model, lazy, constants, mode, [*operators, collective_operator(gather)])


class GraphExecutor(Executor):
    """Graphs on the CPU, whether or not a bundle holds them."""

    def __init__(
        self,
        contract: Contract,
        tensors: Tensors,
        graphs: Mapping[Phase, onnx.ModelProto],
        mode: Mode = "as_typed",
        gather: Gather = alone,
    ) -> None:
        # Weights are kept dequantized, which is fast, for as long as they fit.
        self._neighbours = contract.parallel.gpus  # at most so many share this host's memory
        half = available_memory() // 2
        constants = Constants(half // self._neighbours, spare=half)

        def evaluator(phase: Phase) -> Evaluator:
            given = graphs[phase], contract.weights, tensors, constants, mode, contract.dtype
            return evaluator_for(*given, gather=gather)

        self._evaluator = functools.cache(evaluator)

    def memory_for_caches(self) -> int:
        return super().memory_for_caches() // self._neighbours

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        evaluator = self._evaluator(phase)
        outputs = evaluator.run({name: to_numpy(feeds[name]) for name in evaluator.inputs})
        return {name: to_torch(array) for name, array in outputs.items()}


class ReferenceExecutor(GraphExecutor):
    def __init__(
        self,
        bundle: Bundle,
        mode: Mode = "as_typed",
        gather: Gather = alone,
        graphs: Mapping[Phase, onnx.ModelProto] | None = None,
    ) -> None:
        """`bundle` is one rank's, if it is split. `graphs` take the place of its own."""
        contract, tensors = bundle.manifest.contract, bundle.tensors()
        # Now, because a rebuild may put other graphs in the folder.
        own = graphs or {phase: load_graph(bundle, phase) for phase in contract.phases}
        super().__init__(contract, tensors, own, mode, gather)

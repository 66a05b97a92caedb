"""The `reference` executor: the bundle's own graphs, on the CPU."""

import functools
from collections.abc import Mapping

import onnx
import psutil
import torch

from trtq.bundle.layout import graph_path
from trtq.bundle.store import Bundle
from trtq.checkpoint.views import weight_array
from trtq.core.contract import Phase
from trtq.runtime.executors.evaluator import Constants, Evaluator, Mode
from trtq.runtime.executors.interface import Executor, to_numpy, to_torch


class ReferenceExecutor(Executor):
    def __init__(self, bundle: Bundle, mode: Mode = "as_typed") -> None:
        self._folder, self._mode = bundle.folder, mode
        tensors = bundle.tensors()
        self._weights = {
            weight.name: (
                (weight.content, *weight.shape),
                functools.partial(weight_array, weight, tensors),
            )
            for weight in bundle.manifest.contract.weights
        }
        # Weights are kept dequantized, which is fast, for as long as they fit.
        self._constants = Constants(psutil.virtual_memory().available // 2)
        self._evaluators: dict[Phase, Evaluator] = {}

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if phase not in self._evaluators:
            graph = onnx.load(self._folder / graph_path(phase), load_external_data=False)
            self._evaluators[phase] = Evaluator(graph, self._weights, self._constants, self._mode)
        evaluator = self._evaluators[phase]
        outputs = evaluator.run({name: to_numpy(feeds[name]) for name in evaluator.inputs})
        return {name: to_torch(array) for name, array in outputs.items()}

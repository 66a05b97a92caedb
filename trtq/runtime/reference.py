"""The `reference` executor: the bundle's own graphs, on the CPU."""

import functools
from collections.abc import Mapping

import onnx
import psutil
import torch

from trtq.bundle import Bundle, graph_path
from trtq.contract import Phase
from trtq.runtime.evaluator import Constants, Mode, Program
from trtq.runtime.executor import Executor, to_numpy, to_torch


class ReferenceExecutor(Executor):
    def __init__(self, bundle: Bundle, mode: Mode = "as_typed") -> None:
        self._folder, self._mode = bundle.folder, mode
        tensors = bundle.tensors()
        self._weights = {
            weight.name: ((weight.content, *weight.shape), functools.partial(weight.array, tensors))
            for weight in bundle.manifest.contract.weights
        }
        # Weights are kept dequantized, which is fast, for as long as they fit.
        self._constants = Constants(psutil.virtual_memory().available // 2)
        self._programs: dict[Phase, Program] = {}

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if phase not in self._programs:
            graph = onnx.load(self._folder / graph_path(phase), load_external_data=False)
            self._programs[phase] = Program(graph, self._weights, self._constants, self._mode)
        program = self._programs[phase]
        outputs = program.run({name: to_numpy(feeds[name]) for name in program.inputs})
        return {name: to_torch(array) for name, array in outputs.items()}

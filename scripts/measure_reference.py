"""Time decoding on the reference executor, beside ONNX's plain evaluator on the same graph.

python scripts/measure_reference.py BUNDLE
"""

import statistics
import sys
import time
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnx.reference import ReferenceEvaluator

from trtq.bundle import Bundle, graph_path
from trtq.contract import Phase
from trtq.graph.inline import inline_bodies
from trtq.runtime.evaluator import TRT_FP4DynamicQuantize
from trtq.runtime.executor import Executor, to_numpy, to_torch
from trtq.runtime.reference import ReferenceExecutor
from trtq.runtime.runner import Row, Runner

CONTEXT = 64


class PlainExecutor(Executor):
    def __init__(self, bundle: Bundle) -> None:
        graph = inline_bodies(onnx.load(bundle.folder / graph_path("decode")))
        self.evaluator = ReferenceEvaluator(graph, new_ops=[TRT_FP4DynamicQuantize])
        tensors = bundle.tensors()
        self.weights = {w.name: w.array(tensors) for w in bundle.manifest.contract.weights}

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs: Any = self.evaluator.run(
            None, self.weights | {n: to_numpy(x) for n, x in feeds.items()}
        )
        return dict(zip(self.evaluator.output_names, map(to_torch, outputs), strict=True))


def tokens_per_second(bundle: Bundle, executor: Executor, steps: int) -> float:
    # A pool that just holds the run, because the plain evaluator dequantizes all of it each step.
    contract = bundle.manifest.contract.model_copy(update={"max_seq_len": CONTEXT + steps + 1})
    runner = Runner(contract, executor)
    lease = runner.pools.reserve(contract.max_seq_len)
    lease.position = CONTEXT
    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        runner.step([Row(lease, [1])])
        times.append(time.perf_counter() - start)
    return 1 / statistics.median(times[1:])


def main() -> None:
    bundle = Bundle.open(sys.argv[1])
    plain = tokens_per_second(bundle, PlainExecutor(bundle), 5)
    ours = tokens_per_second(bundle, ReferenceExecutor(bundle), 30)
    print(f"tokens/s: plain {plain:.2f}, reference {ours:.2f}, ratio {ours / plain:.1f}")


if __name__ == "__main__":
    main()

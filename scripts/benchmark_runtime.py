"""The parts of scripts/benchmark.py that run a bundle, and so need torch."""

import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from onnx.reference import ReferenceEvaluator

from trtq.bundle import Bundle, graph_path
from trtq.contract import Contract, Phase
from trtq.graph.inline import inline_bodies
from trtq.runtime.batcher import Batcher, Request
from trtq.runtime.evaluator import TRT_FP4DynamicQuantize
from trtq.runtime.executor import TORCH_DTYPES, Executor, to_numpy, to_torch
from trtq.runtime.reference import ReferenceExecutor
from trtq.runtime.runner import Row, Runner
from trtq.runtime.sampling import Sampler, Sampling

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


class IdleExecutor(Executor):
    """Computes nothing, so that only the runtime's own work is left."""

    def __init__(self, contract: Contract, batch: int) -> None:
        self.outputs = {"logits": torch.zeros(batch, 8)} | {
            p.name: torch.zeros(len(p.inputs), batch, *p.row).to(TORCH_DTYPES[p.dtype])
            for p in contract.pools
        }

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.outputs


def decoding_batch(contract: Contract, context: int, tokens: int) -> Batcher:
    """Eight requests that have `context` tokens behind them, and no executor."""
    contract = contract.model_copy(update={"max_batch_size": 8, "max_seq_len": context + tokens})
    batcher = Batcher(Runner(contract, IdleExecutor(contract, 8), 8), 0)
    for _ in range(8):
        request = Request([0] * context, tokens, sampler=Sampler(Sampling(), [], ()), text=None)
        batcher.scheduler.add(request)
        assert request.lease is not None
        request.lease.position, request.tokens = context, [0]
    return batcher


def measure(bundle: Bundle) -> Iterator[str]:
    plain = tokens_per_second(bundle, PlainExecutor(bundle), 5)
    ours = tokens_per_second(bundle, ReferenceExecutor(bundle), 30)
    yield f"reference executor {ours:.2f} tokens/s, plain {plain:.2f}: {ours / plain:.1f}x"
    contexts = (128, 2048, 32768)
    batchers = {n: decoding_batch(bundle.manifest.contract, n, 300) for n in contexts}
    times: dict[int, list[float]] = {n: [] for n in contexts}
    for _ in range(256):  # in turn, so that a change in the machine's speed meets all alike
        for context, batcher in batchers.items():
            start = time.perf_counter()
            batcher.step()
            times[context].append(time.perf_counter() - start)
    for context, found in times.items():
        yield f"runtime alone, batch 8 after {context:,}: {1e6 * statistics.mean(found):.0f} us"

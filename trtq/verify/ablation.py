"""The ablation: the shipped engines against the instrumented ones, one block at a time.

The builder may choose other kernels for each, and whole-model logits would hide a fault in one.
But weights are inputs: with every other block's weights at zero, an engine's logits show one block.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from trtq.core.contract import Contract, Weight
from trtq.core.dtypes import Array
from trtq.core.tolerance import Errors, Verdict, errors_of, judge_errors, sizes
from trtq.runtime.distributed.worker_group import DistributedExecutor
from trtq.runtime.executors.engine import EngineExecutor
from trtq.util.progress import Update
from trtq.verify.blocks import BlockTally, experts_in
from trtq.verify.probe import Probe
from trtq.verify.source import Source
from trtq.verify.trace import logits_of, trace_tapped

Engines = EngineExecutor | DistributedExecutor
_BOTH_ROUND = 2**0.5  # two results that each lie one noise from the exact one
_MAX_GAIN = 256  # a tied head's logits grow with it, and must fit float16


class Ablation(NamedTuple):
    tally: BlockTally
    is_exact: bool  # all logits were the same, bit for bit


class _Alone(NamedTuple):
    """The logits with one block's weights, or none, and the same without that block."""

    logits: Array
    without: Array


def ablate(
    open_engines: Callable[[bool], Engines],
    judged: BlockTally,
    source: Source,
    probe: Probe,
    contract: Contract,
    update: Update,
) -> Ablation | None:
    """`judged` has the verdicts of the instrumented engines, which `open_engines(True)` gives.

    None means that with weights of zero even those give logits that are not finite.
    """
    instrumented = open_engines(True)
    gains = _gains(instrumented, source, probe, contract)
    expected = list(_one_block_at_a_time(instrumented, source, probe, contract, gains, update))
    del instrumented  # the GPU may hold only one copy of the weights
    if not all(np.isfinite(logits).all() for alone in expected for logits in alone):
        return None
    shipped = _one_block_at_a_time(open_engines(False), source, probe, contract, gains, update)
    return _compare(judged, source, probe, shipped, expected)


def _weights_by_block(source: Source, contract: Contract) -> dict[str, list[Weight]]:
    return {
        block.name: [w for w in contract.weights if block.owns(w.name) and not w.is_derived]
        for block in source.decoder.blocks
    }


def _gains(instrumented: Engines, source: Source, probe: Probe, contract: Contract) -> list[int]:
    """Find each block's power of two that makes the embedding as large as what the block adds.

    The final norm would hide the size of a result that dwarfs the embedding. The block's own norm
    undoes the gain.
    """
    blocks, gains = _weights_by_block(source, contract), []
    instrumented.zero_weights([weight for weights in blocks.values() for weight in weights])
    for index, weights in enumerate(blocks.values()):
        instrumented.load_weights(weights)
        borders = islice(trace_tapped(probe, contract, instrumented), index, index + 2)
        before, after = (seen.values.astype(np.float32) for seen in borders)
        instrumented.zero_weights(weights)
        ratio = np.nan_to_num(np.median(sizes(after - before) / sizes(before)), nan=1)
        gains.append(2 ** round(np.log2(np.clip(ratio, 1, _MAX_GAIN))))
    return gains


def _one_block_at_a_time(
    executor: Engines,
    source: Source,
    probe: Probe,
    contract: Contract,
    gains: list[int],
    update: Update,
) -> Iterator[_Alone]:
    """The logits with no block's weights, and then with each one's alone."""
    blocks = _weights_by_block(source, contract)
    table = next(w for w in contract.weights if w.name == f"{source.decoder.embedding}.weight")
    executor.zero_weights([weight for weights in blocks.values() for weight in weights])
    without = {1: logits_of(probe, contract, executor)}
    yield _Alone(without[1], np.zeros_like(without[1]))
    for done, ((name, weights), gain) in enumerate(zip(blocks.items(), gains, strict=True)):
        update(f"{name} alone", done, len(blocks))
        executor.scale_weight(table, gain)
        if gain not in without:
            without[gain] = logits_of(probe, contract, executor)
        executor.load_weights(weights)
        yield _Alone(logits_of(probe, contract, executor), without[gain])
        executor.zero_weights(weights)
        executor.scale_weight(table, 1 / gain)


def _compare(
    judged: BlockTally,
    source: Source,
    probe: Probe,
    shipped: Iterator[_Alone],
    instrumented: list[_Alone],
) -> Ablation:
    decoder, tally, is_exact = source.decoder, BlockTally(), True
    groups = {phrase: mask[probe.with_logits] for phrase, mask in probe.groups.items()}
    head_noise = judged.verdicts[decoder.head].noise
    routed = {part.name for part in source.parts() if experts_in(part)}
    blocks = [None, *decoder.blocks]
    for block, (actual, _), (expected, without) in zip(blocks, shipped, instrumented, strict=True):
        name = block.name if block else f"{decoder.embedding} or {decoder.head}"
        is_exact &= np.array_equal(actual, expected)
        if not np.isfinite(actual).all():
            tally.verdicts[name] = Verdict(np.inf, 0, "alone, it gives logits that are not finite")
            continue
        # Errors count against what the block changes in the logits, if that is more than rounding.
        effect = expected - without
        if np.median(sizes(effect) / sizes(expected)) < head_noise:
            effect = expected
        noise = head_noise * sizes(expected) / sizes(effect)
        noise += judged.verdicts[block.name].noise if block else 0
        errors = errors_of(actual - expected, effect, _BOTH_ROUND * noise)
        kept = np.ones(len(actual), bool)
        if name in routed:  # a near tie gives a token other experts, and the engines hide which
            worst = np.argsort(errors.total / errors.noise)[-min(3 + len(kept) // 8, len(kept)) :]
            kept[worst] = errors.total[worst] <= 2 * errors.noise[worst]
        tally.verdicts[name] = judge_errors(
            Errors(*(values[kept] for values in errors)),
            {phrase: mask[kept] for phrase, mask in groups.items()},
        )
    return Ablation(tally, is_exact)

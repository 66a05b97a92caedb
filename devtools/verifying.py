"""Short ways to judge a bundle's blocks, with any executor or graphs in the engines' place."""

from pathlib import Path

from trtq.bundle.layout import CHECKPOINT
from trtq.bundle.store import Bundle
from trtq.runtime.executors.interface import Executor
from trtq.util.progress import silent
from trtq.verify.blocks import BlockTally, judge_trace
from trtq.verify.probe import probe_for
from trtq.verify.source import Source
from trtq.verify.trace import streams_of, trace_graphs, trace_tapped


def source_of(bundle: Bundle, checkpoint: Path | None = None) -> Source:
    return Source.open(checkpoint or bundle.folder / CHECKPOINT, bundle.manifest, "the checkpoint")


def judged(
    bundle: Bundle,
    instrumented: Executor | None = None,
    checkpoint: Path | None = None,
    seed: int = 0,
) -> BlockTally:
    """The bundle's graphs, or `instrumented`, against the bundle's checkpoint or another one."""
    probe, source = probe_for(bundle, seed), source_of(bundle, checkpoint)
    if instrumented:
        trace = trace_tapped(probe, bundle.manifest.contract, instrumented)
    else:
        trace = trace_graphs(probe, bundle, streams_of(bundle), source.decoder.inventory.states)
    return judge_trace(source, probe, trace, silent)


def faults(tally: BlockTally) -> dict[str, str]:
    return {name: verdict.fault for name, verdict in tally.verdicts.items() if verdict.fault}

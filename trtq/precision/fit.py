"""Whether a plan fits its GPUs, and the smallest split that would."""

from collections.abc import Callable
from dataclasses import replace

from trtq.findings import Findings
from trtq.gpus import CARDS, Target
from trtq.precision.memory import Memory, card_for, shortfall
from trtq.precision.parallel import Splitter
from trtq.precision.tensorrt_llm import ARCHITECTURES


def fit(
    memory: Memory,
    target: Target,
    family: str,
    make_splitter: Callable[[], Splitter] | None,
    findings: Findings,
    *,
    suggests: bool,
) -> Memory:
    """`memory`, with what each rank holds and any suggestion."""
    needed, parallel, splitter = memory.total_bytes or 0, target.parallel, None
    if make_splitter and target.is_tensorrt_llm:
        splitter = make_splitter()
        if obstacle := splitter.obstacle(parallel):
            findings.add(
                "split-invalid",
                f"{parallel} does not work: {obstacle}. {splitter.alternatives(parallel)}",
            )
            return memory
        memory = replace(memory, ranks=splitter.ranks(parallel))
        needed = max(rank.total_bytes for rank in memory.ranks)
    message = shortfall(needed, target.gpu, "Its largest rank" if parallel.gpus > 1 else "It")
    if not message:
        return memory

    if make_splitter and family in ARCHITECTURES:
        card = card_for(target.gpu).memory or 0
        can_run = (suggests or target.is_tensorrt_llm) and not findings.failed
        if can_run and (split := (splitter or make_splitter()).smallest(card)):
            message += f" It fits {split.gpus} of them with backend: tensorrt-llm, {split}."
            memory = replace(memory, suggested_split=split.settings())
    elif make_splitter:
        message += f" An engine runs on one GPU, and no TensorRT-LLM release runs {family}"
        fits_none = all(needed > (card.memory or 0) for card in CARDS.values())
        message += ", so it builds and cannot yet be served." if fits_none else "."
    findings.add("exceeds-gpu-memory", message)
    return memory

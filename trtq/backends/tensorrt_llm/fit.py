"""Whether a plan fits its GPUs, and the smallest split under TensorRT-LLM that would."""

from dataclasses import replace

from trtq.backends.tensorrt_llm.architectures import ARCHITECTURES
from trtq.backends.tensorrt_llm.splitting import Splitter
from trtq.core.findings import Findings
from trtq.core.gpus import CARDS
from trtq.core.target import Target
from trtq.planning.backend import Draft
from trtq.planning.memory import Memory, card_for, shortfall


def fit_ranks(memory: Memory, target: Target, draft: Draft | None, findings: Findings) -> Memory:
    needed, parallel = memory.total_bytes or 0, target.parallel
    if draft:
        splitter = Splitter(draft)
        if obstacle := splitter.obstacle(parallel):
            findings.add(
                "split-invalid",
                f"{parallel} does not work: {obstacle}. {splitter.alternatives(parallel)}",
            )
            return memory
        memory = replace(memory, ranks=splitter.ranks(parallel))
        needed = max(rank.total_bytes for rank in memory.ranks)
    if message := shortfall(needed, target.gpu, "Its largest rank" if parallel.gpus > 1 else "It"):
        return suggest_split(memory, needed, message, draft, findings)
    return memory


def suggest_split(
    memory: Memory, needed: int, message: str, draft: Draft | None, findings: Findings
) -> Memory:
    """Warn with `message` that a GPU cannot hold `needed` bytes, and add what would help."""
    if draft and draft.family in ARCHITECTURES:
        precision, card = draft.config.precision, card_for(draft.target.gpu).memory or 0
        # With another backend, nothing has checked that TensorRT-LLM takes what these keys make.
        is_as_stored = not precision.overrides and precision.activations == "auto"
        can_run = (is_as_stored or draft.target.can_split) and not findings.failed
        if can_run and (split := Splitter(draft).smallest(card)):
            message += f" It fits {split.gpus} of them with backend: tensorrt-llm, {split}."
            memory = replace(memory, suggested_split=split.settings())
    elif draft:
        message += f" An engine runs on one GPU, and no TensorRT-LLM release runs {draft.family}"
        fits_none = all(needed > (card.memory or 0) for card in CARDS.values())
        message += ", so it builds and cannot yet be served." if fits_none else "."
    findings.add("exceeds-gpu-memory", message)
    return memory

"""What to tell the user when the caches must shrink, or the weights leave no memory for them."""

from dataclasses import replace

from trtq.core.findings import Findings
from trtq.core.gpus import CARDS, Gpu
from trtq.core.target import Target
from trtq.planning.memory import KVCacheCapacity, card_bytes, card_for
from trtq.planning.plan import Memory
from trtq.planning.splitter import Splitter
from trtq.util.messages import human_bytes


def fit(
    memory: Memory, target: Target, splitter: Splitter | None, findings: Findings
) -> tuple[Memory, list[Gpu]]:
    """Complete `memory` for the target, and list the cards on which the caches are whole.

    `splitter` is None where the architecture is not supported.
    """
    gpu, parallel = target.gpu, target.parallel
    if splitter is None:
        if message := shortfall(memory.weights_bytes or 0, gpu):
            findings.add("exceeds-gpu-memory", message)
        return memory, []
    if obstacle := splitter.obstacle(parallel):
        message = f"{parallel} does not work: {obstacle}. {splitter.alternatives(parallel)}"
        findings.add("split-invalid", message)
        return memory, []
    memory = splitter.placed(memory, parallel)
    if memory.weights_bytes is None and not memory.ranks:  # none of its tensors was found
        return memory, []
    capacity = splitter.capacity(memory, parallel, gpu)
    cards = [card for card in CARDS.values() if splitter.capacity(memory, parallel, card).is_whole]
    memory = replace(memory, cache_tokens=capacity.tokens)
    if capacity.is_whole:
        return memory, cards

    split = None
    if not findings.failed:
        split = splitter.smallest(memory, gpu, memory.max_batch_size * memory.max_seq_len)
        if not (split or capacity.tokens):
            split = splitter.smallest(memory, gpu, 1)
    settings = f"{splitter.other_settings}{split}"
    if capacity.tokens:
        message = describe_limited(capacity, gpu)
        if not memory.scratch_bytes:
            message = f"Before the engines' scratch, {message}"
        if split:
            message += f" They are whole on {split.gpus} cards with {settings}."
        findings.add("caches-limited", message)
    else:
        who = "its largest rank" if parallel.gpus > 1 else "it"
        message = why_no_caches(max(memory.fixed_bytes_by_rank), gpu, who)
        if split:
            message += f" It fits {split.gpus} of them with {settings}."
        else:
            message += " Choose a card with more memory, or quantize more of the model."
        findings.add("exceeds-gpu-memory", message)
    return replace(memory, suggested_split=split.settings() if split else None), cards


def shortfall(needed: int, gpu: Gpu, who: str = "It") -> str | None:
    """Say so if one card of the target cannot hold `needed` bytes."""
    if needed <= card_bytes(gpu):
        return None
    card = card_for(gpu)
    which = card.name if card is gpu else f"the largest {gpu.name} card, {card.name},"
    return (
        f"{who} needs {human_bytes(needed)} of GPU memory, which is more than one card has: "
        f"{which} has {human_bytes(card_bytes(gpu))}."
    )


def why_no_caches(taken: int, gpu: Gpu, who: str) -> str:
    """`who` needs `taken` bytes before its caches."""
    return shortfall(taken, gpu, f"Without its caches, {who}") or (
        f"Without its caches, {who} needs {human_bytes(taken)} of GPU memory, which leaves too "
        f"little for them: {card_for(gpu).name} has {human_bytes(card_bytes(gpu))}."
    )


def describe_limited(capacity: KVCacheCapacity, gpu: Gpu) -> str:
    tokens, sequences, batch, longest = capacity
    text = (
        f"{card_for(gpu).name} has room for {tokens:,} tokens of cache, and batch {batch} at "
        f"{longest:,} tokens would take {batch * longest:,}. The caches shrink to fit, and a "
        "request waits until there is room for it."
    )
    if sequences < batch:
        text += f" At most {sequences:,} can run at once."
    if tokens < longest:
        text += f" None can be longer than {tokens:,} tokens."
    return text

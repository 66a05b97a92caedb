"""What to tell the user when the caches must shrink, or the weights leave them no room."""

from collections.abc import Callable
from dataclasses import replace

from trtq.core.findings import Findings
from trtq.core.target import Parallel, Target
from trtq.planning.memory import Memory, shortfall
from trtq.planning.room import KVCacheCapacity, describe_limited, why_no_room


def judge_room(
    memory: Memory,
    room: KVCacheCapacity | None,
    target: Target,
    findings: Findings,
    smallest_split: Callable[[], Parallel | None] = lambda: None,
    settings: str = "",
) -> Memory:
    """`settings` are the other keys that the suggested split needs, as a message has them."""
    weights, scratch = memory.weights_bytes or 0, memory.scratch_bytes or 0
    if room is None:
        if message := shortfall(weights, target.gpu):
            findings.add("exceeds-gpu-memory", message)
        return memory
    memory = replace(memory, cache_tokens=room.tokens)
    if room.is_whole:
        return memory
    split = smallest_split()
    if room.tokens:
        message = describe_limited(room, target.gpu)
        if not scratch:
            message = f"Before the engines' scratch, {message}"
        if split:
            message += f" They are whole on {split.gpus} cards with {settings}{split}."
        findings.add("caches-limited", message)
    else:
        fullest = max(
            (r.total_bytes - r.cache_bytes for r in memory.ranks), default=weights + scratch
        )
        who = "its largest rank" if target.parallel.gpus > 1 else "it"
        message = why_no_room(fullest, target.gpu, who)
        if split:
            message += f" It fits {split.gpus} of them with {settings}{split}."
        else:
            message += " Choose a card with more memory, or quantize more of the model."
        findings.add("exceeds-gpu-memory", message)
    return replace(memory, suggested_split=split.settings() if split else None)

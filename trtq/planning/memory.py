"""How much GPU memory a plan needs, before the builder's scratch."""

import math
from dataclasses import dataclass, field

from trtq.config import LimitsSection
from trtq.core.contract import PAGE_SIZE, pages_for
from trtq.core.declarations import Cache, Inventory
from trtq.core.dtypes import byte_size
from trtq.core.gpus import CARDS, Gpu
from trtq.util.messages import human_bytes


@dataclass(frozen=True)
class Rank:
    rank: int
    weights_bytes: int
    cache_bytes: int
    total_bytes: int
    scratch_bytes: int | None = None  # an estimate, for trtq's own engines


@dataclass(frozen=True)
class Memory:
    weights_bytes: int | None  # None if only a quantization config is at hand
    weights_by_part: dict[str, int]
    left_out_bytes: int
    kv_bytes_per_token: int | None  # over all layers; None if the architecture is not supported
    state_bytes_per_sequence: int | None
    cache_bytes: int | None  # KV cache and state, with every sequence at the limits
    total_bytes: int | None
    max_batch_size: int
    max_seq_len: int
    card: str  # the target, or the largest card of its compute capability
    cache_tokens: int | None = None  # that fit on `card` beside the weights, up to the limits
    scratch_bytes: int | None = None  # of one GPU, with its buffers; an estimate
    fits: list[str] = field(default_factory=list)  # cards that take it, with its caches whole
    ranks: list[Rank] = field(default_factory=list)  # empty for one GPU with own engines
    suggested_split: dict[str, int] | None = None  # the smallest that fits, if this one does not


def token_bytes(cache: Cache, kv_dtype: str) -> int:
    return byte_size(kv_dtype, [math.prod(cache.key) + math.prod(cache.value)])


def sequence_bytes(cache: Cache, kv_dtype: str, tokens: int) -> int:
    return token_bytes(cache, kv_dtype) * PAGE_SIZE * pages_for(tokens, cache.window)


def estimate(
    parts: dict[str, int],
    left_out: int,
    inventory: Inventory | None,
    kv_dtype: str,
    limits: LimitsSection,
    gpu: Gpu,
) -> Memory:
    per_token = per_sequence = caches = None
    if inventory:
        per_token = sum(token_bytes(cache, kv_dtype) for cache in inventory.caches)
        per_sequence = sum(byte_size("float32", state.shape) for state in inventory.states)
        paged = sum(sequence_bytes(c, kv_dtype, limits.max_seq_len) for c in inventory.caches)
        caches = limits.max_batch_size * (paged + per_sequence)
    weights = sum(parts.values()) if parts else None
    total = weights + (caches or 0) if weights else None
    return Memory(
        weights,
        dict(sorted(parts.items(), key=lambda part: -part[1])),
        left_out,
        per_token,
        per_sequence,
        caches,
        total,
        limits.max_batch_size,
        limits.max_seq_len,
        card_for(gpu).name,
    )


def card_for(gpu: Gpu) -> Gpu:
    """For a bare compute capability, its largest card."""
    same_kind = [card for card in CARDS.values() if card.sm == gpu.sm] or list(CARDS.values())
    return gpu if gpu.memory else max(same_kind, key=lambda card: card.memory or 0)


def shortfall(needed: int, gpu: Gpu, who: str = "It") -> str | None:
    """Say so if one card of the target cannot hold `needed` bytes."""
    card = card_for(gpu)
    if needed <= (card.memory or 0):
        return None
    which = card.name if card is gpu else f"the largest {gpu.name} card, {card.name},"
    return (
        f"{who} needs {human_bytes(needed)} of GPU memory, which is more than one card has: "
        f"{which} has {human_bytes(card.memory or 0)}."
    )

"""What a step is asked to do: its rows' contexts, and how its tokens are routed to experts."""

import functools
from typing import NamedTuple

import numpy as np

from trtq.core.dtypes import Array


class Load(NamedTuple):
    contexts: tuple[int, ...]  # the tokens that each row's sequence has in the caches
    tokens: int  # in each row
    logits: int  # the tokens whose logits are wanted
    skew: float = 0  # the n-th most popular expert is chosen in proportion to n ** -skew

    @property
    def rows(self) -> int:
        return len(self.contexts)

    @property
    def starts(self) -> Array:
        return np.array(self.contexts, np.int64)

    def keys_seen(self, window: int | None) -> int:
        """Sum the keys of all tokens. A token sees itself and those before it."""
        start = self.starts
        end = start + self.tokens
        rising = np.clip(window or end, start, end)  # from here on, the window is full
        total = (rising * (rising + 1) - start * (start + 1)) // 2
        return int((total + (end - rising) * (window or 0)).sum())


@functools.lru_cache(64)
def _chances(experts: int, top_k: int, skew: float) -> Array:
    """Each expert's chance of being chosen by a token. They sum to `top_k`, and none passes 1."""
    weights = np.arange(1.0, experts + 1) ** -skew
    always = next(n for n in range(top_k) if (top_k - n) * weights[n] <= weights[n:].sum() + 1e-9)
    return np.minimum(1, weights * (top_k - always) / weights[always:].sum())


def distinct_share(experts: int, top_k: int, tokens: int, skew: float) -> float:
    """The part of a bank that so many tokens are expected to choose."""
    return float((1 - (1 - _chances(experts, top_k, skew)) ** tokens).mean())


def tokens_by_expert(experts: int, top_k: int, tokens: int, skew: float) -> Array:
    """One typical routing: the expected number of experts, each with its share of the tokens."""
    chosen = round(experts * distinct_share(experts, top_k, tokens, skew))
    return np.round(tokens * _chances(chosen, top_k, skew)).clip(1).astype(np.int64)

"""How a backend's runtime spreads a model over GPUs: which splits work, and what each one holds."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from trtq.core.contract import Contract
from trtq.core.gpus import Gpu
from trtq.core.target import Parallel
from trtq.planning.memory import KVCacheCapacity, card_bytes, declared_pools, usable_bytes
from trtq.planning.plan import Memory, ProvisionalPlan, Rank

_MAX_GPUS = 64  # in a suggestion
_GPUS_A_HOST = 8


class Splitter(ABC):
    max_stages: float = math.inf  # a remedy names it, once a split has more
    other_settings = ""  # the keys that a suggested split also needs, as a message has them

    def __init__(self, plan: ProvisionalPlan) -> None:
        self.plan, self.pools = plan, functools.cache(self._pools)

    @abstractmethod
    def obstacle(self, parallel: Parallel) -> str | None:
        """Say why this split does not work. The methods below get only those that do."""

    @abstractmethod
    def stages(self, count: int) -> list[range]:
        """List the layers of each pipeline stage."""

    @abstractmethod
    def placed(self, memory: Memory, parallel: Parallel) -> Memory:
        """Add to `memory` what each rank holds, and any scratch."""

    @abstractmethod
    def capacity(self, placed: Memory, parallel: Parallel, gpu: Gpu) -> KVCacheCapacity:
        """Size the caches as the runtime would on such cards."""

    def needed_bytes(self, rank: Rank) -> int:
        """A split is suggested only if this much of each rank fits the usable part of a card."""
        return rank.fixed_bytes

    def _pools(self, parallel: Parallel) -> Contract:
        plan, stages = self.plan, self.stages(parallel.pipeline)
        dtype, limits = plan.kv_cache.dtype, plan.config.limits
        return declared_pools(plan.inventory, dtype, limits, parallel.tensor, stages)

    def _working(self, gpus: int) -> Iterator[Parallel]:
        """Tensor parallelism up to a host's GPUs comes first, and whole experts before shards."""
        divisors = [n for n in range(gpus, 0, -1) if gpus % n == 0]
        for tensor in sorted(divisors, key=lambda n: n > _GPUS_A_HOST):
            for expert in divisors:
                if not self.obstacle(parallel := Parallel(tensor, expert, gpus // tensor)):
                    yield parallel

    def alternatives(self, parallel: Parallel) -> str:
        tried = (Parallel(n, math.gcd(n, parallel.expert)) for n in range(1, _MAX_GPUS + 1))
        text = ", ".join(str(other.tensor) for other in tried if not self.obstacle(other))
        if parallel.pipeline > self.max_stages:
            text += f", and pipeline_parallel up to {self.max_stages}"
        same = parallel.gpus > 1 and next(self._working(parallel.gpus), None)
        works = f" On {parallel.gpus} GPUs, {same} works." if same else ""
        return f"tensor_parallel can be {text}.{works}"

    def smallest(self, memory: Memory, gpu: Gpu, min_tokens: int) -> Parallel | None:
        """Find the split with the fewest GPUs whose caches hold so many tokens."""
        counts = (n for n in range(2, _MAX_GPUS + 1) if n in (2, 4) or n % _GPUS_A_HOST == 0)
        for parallel in (parallel for count in counts for parallel in self._working(count)):
            placed = self.placed(memory, parallel)
            fits = max(map(self.needed_bytes, placed.ranks)) <= usable_bytes(card_bytes(gpu))
            if fits and self.capacity(placed, parallel, gpu).tokens >= min_tokens:
                return parallel
        return None

"""Splitting a model over GPUs for trtq's own engines: which splits work, and what a rank holds."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from trtq.core.contract import Contract
from trtq.core.declarations import Inventory
from trtq.core.dtypes import byte_size
from trtq.core.gpus import Gpu
from trtq.core.shard_spec import ShardSpec
from trtq.core.target import Parallel
from trtq.planning.backend import ProvisionalPlan
from trtq.planning.cuts import cut_of, why_uncut
from trtq.planning.memory import Rank, card_for, sequence_bytes
from trtq.planning.plan import ModulePlan
from trtq.planning.room import KVCacheCapacity, declared_pools, room_beside
from trtq.planning.sizes import size_on_gpu
from trtq.planning.stages import layer_of, layers_by_stage

MAX_GPUS = 64  # in a suggestion
_GPUS_A_HOST = 8
_USABLE = 0.9  # of a card, in a suggestion; CUDA and NCCL need some of the rest


class Sharding:
    def __init__(self, draft: ProvisionalPlan, scratch: Callable[[int], int]) -> None:
        """`scratch` estimates that of a rank, from the number of tensor ranks."""
        self._draft, self.scratch = draft, functools.cache(scratch)
        inventory, wanted = draft.inventory, draft.config.precision.dtype
        self._modules = [module for module in draft.modules.values() if not module.left_out]
        # Tens of thousands of modules are of a few kinds, each of which is cut in one way.
        self._kinds: dict[object, ModulePlan] = {}
        self._bytes: Counter[tuple[int, object]] = Counter()  # by layer and kind
        for module in self._modules:
            declared, stored = module.declared, module.stored
            kind = declared.role, declared.shape, module.weights, stored and stored.block
            self._kinds.setdefault(kind, module)
            size = size_on_gpu(module, wanted, draft.dtype)
            self._bytes[layer_of(module, inventory.layers), kind] += size
        kinds = {module.kind: module for module in self._kinds.values()}
        tied = None if "head" in kinds else kinds.get("embedding")
        self._tied_bytes = size_on_gpu(tied, wanted, draft.dtype) if tied else 0
        self._max_stages = inventory.layers - len(inventory.joined)
        self.stages = functools.cache(functools.partial(layers_by_stage, self._modules, inventory))

    def obstacle(self, parallel: Parallel) -> str | None:
        inventory, block = self._draft.inventory, self._draft.fp8_block
        if parallel.pipeline > self._max_stages:
            own = " that share no indexer with the one before" if inventory.joined else ""
            return f"the model has only {self._max_stages} layers{own}"
        modules = (module for module in self._kinds.values() if module.kind != "head")
        return next(filter(None, (why_uncut(m, parallel.tensor, block) for m in modules)), None)

    def _working(self, gpus: int) -> Iterator[Parallel]:
        """The most tensor ranks first, as long as they fit one host."""
        divisors = [n for n in range(gpus, 0, -1) if gpus % n == 0]
        for tensor in sorted(divisors, key=lambda n: n > _GPUS_A_HOST):
            if not self.obstacle(parallel := Parallel(tensor, 1, gpus // tensor)):
                yield parallel

    def alternatives(self, parallel: Parallel) -> str:
        sizes = [str(n) for n in range(1, MAX_GPUS + 1) if not self.obstacle(Parallel(n))]
        same = next(self._working(parallel.gpus), None)
        works = f" On {parallel.gpus} GPUs, {same} works." if same else ""
        most = self._max_stages
        stages = f", and pipeline_parallel up to {most}" if parallel.pipeline > most else ""
        return f"tensor_parallel can be {', '.join(sizes)}{stages}.{works}"

    def smallest(self, gpu: Gpu, *, whole: bool) -> Parallel | None:
        """That has room for `whole` caches, or else for any."""
        usable = _USABLE * (card_for(gpu).memory or 0)
        counts = (n for n in range(2, MAX_GPUS + 1) if n in (2, 4) or n % _GPUS_A_HOST == 0)
        for parallel in (parallel for count in counts for parallel in self._working(count)):
            ranks = self.ranks(parallel)
            if max(rank.total_bytes - rank.cache_bytes for rank in ranks) <= usable:
                room = room_on(ranks, self.pools(parallel), gpu)
                if room.is_whole if whole else room.tokens:
                    return parallel
        return None

    def _of_a_rank(self, ranks: int) -> Inventory:
        """The caches and states."""

        def heads(row: tuple[int, int]) -> tuple[int, int]:
            return max(1, row[0] // ranks), row[1]

        whole = self._draft.inventory
        return Inventory(
            caches=[replace(c, key=heads(c.key), value=heads(c.value)) for c in whole.caches],
            states=[
                replace(s, shape=ShardSpec.of(s.runs, s.axis, ranks).shape(s.shape))
                for s in whole.states
            ],
        )

    def pools(self, parallel: Parallel) -> Contract:
        draft, stages = self._draft, self.stages(parallel.pipeline)
        inventory = self._of_a_rank(parallel.tensor)
        return declared_pools(inventory, draft.kv_cache.dtype, draft.config.limits, stages)

    def ranks(self, parallel: Parallel) -> list[Rank]:
        draft, tensor = self._draft, parallel.tensor
        limits, inventory = draft.config.limits, self._of_a_rank(tensor)
        cuts = {kind: cut_of(m, tensor, draft.fp8_block) for kind, m in self._kinds.items()}
        weights: Counter[int | None] = Counter()  # these two are by layer
        caches: Counter[int | None] = Counter()
        for (layer, kind), size in self._bytes.items():
            cut = cuts[kind]
            weights[layer] += size * sum(cut.widths) // cut.whole if cut else size
        if parallel.pipeline > 1:
            weights[draft.inventory.layers - 1] += self._tied_bytes
        for cache in inventory.caches:
            caches[cache.layer] += sequence_bytes(cache, draft.kv_cache.dtype, limits.max_seq_len)
        for state in inventory.states:
            caches[state.layer] += byte_size("float32", state.shape)

        ranks, scratch = [], self.scratch(tensor)
        for stage, layers in enumerate(self.stages(parallel.pipeline)):
            held = sum(weights[layer] for layer in layers)
            kept = limits.max_batch_size * sum(caches[layer] for layer in layers)
            total = held + kept + scratch
            ranks += [Rank(rank, held, kept, total, scratch) for rank in parallel.ranks_of(stage)]
        return sorted(ranks, key=lambda rank: rank.rank)


def room_on(ranks: list[Rank], pools: Contract, gpu: Gpu) -> KVCacheCapacity:
    by_stage = ranks[:: -(len(ranks) // pools.pipeline_parallel)]
    return room_beside([rank.total_bytes - rank.cache_bytes for rank in by_stage], pools, gpu)

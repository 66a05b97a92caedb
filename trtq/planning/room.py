"""How much cache fits on a card beside the weights, as the runtime will size its pools."""

from collections.abc import Sequence
from typing import NamedTuple

from trtq.config import LimitsSection
from trtq.core.contract import PAGE_SIZE, Contract, Pool, budget_of_stages, room_for
from trtq.core.declarations import Inventory
from trtq.core.gpus import Gpu
from trtq.core.step_inputs import SLOTS, page_table
from trtq.errors import TrtqError
from trtq.planning.memory import card_for, shortfall
from trtq.util.messages import human_bytes

CACHE_SHARE = 0.9  # of the free memory: what the engine executor, and TensorRT-LLM, give the caches


class KVCacheCapacity(NamedTuple):
    tokens: int  # over all sequences, and at most what the limits ask for; 0 if nothing can run
    sequences: int  # that can run at once
    max_batch_size: int
    max_seq_len: int

    @property
    def is_whole(self) -> bool:
        return self.tokens == self.max_batch_size * self.max_seq_len


def declared_pools(
    inventory: Inventory, kv_dtype: str, limits: LimitsSection, stages: Sequence[range] = ()
) -> Contract:
    """The part of a contract that sizes the pools, which is known before any graph is."""
    stage_of: dict[int | None, int] = {
        layer: stage for stage, layers in enumerate(stages) for layer in layers
    }
    pools = [
        Pool(
            name=cache.name,
            role="kv_cache",
            dtype=kv_dtype,
            row=list(row),
            table=page_table(cache.window).name,
            window=cache.window,
            inputs=[cache.name],
            stage=stage_of.get(cache.layer, 0),
        )
        for cache in inventory.caches
        for row in (cache.key, cache.value)
    ]
    pools += [
        Pool(
            name=state.name,
            role="state",
            dtype="float32",
            row=list(state.shape),
            table=SLOTS.name,
            inputs=[state.name],
            stage=stage_of.get(state.layer, 0),
        )
        for state in inventory.states
    ]
    return Contract.model_construct(
        page_size=PAGE_SIZE,
        max_batch_size=limits.max_batch_size,
        max_seq_len=limits.max_seq_len,
        pipeline_parallel=len(stages) or 1,
        pools=pools,
    )


def room_beside(taken: Sequence[int], contract: Contract, gpu: Gpu) -> KVCacheCapacity:
    """`taken` is what the weights, and any scratch, take of a card in each pipeline stage."""
    batch, longest = contract.max_batch_size, contract.max_seq_len
    card = card_for(gpu).memory or 0
    budget = budget_of_stages(contract, [int(CACHE_SHARE * (card - size)) for size in taken])
    try:
        sizes = room_for(contract, batch, budget)
    except TrtqError:
        return KVCacheCapacity(0, 0, batch, longest)
    sequences, tokens = batch, batch * longest
    for table, pool in {pool.table: pool for pool in contract.pools}.items():
        whole, pages = divmod(sizes[table], contract.entries(pool, longest))
        tokens = min(tokens, whole * longest + pages * contract.page_size)
        grows = pool.role == "kv_cache" and not pool.window
        sequences = min(sequences, sizes[table] if grows else whole)
    return KVCacheCapacity(tokens, sequences, batch, longest)


def why_no_room(taken: int, gpu: Gpu, who: str) -> str:
    """`who` needs `taken` bytes before its caches."""
    card = card_for(gpu)
    return shortfall(taken, gpu, f"Without its caches, {who}") or (
        f"Without its caches, {who} needs {human_bytes(taken)} of GPU memory, which leaves too "
        f"little for them: {card.name} has {human_bytes(card.memory or 0)}."
    )


def describe_limited(room: KVCacheCapacity, gpu: Gpu) -> str:
    text = (
        f"{card_for(gpu).name} has room for {room.tokens:,} tokens of cache, and batch "
        f"{room.max_batch_size} at {room.max_seq_len:,} tokens would take "
        f"{room.max_batch_size * room.max_seq_len:,}. The caches shrink to fit, and a request "
        "waits until there is room for it."
    )
    if room.sequences < room.max_batch_size:
        text += f" At most {room.sequences:,} can run at once."
    if room.tokens < room.max_seq_len:
        text += f" None can be longer than {room.tokens:,} tokens."
    return text

"""The KV pages and state slots, as torch tensors on either device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from trtq.contract import RESERVED, Contract, Pool
from trtq.dtypes import byte_size
from trtq.errors import TrtqError
from trtq.runtime.executor import TORCH_DTYPES


@dataclass(eq=False)
class Lease:
    """One sequence's share of the pools, and how far it has got."""

    capacity: int  # tokens
    entries: dict[str, list[int]]  # by table: its pages in order, or its one slot
    position: int = 0


class Pools:
    def __init__(
        self, contract: Contract, device: torch.device, sequences: int, *, widen: bool = False
    ) -> None:
        """Room for that many sequences of the greatest length. `widen` stores 16 bits as 32."""
        self._contract = contract
        self.tables: dict[str, Pool] = {pool.table: pool for pool in contract.pools}
        sizes = {
            table: RESERVED + sequences * contract.entries(pool, contract.max_seq_len)
            for table, pool in self.tables.items()
        }
        self._free = {
            table: list(range(size - 1, RESERVED - 1, -1)) for table, size in sizes.items()
        }
        self._bytes: dict[str, torch.Tensor] = {}  # by pool: [caches, pages or slots, rows, bytes]
        self.feeds: dict[str, torch.Tensor] = {}
        for pool in contract.pools:
            page = [contract.page_size] if pool.role == "kv_cache" else []
            dtype = "float32" if widen and pool.dtype != "fp8" else pool.dtype
            # TensorRT wants each input to start at a multiple of 256 bytes.
            multiple = 256 // math.gcd(byte_size(dtype, [*page, *pool.row]), 256)
            size = sizes[pool.table]
            shape = (len(pool.inputs), size + -size % multiple, *page, *pool.row)
            data = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device)
            raw = data.view(torch.uint8).view(*shape[:2], page[0] if page else 1, -1)
            raw[:, :RESERVED] = 0
            self._bytes[pool.name] = raw
            self.feeds.update(zip(pool.inputs, data[:, :size], strict=True))

    def reserve(self, tokens: int) -> Lease:
        """Take all that a sequence of this length will need, so that it cannot run out later."""
        needed = {t: self._contract.entries(pool, tokens) for t, pool in self.tables.items()}
        if any(count > len(self._free[table]) for table, count in needed.items()):
            raise TrtqError("The caches are full. Let a running request finish first.")
        entries = {t: [self._free[t].pop() for _ in range(count)] for t, count in needed.items()}
        # State starts at zero; and a NaN left by another request would survive masking.
        for pool in self._contract.pools:
            self._bytes[pool.name][:, entries[pool.table]] = 0
        return Lease(tokens, entries)

    def release(self, lease: Lease) -> None:
        while lease.entries:
            table, entries = lease.entries.popitem()
            self._free[table] += reversed(entries)

    def store(
        self, outputs: Mapping[str, torch.Tensor], places: Mapping[str, torch.Tensor]
    ) -> None:
        """Scatter a step's new rows. `places` gives, by table, each row's index in its pool."""
        for pool in self._contract.pools:
            if pool.role == "state" and pool.name not in outputs:  # a plugin updated it in place
                continue
            target = self._bytes[pool.name].flatten(1, 2)
            rows = outputs[pool.name].view(torch.uint8).flatten(2)
            if rows.shape[-1] % 8 == 0:  # a scatter moves one element a thread
                target, rows = target.view(torch.int64), rows.view(torch.int64)
            target.index_copy_(1, places[pool.table], rows)

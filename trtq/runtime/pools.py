"""The KV pages, state slots, block tables and snapshots, as torch tensors on either device."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from trtq.core.contract import BLANK, DISCARD, RESERVED, Contract
from trtq.core.dtypes import byte_size
from trtq.runtime.allocator import Allocator, Lease
from trtq.runtime.executors.interface import TORCH_DTYPES
from trtq.runtime.orders import Change, Save, SetTables, Zero
from trtq.runtime.prefixes import PrefixCache
from trtq.runtime.sizing import Sizes, snapshot_entries
from trtq.runtime.transfers import indices, upload


class Pools(Allocator):
    def __init__(
        self, contract: Contract, device: torch.device, sizes: Sizes, stage: int | None = None
    ) -> None:
        """It keeps account of every table. With a `stage`, it has only that one's tensors."""
        self._held = [pool for pool in contract.pools if stage in (None, pool.stage)]
        prefixes = PrefixCache(contract.page_size, sizes.snapshots) if sizes.caches else None
        super().__init__(contract, sizes.entries, prefixes)
        self._device = device
        self._bytes: dict[str, torch.Tensor] = {}  # by pool: [all pages or slots, rows, bytes]
        self._snapshots: dict[str, torch.Tensor] = {}  # [snapshots, caches, entries, rows, bytes]
        self._firsts: dict[str, torch.Tensor] = {}  # [caches, 1]: each cache's first page or slot
        self.feeds: dict[str, torch.Tensor] = {}
        for pool in self._held:
            page = [contract.page_size] if pool.role == "kv_cache" else []
            # TensorRT wants each input to start at a multiple of 256 bytes.
            multiple = 256 // math.gcd(byte_size(pool.dtype, [*page, *pool.row]), 256)
            size = RESERVED + sizes.entries[pool.table]
            shape = (len(pool.inputs), size + -size % multiple, *page, *pool.row)
            data = torch.empty(shape, dtype=TORCH_DTYPES[pool.dtype], device=device)
            raw = data.view(torch.uint8).view(*shape[:2], page[0] if page else 1, -1)
            raw[:, :RESERVED] = 0
            if raw.shape[-1] % 8 == 0:  # a scatter moves one element a thread
                raw = raw.view(torch.int64)
            # Torch splits a copy into many launches if its other axes pass 32-bit offsets. So the
            # caches lie along the one that is indexed.
            self._bytes[pool.name] = raw.flatten(0, 1)
            self._firsts[pool.name] = torch.arange(len(raw), device=device)[:, None] * raw.shape[1]
            self._snapshots[pool.name] = raw.new_empty(
                (sizes.snapshots, len(raw), snapshot_entries(contract, pool), *raw.shape[2:])
            )
            self.feeds.update(zip(pool.inputs, data[:, :size], strict=True))

        # Each seat's entries. One more seat is that of the rows that pad a step.
        self.spare_seat = contract.max_batch_size
        self.by_seat = {
            table: np.full(
                (self.spare_seat + 1, contract.entries(pool, contract.max_seq_len)),
                DISCARD if pool.role == "state" else BLANK,
                np.int32,
            )
            for table, pool in self.tables.items()
        }
        self.block_tables = {
            table: torch.tensor(self.by_seat[table], device=device)
            for table, pool in self.tables.items()
            if pool.role == "kv_cache"
        }
        self._changed: set[int] = set()  # the seats whose block tables are newer on the host

    def _seated(self, lease: Lease) -> None:
        for table in self.block_tables:
            self.by_seat[table][lease.seat] = BLANK
            self._assigned(lease, table, 0)

    def _assigned(self, lease: Lease, table: str, first: int) -> None:
        entries = lease.entries[table][first:]
        self.by_seat[table][lease.seat, first : first + len(entries)] = entries
        self._changed.add(lease.seat)

    def take_changes(self) -> list[Change]:
        """All since the last call. No tensor changes until they are applied."""
        if seats := list(self._changed):
            rows = {table: self.by_seat[table][seats] for table in self.block_tables}
            self.changes.append(SetTables(seats, rows))
        changes, self.changes, self._changed = self.changes, [], set()
        return changes

    def apply(self, changes: list[Change]) -> None:
        done = 0
        try:
            for change in changes:
                self._apply(change)
                done += 1
        finally:  # other requests than those of a step that fails depend on the rest
            self.changes[:0] = changes[done:]

    def _apply(self, change: Change) -> None:
        if isinstance(change, SetTables):
            seats = indices(change.seats, self._device)
            for table, rows in change.rows.items():
                self.block_tables[table].index_copy_(0, seats, upload(rows, np.int32, self._device))
            return
        places = {
            t: indices(chosen, self._device) for t, chosen in change.entries.items() if chosen
        }
        for pool in self._held:
            if (index := places.get(pool.table)) is None:
                continue
            data, each = self._bytes[pool.name], (self._firsts[pool.name] + index).view(-1)
            if isinstance(change, Zero):
                data.index_fill_(0, each, 0)
                continue
            snapshot = self._snapshots[pool.name][change.snapshot, :, : len(index)]
            if isinstance(change, Save):
                snapshot.copy_(data.index_select(0, each).view(snapshot.shape))
            else:
                data.index_copy_(0, each, snapshot.flatten(0, 1))

    def store(
        self, outputs: Mapping[str, torch.Tensor], places: Mapping[str, torch.Tensor]
    ) -> None:
        """Scatter a step's new rows. `places` gives, by table, each row's index in its pool."""
        for pool in self._held:
            if pool.name not in outputs:  # a kernel has updated it in place
                continue
            data = self._bytes[pool.name]
            rows = outputs[pool.name].view(torch.uint8).flatten(2).view(data.dtype).flatten(0, 1)
            each = torch.add(places[pool.table], self._firsts[pool.name], alpha=data.shape[1])
            data.flatten(0, 1).index_copy_(0, each.view(-1), rows)

"""One step: rows of tokens in, logits out, caches updated. Nothing here waits for the device."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trtq.core.contract import DISCARD, LOGITS, Contract
from trtq.core.dtypes import Array
from trtq.core.shapes import Shape, shape_of
from trtq.core.step_inputs import IDS, LENGTHS, LOGIT_ROWS, POSITIONS, TOKEN_POSITIONS, slot_mapping
from trtq.runtime.allocator import Lease
from trtq.runtime.executors.interface import Executor
from trtq.runtime.orders import Orders
from trtq.runtime.pools import Pools
from trtq.runtime.sizing import Prefixes, Sizes, sizes_for
from trtq.runtime.transfers import ALIGNMENT, Inbox, indices, packed


class Row(NamedTuple):
    lease: Lease
    tokens: Sequence[int]
    logits: int = 1  # of how many of its last tokens


Rows = Sequence[tuple[Lease, Sequence[int], int]]  # a plain tuple is far quicker to make


class Started(NamedTuple):
    """A step that any other ranks have been given, and that this one has yet to run."""

    orders: Orders
    counts: Sequence[int]  # each row's logits


class Runner:
    """Steps of one shape always use the same addresses, so that a CUDA graph can replay them."""

    def __init__(
        self,
        contract: Contract,
        executor: Executor,
        sequences: int = 1,
        prefixes: Prefixes = "off",
        *,
        sizes: Sizes | None = None,
    ) -> None:
        """A rank that follows is given the `sizes` of its pools."""
        self.contract, self.executor, device = contract, executor, executor.device
        if sizes is None:
            budget = executor.memory_for_caches()
            sizes = sizes_for(contract, sequences, budget, executor.most_entries, prefixes)
        executor.forget_addresses()
        executor.followers.allocate(sizes, contract.max_seq_len)
        self.pools = Pools(contract, device, sizes, executor.stage)
        tables = {name: (x, torch.empty_like(x)) for name, x in self.pools.block_tables.items()}
        # Making a view costs as much as a small kernel's launch, so each shape's are kept.
        self._tables = functools.lru_cache(1024)(functools.partial(_table_views, tables))
        # Room for the ids, both kinds of positions, lengths, logit rows and seats, and each table's
        # slots and places.
        each = max(contract.max_batch_size * contract.max_chunk, contract.max_tokens) + ALIGNMENT
        self._inbox = Inbox((7 + 3 * len(self.pools.tables)) * each, device)

    def step(self, rows: Rows, latest: torch.Tensor | None = None) -> torch.Tensor:
        """The wanted logits, row after row, in float32 on the executor's device.

        In a decode step, a negative token stands for the one that `latest` has for the row's seat.
        """
        return self.finish(self.start(rows), latest)

    def start(self, rows: Rows) -> Started:
        """Steps must be finished in the order in which they were started."""
        seats, starts, lengths, counts = [], [], [], []
        for lease, tokens, count in rows:
            seats.append(lease.seat)
            starts.append(start := lease.position)
            lengths.append(length := len(tokens))
            counts.append(count)
            lease.position = start + length
            assert lease.position <= lease.capacity
        exact = shape_of(self.contract, len(rows), max(lengths), max(starts), sum(counts))
        shape = self.executor.pad(exact)
        ids = np.zeros((shape.batch, shape.tokens), np.int32)
        wanted: list[int] = []
        if shape.tokens == 1:
            ids[: len(rows), 0] = packed([row[1][0] for row in rows], "i")
        else:
            for index, (_, tokens, count) in enumerate(rows):
                ids[index, : len(tokens)] = tokens
                end = index * shape.tokens + len(tokens)
                wanted += range(end - count, end)

        orders = self._orders(shape, ids, seats, starts, lengths, wanted)
        self.executor.followers.order(orders)
        return Started(orders, counts)

    def finish(self, started: Started, latest: torch.Tensor | None = None) -> torch.Tensor:
        orders, counts = started
        with self.executor.followers.in_step():
            logits = self.execute(orders, latest)[LOGITS]
        if orders.shape.tokens > 1 or all(counts):
            return logits[: sum(counts)]
        return logits.index_select(0, indices(np.flatnonzero(counts), self.executor.device))

    def warm_up(self) -> None:
        """Run each shape that the executor prepares for, on rows that are all padding."""
        for shape in self.executor.warming_up(self.pools.longest):
            ids = np.zeros((shape.batch, shape.tokens), np.int32)
            self.executor.followers.order(orders := self._orders(shape, ids, [], [], [], []))
            self.finish(Started(orders, []))

    def _orders(
        self,
        shape: Shape,
        ids: Array,
        seats: list[int],
        starts: list[int],
        lengths: list[int],
        wanted: list[int],
    ) -> Orders:
        pools, is_decode = self.pools, shape.tokens == 1
        seat = _filled(seats, shape.batch, pools.spare_seat)
        start, length = _filled(starts, shape.batch, 0), _filled(lengths, shape.batch, 0)
        inputs = {
            IDS.name: ids,
            LENGTHS.name: length,
            POSITIONS.name: start,
            LOGIT_ROWS.name: (
                np.arange(shape.batch, dtype=np.int32)
                if is_decode
                else _filled(wanted, shape.logits, 0)
            ),
        }
        if self.contract.has_token_positions and not is_decode:
            inputs[TOKEN_POSITIONS.name] = start[:, None] + np.arange(shape.tokens, dtype=np.int32)
        places = {}
        for name, entries in pools.by_seat.items():
            if name in pools.block_tables:
                places[name] = self._places(entries, seat, start, length, shape.tokens)
            else:
                inputs[name] = entries[seat, 0]
                places[name] = inputs[name].astype(np.int64)
        return Orders(pools.take_changes(), shape, inputs, places, seat.astype(np.int64))

    def execute(
        self, orders: Orders, latest: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """The only way in which the pools' tensors change. Its outputs include the padding's."""
        pools, shape, is_decode = self.pools, orders.shape, orders.shape.tokens == 1
        pools.apply(orders.changes)
        seats, *tensors = self._inbox.upload(
            [orders.seats, *orders.inputs.values(), *orders.places.values()]
        )
        feeds = dict(zip(orders.inputs, tensors, strict=False))
        targets = dict(zip(orders.places, tensors[len(feeds) :], strict=True))
        for name, (table, rows) in self._tables(shape.batch, shape.pages).items():
            feeds[name] = torch.index_select(table, 0, seats, out=rows)
            feeds[slot_mapping(name)] = targets[name]
        if latest is not None and is_decode:
            given = feeds[IDS.name].view(-1)
            torch.where(given < 0, latest.index_select(0, seats), given, out=given)
        phase = self.contract.decode_phase(shape.batch) if is_decode else "prefill"
        outputs = self.executor.run(phase, feeds | pools.feeds)
        pools.store(outputs, targets)
        return outputs

    def _places(self, table: Array, seat: Array, start: Array, length: Array, width: int) -> Array:
        """Where in the pool each new row goes."""
        size = self.contract.page_size
        if width == 1:  # the same in half the operations, as most steps are of this kind
            page, offset = np.divmod(start % (table.shape[1] * size), size)
            places = table[seat, page].astype(np.int64) * size + offset
            return np.where(length, places, DISCARD * size)
        ring, token = table.shape[1] * size, np.arange(width)
        page, offset = np.divmod((start[:, None] + token) % ring, size)
        # A sliding layer's pages are a ring, in which only a long chunk's last tokens stay.
        left = length[:, None] - token
        places = table[seat[:, None], page].astype(np.int64) * size + offset
        return np.where((left > 0) & (left <= ring), places, DISCARD * size).reshape(-1)

    def feed(
        self, lease: Lease, tokens: Sequence[int], chunk: int | None
    ) -> Iterator[torch.Tensor]:
        """Run one sequence's tokens, at most `chunk` at a time, and yield all their logits."""
        size = min(chunk or self.contract.max_scored, self.contract.max_scored)
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            logits = self.step([Row(lease, part, len(part))])
            self.executor.mark()()
            yield logits

    def logits(self, tokens: Sequence[int], chunk: int | None = None) -> Array:
        lease = self.pools.reserve(len(tokens))
        try:
            return torch.cat([x.cpu() for x in self.feed(lease, tokens, chunk)]).numpy()
        finally:
            self.pools.release(lease)


def _table_views(
    tables: dict[str, tuple[torch.Tensor, torch.Tensor]], batch: int, pages: int
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Of each block table: the columns that a step reads, and where its rows of them go."""
    views = {}
    for name, (table, buffer) in tables.items():
        width = min(pages, table.shape[1])
        views[name] = table[:, :width], buffer.view(-1)[: batch * width].view(batch, width)
    return views


def _filled(values: list[int], size: int, padding: int) -> Array:
    return packed(values + [padding] * (size - len(values)), "i")

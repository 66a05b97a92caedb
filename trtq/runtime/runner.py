"""One step: rows of tokens in, logits out, caches updated."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trtq.contract import BLANK, DISCARD, Contract, Pool
from trtq.dtypes import Array
from trtq.runtime.executor import Executor
from trtq.runtime.pools import Lease, Pools


class Row(NamedTuple):
    lease: Lease
    tokens: Sequence[int]
    logits: int = 1  # of how many of its last tokens; at least 1


class Runner:
    def __init__(
        self, contract: Contract, executor: Executor, sequences: int = 1, *, widen: bool = False
    ) -> None:
        self.contract, self._executor = contract, executor
        self.pools = Pools(contract, executor.device, sequences, widen=widen)

    def step(self, rows: Sequence[Row]) -> torch.Tensor:
        """The wanted logits, row after row, in float32 on the executor's device."""
        lengths = np.array([len(row.tokens) for row in rows])
        starts = np.array([row.lease.position for row in rows])
        assert all(row.lease.position + len(row.tokens) <= row.lease.capacity for row in rows)
        width = int(lengths.max())
        ids = np.zeros((len(rows), width), np.int32)
        wanted: list[int] = []
        for index, row in enumerate(rows):
            ids[index, : len(row.tokens)] = row.tokens
            end = index * width + len(row.tokens)
            wanted += range(end - row.logits, end)

        inputs = {
            "input_ids": ids,
            "lengths": lengths,
            "positions": starts,
            "logit_rows": np.array(wanted),
        }
        places = {}
        for table, pool in self.pools.tables.items():
            entries = [row.lease.entries[table] for row in rows]
            if pool.role == "state":
                inputs[table] = places[table] = np.array(entries)[:, 0]
            else:
                inputs[table], places[table] = self._paged(pool, entries, starts, lengths)

        device = self._executor.device
        feeds = {
            name: torch.tensor(a, dtype=torch.int32, device=device) for name, a in inputs.items()
        }
        outputs = self._executor.run(
            "decode" if width == 1 else "prefill", feeds | self.pools.feeds
        )
        self.pools.store(outputs, {t: torch.tensor(a, device=device) for t, a in places.items()})
        for row in rows:
            row.lease.position += len(row.tokens)
        return outputs["logits"]

    def _paged(
        self, pool: Pool, pages: list[list[int]], starts: Array, lengths: Array
    ) -> tuple[Array, Array]:
        """The page table to read, and the place in the pool of each new row."""
        size = self.contract.page_size
        ends = starts + lengths
        table = np.full((len(pages), self.contract.entries(pool, int(ends.max()))), BLANK)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own[: len(row)]

        # A sliding layer's pages are a ring, in which only a long chunk's last tokens stay.
        ring = self.contract.entries(pool, self.contract.max_seq_len) * size
        positions = starts[:, None] + np.arange(lengths.max())
        kept = (positions < ends[:, None]) & (positions >= ends[:, None] - ring)
        slots = np.where(kept, positions % ring, 0)
        places = np.take_along_axis(table, slots // size, 1) * size + slots % size
        readable = self.contract.entries(pool, int(starts.max()))
        return table[:, :readable], np.where(kept, places, DISCARD * size).reshape(-1)

    def feed(
        self, lease: Lease, tokens: Sequence[int], chunk: int | None, *, every_logit: bool
    ) -> Iterator[torch.Tensor]:
        """Run one sequence's tokens, at most `chunk` at a time, and yield each step's logits."""
        size = min(chunk or self.contract.max_chunk, self.contract.max_chunk)
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            yield self.step([Row(lease, part, len(part) if every_logit else 1)])

    def logits(self, tokens: Sequence[int], chunk: int | None = None) -> Array:
        lease = self.pools.reserve(len(tokens))
        try:
            return torch.cat(
                [x.cpu() for x in self.feed(lease, tokens, chunk, every_logit=True)]
            ).numpy()
        finally:
            self.pools.release(lease)

"""One step: prepare its inputs, execute its graph, and commit its new rows to the caches.

Nothing here waits for the device.
"""

import functools
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import astuple

from trtq.core.contract import DISCARD, LOGITS, Contract
from trtq.core.dtypes import Array
from trtq.core.shapes import Shape, ShapeBuckets
from trtq.core.step_inputs import IDS, LENGTHS, LOGIT_ROWS, POSITIONS, TOKEN_POSITIONS, slot_mapping
from trtq.runtime.executors.interface import Executor
from trtq.runtime.kv_cache.pools import Pools
from trtq.runtime.kv_cache.sizing import Prefixes, Sizes, sizes_for
from trtq.runtime.model_input import ModelInput
from trtq.runtime.scheduler import Row
from trtq.runtime.transfers import ALIGNMENT, Inbox, indices, packed

Feeds = dict[str, torch.Tensor]


@dataclass(slots=True)
class StepCounts:
    steps: int = 0
    padded_tokens: int = 0  # that were computed beside the real ones

    def add(self, shape: Shape, tokens: int) -> None:
        self.steps += 1
        self.padded_tokens += shape.batch * shape.tokens - tokens


class PreparedStep(NamedTuple):
    """A step that any other ranks have been sent, and that this one has yet to run."""

    model_input: ModelInput
    logits: Sequence[int]  # how many each row wants


class ModelOutput(NamedTuple):
    outputs: Feeds  # the graph's, with those of the padding
    slot_mapping: Feeds  # by table, on the device


class ModelRunner:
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
        """A worker is given the `sizes` of its pools."""
        self.contract, self.executor, device = contract, executor, executor.device
        if sizes is None:
            budget = executor.memory_for_caches()
            sizes = sizes_for(contract, sequences, budget, executor.max_entries, prefixes)
        self.counts = StepCounts()
        executor.forget_addresses()
        executor.workers.allocate(sizes, contract.max_seq_len)
        self.pools = Pools(contract, device, sizes, executor.stage)
        self.allocator, self._shapes = self.pools.allocator, ShapeBuckets(contract)
        tables = {name: (x, torch.empty_like(x)) for name, x in self.pools.block_tables.items()}
        # Making a view costs as much as a small kernel's launch, so each shape's are kept.
        self._tables = functools.lru_cache(1024)(functools.partial(_table_views, tables))
        # It holds five inputs and the request indices, and each table's slots and slot mapping.
        each = max(contract.max_batch_size * contract.max_chunk, contract.max_tokens) + ALIGNMENT
        self._inbox = Inbox((7 + 3 * len(self.allocator.tables)) * each, device)

    def step(self, rows: Sequence[Row]) -> torch.Tensor:
        return self.run(self.prepare(rows))

    def prepare(self, rows: Sequence[Row], shape: Shape | None = None) -> PreparedStep:
        """Steps must be run in the order in which they were prepared."""
        req_indices, starts, lengths, counts = [], [], [], []
        for blocks, start, tokens, count in rows:
            req_indices.append(blocks.req_index)
            starts.append(start)
            lengths.append(length := len(tokens))
            counts.append(count)
            assert start + length <= blocks.capacity
        if shape is None:
            exact = self._shapes.exact(len(rows), max(lengths), max(starts), sum(counts))
            shape = self.executor.pad(exact)
        self.counts.add(shape, sum(lengths))
        graph, allocator = self._shapes.graphs[shape.phase], self.allocator

        ids = np.zeros((shape.batch, shape.tokens), np.int32)
        if graph.decodes:
            ids[: len(rows), 0] = packed([row[2][0] for row in rows], "i")
            logit_rows = np.arange(shape.batch, dtype=np.int32)
        else:
            wanted: list[int] = []
            for index, (_, _, tokens, count) in enumerate(rows):
                ids[index, : len(tokens)] = tokens
                end = index * shape.tokens + len(tokens)
                wanted += range(end - count, end)
            logit_rows = _filled(wanted, shape.logits, 0)
        req_index = _filled(req_indices, shape.batch, allocator.padding_index)
        first, new = _filled(starts, shape.batch, 0), _filled(lengths, shape.batch, 0)
        inputs = {IDS.name: ids, LENGTHS.name: new, POSITIONS.name: first}
        inputs[LOGIT_ROWS.name] = logit_rows
        if TOKEN_POSITIONS in graph.inputs:
            inputs[TOKEN_POSITIONS.name] = first[:, None] + np.arange(shape.tokens, dtype=np.int32)

        slots, page = {}, self.contract.page_size
        for name, table in allocator.host_tables.items():
            if name not in self.pools.block_tables:
                inputs[name] = table[req_index, 0]
                slots[name] = inputs[name].astype(np.int64)
            elif graph.decodes:
                slots[name] = _next_slots(table, page, req_index, first, new)
            else:
                slots[name] = _chunk_slots(table, page, req_index, first, new, shape.tokens)
        changes = allocator.take_changes()
        model_input = ModelInput(changes, shape, inputs, slots, req_index.astype(np.int64))
        self.executor.workers.send(model_input)
        return PreparedStep(model_input, counts)

    def run(self, step: PreparedStep, latest: torch.Tensor | None = None) -> torch.Tensor:
        """It returns the wanted logits, row after row, in float32 on the executor's device."""
        model_input, counts = step
        with self.executor.workers.in_step():
            logits = self.commit(self.execute(model_input, latest))[LOGITS]
        if all(counts) or not self._shapes.graphs[model_input.shape.phase].decodes:
            return logits[: sum(counts)]
        return logits.index_select(0, indices(np.flatnonzero(counts), self.executor.device))

    def execute(self, model_input: ModelInput, latest: torch.Tensor | None = None) -> ModelOutput:
        """A placeholder among the tokens stands for the one that `latest` has for its request."""
        changes, shape, inputs, slots, req_indices = astuple(model_input)
        self.pools.apply(changes)
        requests, *tensors = self._inbox.upload([req_indices, *inputs.values(), *slots.values()])
        feeds = dict(zip(inputs, tensors, strict=False))
        targets = dict(zip(slots, tensors[len(feeds) :], strict=True))
        for name, (table, rows) in self._tables(shape.batch, shape.pages).items():
            feeds[name] = torch.index_select(table, 0, requests, out=rows)
            feeds[slot_mapping(name)] = targets[name]
        if latest is not None and self._shapes.graphs[shape.phase].decodes:
            given = feeds[IDS.name].view(-1)
            torch.where(given < 0, latest.index_select(0, requests), given, out=given)
        return ModelOutput(self.executor.run(shape.phase, feeds | self.pools.feeds), targets)

    def commit(self, result: ModelOutput) -> Feeds:
        """The caches get the new rows that no kernel has stored itself."""
        self.pools.store(*result)
        return result.outputs

    def warm_up(self) -> None:
        """Each shape that the executor prepares for is run, on rows that are all padding."""
        for shape in self.executor.warming_up(self.allocator.longest):
            self.run(self.prepare([], shape))

    def feed(
        self, tokens: Sequence[int], chunk: int | None = None
    ) -> Generator[torch.Tensor, None, None]:
        """It runs one sequence, at most `chunk` tokens at a time, and yields all their logits."""
        size = min(chunk or self.contract.max_scored, self.contract.max_scored)
        blocks = self.allocator.reserve(len(tokens))
        try:
            for start in range(0, len(tokens), size):
                part = list(tokens[start : start + size])
                logits = self.step([(blocks, start, part, len(part))])
                self.executor.mark()()
                yield logits
        finally:
            self.allocator.release(blocks)

    def logits(self, tokens: Sequence[int], chunk: int | None = None) -> Array:
        with closing(self.feed(tokens, chunk)) as chunks:
            return torch.cat([logits.cpu() for logits in chunks]).numpy()


def _next_slots(table: Array, page: int, req_index: Array, start: Array, length: Array) -> Array:
    """The result is `_chunk_slots`'s for one token a row, in half the operations."""
    column, offset = np.divmod(start % (table.shape[1] * page), page)
    slots = table[req_index, column].astype(np.int64) * page + offset
    return np.where(length, slots, DISCARD * page)


def _chunk_slots(
    table: Array, page: int, req_index: Array, start: Array, length: Array, width: int
) -> Array:
    """The result has each new token's row in the pools of a block table."""
    ring, token = table.shape[1] * page, np.arange(width)
    column, offset = np.divmod((start[:, None] + token) % ring, page)
    # A sliding layer's pages are a ring, in which only a long chunk's last tokens stay.
    left = length[:, None] - token
    slots = table[req_index[:, None], column].astype(np.int64) * page + offset
    return np.where((left > 0) & (left <= ring), slots, DISCARD * page).reshape(-1)


def _table_views(
    tables: dict[str, tuple[torch.Tensor, torch.Tensor]], batch: int, pages: int
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each block table gives the columns that a step reads, and where its rows of them go."""
    views = {}
    for name, (table, buffer) in tables.items():
        width = min(pages, table.shape[1])
        views[name] = table[:, :width], buffer.view(-1)[: batch * width].view(batch, width)
    return views


def _filled(values: list[int], size: int, padding: int) -> Array:
    return packed(values + [padding] * (size - len(values)), "i")

"""The shapes that an engine's steps are padded to.

A CUDA graph replays one shape, and TensorRT-RTX compiles kernels for each. So there are few, and a
server runs them all before it is ready.
"""

from itertools import product
from typing import NamedTuple

from trtq.core.contract import Contract, Phase
from trtq.core.graph_spec import choose_graph, graph_specs
from trtq.core.target import Kernels


class Shape(NamedTuple):
    phase: Phase  # the graph that runs the step
    batch: int
    tokens: int  # in a row
    pages: int  # the width of the widest block table
    logits: int


def _power(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _rounded(length: int, multiple: int, per_doubling: int) -> int:
    """A length goes up to a multiple, or once that is coarser, to one of so many a doubling."""
    step = max(multiple, _power(length) // (2 * per_doubling))
    return -(-length // step) * step


class ShapeBuckets:
    def __init__(self, contract: Contract, kernels: Kernels | None = None) -> None:
        self._contract, self._kernels = contract, kernels
        self.graphs = graph_specs(contract, kernels)
        paged = [pool for pool in contract.pools if pool.role == "kv_cache"]
        self._widest = max((contract.entries(p, contract.max_seq_len) for p in paged), default=1)

    def exact(self, batch: int, tokens: int, context: int, logits: int) -> Shape:
        """A step before any padding. `context` is the most tokens that a row has behind it."""
        graph = choose_graph(self.graphs.values(), batch, tokens)
        pages = min(max(1, -(-context // self._contract.page_size)), self._widest)
        logits = batch if graph.decodes else logits or int(not self._contract.may_skip_logits)
        return Shape(graph.phase, batch, tokens, pages, logits)

    def padded(self, shape: Shape) -> Shape:
        (phase, batch, tokens, pages, logits), kernels = shape, self._kernels
        graph = self.graphs[phase]
        rows = min(_power(batch), graph.max_rows)
        if graph.decodes:
            # A kernel reads only a row's own pages. The portable body reads the whole table.
            pages = max(4 if kernels == "portable" else 32, _power(pages))
            return Shape(phase, rows, tokens, min(pages, self._widest), rows)
        if kernels == "plugins":  # their prefill is neither captured nor compiled for its shape
            return shape
        tokens = max(32, _power(tokens)) if tokens <= 128 else _rounded(tokens, 128, 2)
        tokens = min(tokens, graph.max_tokens)
        if kernels == "portable":
            batch, pages = rows, min(max(16, _power(pages)), self._widest) if pages > 1 else 1
        elif graph.is_captured(rows, tokens, max(rows, logits)):
            return Shape(phase, rows, tokens, self._widest, rows)
        if logits:
            scored = max(rows, self._contract.max_scored)
            logits = rows if logits <= rows else min(_power(logits), scored)
        return Shape(phase, batch, tokens, pages, logits)

    def is_captured(self, shape: Shape) -> bool:
        return self.graphs[shape.phase].is_captured(shape.batch, shape.tokens, shape.logits)

    def served(self, longest: int) -> list[Shape]:
        """The shapes worth warming up for sequences of up to `longest` tokens, and the largest."""
        contract, is_portable = self._contract, self._kernels == "portable"

        def pad(batch: int, tokens: int, context: int, logits: int) -> Shape:
            return self.padded(self.exact(batch, tokens, context, logits))

        # The least of each axis that gives each padded length.
        contexts = [0, *range(contract.page_size + 1, longest, contract.page_size)]
        batches = {pad(n, 1, 0, n).batch: n for n in range(contract.max_batch_size, 0, -1)}
        starts = {pad(1, 1, n, 1).pages: n for n in reversed(contexts)}
        shapes = {pad(n, 1, start, n) for n, start in product(batches.values(), starts.values())}
        shapes.add(
            pad(contract.max_prefill_batch, contract.max_chunk, longest, contract.max_scored)
        )
        widths = {pad(1, n, 0, 1).tokens: n for n in range(contract.max_chunk, 1, -1)}
        # No segment's engine takes a block table, so there a context compiles nothing.
        starts = {pad(1, 2, n, 1).pages: n for n in reversed(contexts if is_portable else [0])}
        # A chunk that is not its prompt's last is full, unless it ends where a snapshot is taken.
        may_stop = not all(pool.grows for pool in contract.pools)
        rows = () if self._kernels == "plugins" else range(1, contract.max_prefill_batch + 1)
        for batch, (width, tokens), start in product(rows, widths.items(), starts.values()):
            if batch > 1 or start + tokens < longest:
                shapes.add(pad(batch, tokens, start, 1))
                if is_portable and (may_stop or width == contract.max_chunk):
                    shapes.add(pad(batch, tokens, start, 0))
        return sorted(shapes, key=lambda shape: shape[1:])

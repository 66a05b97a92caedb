"""The shapes that an engine's steps are padded to.

A CUDA graph replays one shape, and TensorRT-RTX compiles kernels for each. So there are few, and a
server runs them all before it is ready.
"""

from itertools import product
from typing import NamedTuple

from trtq.core.contract import Contract
from trtq.core.target import Kernels

MAX_CAPTURED_TOKENS = 512


class Shape(NamedTuple):
    batch: int
    tokens: int  # in a row; one for a decode step
    pages: int  # the width of the widest block table
    logits: int


def widest_table(contract: Contract) -> int:
    pools = [pool for pool in contract.pools if pool.role == "kv_cache"]
    return max((contract.entries(pool, contract.max_seq_len) for pool in pools), default=1)


def shape_of(contract: Contract, batch: int, tokens: int, context: int, logits: int) -> Shape:
    """Of a step before any padding. `context` is the most tokens that a row has behind it."""
    pages = min(max(1, -(-context // contract.page_size)), widest_table(contract))
    if tokens == 1:  # one for each row, so that steps have few shapes
        return Shape(batch, 1, pages, batch)
    return Shape(batch, tokens, pages, logits or int(not contract.may_skip_logits))


def _power(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _rounded(length: int, least: int, per_doubling: int) -> int:
    """Up to a multiple of `least`, or once that is coarser, to one of so many a doubling."""
    step = max(least, _power(length) // (2 * per_doubling))
    return -(-length // step) * step


def padded(shape: Shape, contract: Contract, kernels: Kernels | None) -> Shape:
    batch, tokens, pages, logits = shape
    widest = widest_table(contract)
    if tokens == 1:
        batch = min(_power(batch), contract.max_batch_size)
        # A kernel reads only a row's own pages. The portable body reads the whole table.
        pages = max(4 if kernels == "portable" else 32, _power(pages))
        return Shape(batch, 1, min(pages, widest), batch)
    if kernels == "plugins":  # their prefill is neither captured nor compiled for its shape
        return shape
    rows = min(_power(batch), contract.max_prefill_batch)
    tokens = max(32, _power(tokens)) if tokens <= 128 else _rounded(tokens, 128, 2)
    tokens = min(tokens, contract.max_chunk)
    if kernels == "portable":
        batch, pages = rows, min(max(16, _power(pages)), widest) if pages > 1 else 1
    elif is_captured(short := Shape(rows, tokens, widest, max(rows, logits)), kernels):
        return short
    if logits:
        logits = rows if logits <= rows else min(_power(logits), max(rows, contract.max_scored))
    return Shape(batch, tokens, pages, logits)


def is_captured(shape: Shape, kernels: Kernels | None) -> bool:
    """Whether a padded step is a CUDA graph. A long one hides the time of its launches."""
    is_short = shape.batch * shape.tokens <= MAX_CAPTURED_TOKENS and shape.logits == shape.batch
    return shape.tokens == 1 or (kernels == "segments" and is_short)


def served_shapes(contract: Contract, longest: int, kernels: Kernels | None) -> list[Shape]:
    """All that are worth warming up, for sequences of up to `longest` tokens, and the largest."""

    def pad(batch: int, tokens: int, context: int, logits: int) -> Shape:
        return padded(shape_of(contract, batch, tokens, context, logits), contract, kernels)

    # The least of each axis that gives each padded length.
    contexts = [0, *range(contract.page_size + 1, longest, contract.page_size)]
    batches = {pad(n, 1, 0, n).batch: n for n in range(contract.max_batch_size, 0, -1)}
    starts = {pad(1, 1, n, 1).pages: n for n in reversed(contexts)}
    shapes = {pad(n, 1, start, n) for n, start in product(batches.values(), starts.values())}
    shapes.add(pad(contract.max_prefill_batch, contract.max_chunk, longest, contract.max_scored))
    if kernels == "plugins":
        return sorted(shapes)
    widths = {pad(1, n, 0, 1).tokens: n for n in range(contract.max_chunk, 1, -1)}
    # No segment's engine takes a block table, so there a context compiles nothing.
    starts = {
        pad(1, 2, n, 1).pages: n for n in reversed(contexts if kernels == "portable" else [0])
    }
    # A chunk that is not its prompt's last is full, unless it ends where a snapshot is taken.
    may_stop = not all(pool.grows for pool in contract.pools)
    rows = range(1, contract.max_prefill_batch + 1)
    for batch, (width, tokens), start in product(rows, widths.items(), starts.values()):
        if batch > 1 or start + tokens < longest:
            shapes.add(pad(batch, tokens, start, 1))
            if kernels == "portable" and (may_stop or width == contract.max_chunk):
                shapes.add(pad(batch, tokens, start, 0))
    return sorted(shapes)

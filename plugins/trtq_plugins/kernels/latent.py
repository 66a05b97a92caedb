"""Latent attention in prefill: products with each head's weight, and attention to expanded keys."""

import triton
import triton.language as tl

from trtq_plugins.kernels.attention import absorb, load_queries
from trtq_plugins.kernels.formats import cover, dot, load_rows, load_to_widen
from trtq_plugins.kernels.splits import LOWEST
from trtq_plugins.kernels.tile_products import widen


@triton.jit
def _left(starts: tl.tensor, sequence: tl.tensor, slots: tl.tensor, begin: tl.tensor) -> tl.tensor:
    """A sequence's cached keys from `begin` on."""
    return tl.minimum(tl.load(starts + sequence), slots) - begin


@triton.jit
def project(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,  # [HEADS, COLUMNS, DEPTH], or TRANSPOSED
    rotary: tl.tensor,
    rotary_scale: tl.tensor,
    table: tl.tensor,  # if x and rotary are pools, which are read from `begin` on
    starts: tl.tensor,
    y: tl.tensor,  # [batch, rows, HEADS, COLUMNS + ROTARY]
    rows: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTARY: tl.constexpr,
    SHARED: tl.constexpr,  # by all heads. Or else each has a row of x, with any rotary part last.
    TRANSPOSED: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiply rows by one head's weight, and put each row's rotary part after its result."""
    TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    head, first_column = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE_COLUMNS
    first_row, sequence = tl.program_id(1) * TILE_ROWS, tl.program_id(2)
    count = (
        rows if table is None else tl.minimum(_left(starts, sequence, pages * PAGE, begin), rows)
    )
    if first_row >= count:
        return
    row = first_row + tl.arange(0, TILE_ROWS)
    if table is None:
        entry = sequence * rows + tl.minimum(row, count - 1)
    else:
        slot = begin + tl.minimum(row, count - 1)
        entry = tl.load(table + sequence * pages + slot // PAGE).to(tl.int64) * PAGE + slot % PAGE
    inputs = x + (entry * DEPTH if SHARED else (entry * HEADS + head) * (DEPTH + ROTARY))
    weight += head * COLUMNS * DEPTH
    column = first_column + tl.arange(0, TILE_COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for offset in range(0, DEPTH, STEP):
        given = widen(load_to_widen(inputs, offset, DEPTH, STEP), y.dtype.element_ty)  # bulk
        if TRANSPOSED:
            depth = tl.minimum(offset + tl.arange(0, STEP), DEPTH - 1)
            factors = load_rows(weight + depth * COLUMNS, first_column, COLUMNS, TILE_COLUMNS)
        else:
            factors = load_rows(
                weight + tl.minimum(column, COLUMNS - 1) * DEPTH, offset, DEPTH, STEP
            ).T
        total += dot(given, factors)
    if x_scale is not None:
        total *= tl.load(x_scale)
    results = y + ((sequence * rows + row) * HEADS + head)[:, None] * (COLUMNS + ROTARY)
    is_real = (row < count)[:, None]
    tl.store(results + column[None, :], total, is_real & (column < COLUMNS)[None, :])
    if ROTARY > 0 and first_column == 0:
        sources = rotary + entry * ROTARY if SHARED else inputs + DEPTH
        rest = load_rows(sources, 0, ROTARY, cover(ROTARY)).to(tl.float32)
        if rotary_scale is not None:
            rest *= tl.load(rotary_scale)
        after = tl.arange(0, cover(ROTARY))[None, :]
        tl.store(results + COLUMNS + after, rest, is_real & (after < ROTARY))


@triton.jit
def attend_piece(
    q: tl.tensor,
    keys: tl.tensor,  # [batch, rows, HEADS, FIRST + SECOND]
    values: tl.tensor,
    starts: tl.tensor,
    y: tl.tensor,  # each query's result over the keys so far,
    logs: tl.tensor,  # and the logarithm of its sum of weights
    tokens: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,  # of a row of the block table
    begin: tl.tensor,  # the piece's place in the context, or None for the step's own keys
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """The step's own keys come first, and each piece of the context then updates y in place."""
    # Later tokens see more keys, so their tiles start first and no long one is left for the end.
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    head, sequence = tl.program_id(0), tl.program_id(2)
    if begin is None:
        count = tl.minimum((tile + 1) * TILE_ROWS, tokens)
    else:
        count = tl.minimum(_left(starts, sequence, slots, begin), rows)
        if count <= 0:
            return
    token = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    place = (sequence * tokens + tl.minimum(token, tokens - 1)) * HEADS + head
    firsts = q + place * (FIRST + SECOND)
    queries = load_queries(firsts, firsts + FIRST, None, None, None, SCALE, FIRST, SECOND)
    mixed = tl.zeros((TILE_ROWS, cover(VALUE)), tl.float32)
    highest, total = tl.full((TILE_ROWS,), LOWEST, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
    if begin is not None:  # all earlier keys count as one
        mixed = load_rows(y + place * VALUE, 0, VALUE, cover(VALUE)).to(tl.float32)
        highest, total = tl.load(logs + place), total + 1
    running = mixed, highest, total

    for offset in range(0, count, TILE_KEYS):
        index = offset + tl.arange(0, TILE_KEYS)
        entry = (sequence * rows + tl.minimum(index, count - 1)) * HEADS + head
        seen = index[None, :] <= token[:, None] if begin is None else (index < count)[None, :]
        running = absorb(
            running, queries, keys + entry * (FIRST + SECOND), values + entry * VALUE, seen,
            None, None, None, VALUE, FIRST, SECOND, False,
        )  # fmt: skip

    mixed, highest, total = running
    # As in `attend`, a zero that the compiler cannot see keeps addresses out of the loop.
    token = (tile + tl.minimum(count, 0)) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    place, real = (sequence * tokens + token) * HEADS + head, token < tokens
    column = tl.arange(0, cover(VALUE))[None, :]
    wanted = real[:, None] & (column < VALUE)
    tl.store(y + place[:, None] * VALUE + column, mixed * (1 / total)[:, None], wanted)
    tl.store(logs + place, highest + tl.log2(total), real)

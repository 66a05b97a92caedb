"""Writing a step's keys and values into their pages."""

import triton
import triton.language as tl

from trtq_plugins.kernels.attention import store_rounded


@triton.jit
def _store_row(
    new: tl.tensor,
    pool: tl.tensor,
    scale: tl.tensor,
    slot: tl.tensor,
    ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row = tl.load(new + token * ROW + column, column < ROW, 0.0)
    store_rounded(pool + slot * ROW + column, row, scale, column < ROW)


@triton.jit
def store_rows(
    k: tl.tensor,
    v: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    slot_mapping: tl.tensor,  # int64, so that offsets into a pool are too
    KEY_ROW: tl.constexpr,  # a token's numbers, over all its heads
    VALUE_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a part of one token. Padding tokens race for a slot that nobody reads."""
    slot = tl.load(slot_mapping + tl.program_id(0))
    _store_row(k, k_pool, k_scale, slot, KEY_ROW, TILE)
    if v is not None:
        _store_row(v, v_pool, v_scale, slot, VALUE_ROW, TILE)

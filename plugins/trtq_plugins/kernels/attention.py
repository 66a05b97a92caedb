"""Attention over pages and a step's own tokens, with a running softmax."""

import triton
import triton.language as tl

from trtq_plugins.kernels.formats import dot, load_rows, load_to_widen, to_fp8

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a tile of hidden keys makes no NaN


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _read(
    starts: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, ROW: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rows in the cache's units. A step's own are rounded first, as the cache will round them."""
    if ROW % 16 == 0:
        rows = load_to_widen(starts, 0, WIDTH, _padded(WIDTH))  # bulk
    else:
        rows = load_rows(starts, 0, WIDTH, _padded(WIDTH))  # bulk
    if scale is not None and rows.dtype != tl.float8e4nv:
        rows = to_fp8(rows.to(tl.float32) / tl.load(scale))
    return rows.to(DTYPE)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Each warp holds whole rows of the left operand, and a latent query's are too wide."""
    return dot(b.T, a.T).T if SWAP else dot(a, b)


@triton.jit
def _absorb(
    running: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    VALUE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    LATENT: tl.constexpr,
) -> tl.tuple:
    """Take one tile of keys into the weighted sum, the highest score and the sum of weights."""
    mixed, highest, total = running
    first, second, gain = queries
    KEY: tl.constexpr = SECOND if LATENT else FIRST + SECOND
    v = _read(values, v_scale, VALUE, VALUE, first.dtype)
    scores = _times(first, (v if LATENT else _read(keys, k_scale, FIRST, KEY, v.dtype)).T, LATENT)
    if SECOND:
        rest = _read(keys + (0 if LATENT else FIRST), k_scale, SECOND, KEY, v.dtype)
        scores += _times(second, rest.T, LATENT)
    scores = tl.where(seen, scores * gain[:, None], _LOWEST)
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.where(seen, tl.exp2(scores - raised[:, None]), 0.0)
    kept = tl.exp2(highest - raised)
    mixed = mixed * kept[:, None] + _times(weights.to(v.dtype), v, LATENT)
    return mixed, raised, total * kept + tl.sum(weights, 1)


@triton.jit
def _queries(
    starts: tl.tensor,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    SCALE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
) -> tl.tuple:
    """Both parts of each query, and what its scores are still to be multiplied by."""
    first = load_rows(starts, 0, FIRST, _padded(FIRST))
    second = load_rows(starts + FIRST, 0, SECOND, _padded(SECOND)) if SECOND else first
    gain = tl.full(starts.shape, SCALE * _LOG2_E, tl.float32)
    if first_scale is not None:
        # FP8 becomes float16 in one instruction, so queries are brought into that type's range.
        DTYPE: tl.constexpr = tl.float32 if first.dtype == tl.float32 else tl.float16
        first = first.to(tl.float32) * tl.load(first_scale)
        second = second.to(tl.float32) * tl.load(second_scale)
        largest = tl.maximum(tl.max(tl.abs(first), 1), tl.max(tl.abs(second), 1)) + 1e-30
        first, second = (first / largest[:, None]).to(DTYPE), (second / largest[:, None]).to(DTYPE)
        gain *= largest
    return first, second, gain


@triton.jit
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,  # with more than one split: each one's result,
    logs: tl.tensor,  # and the logarithm of its sum of weights
    tokens: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    LATENT: tl.constexpr,  # the value is also the key's first part
    SCALE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,  # the slots of a sliding layer
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A tile's rows are the tokens and heads that share one KV head, so its keys are read once."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    token, head = tl.minimum(row // GROUP, tokens - 1), kv_head * GROUP + row % GROUP
    place = (sequence * tokens + token) * HEADS + head
    first_scale = v_scale if LATENT else k_scale
    queries = _queries(q + place * (FIRST + SECOND), first_scale, k_scale, SCALE, FIRST, SECOND)

    highest, total = tl.full((TILE_ROWS,), _LOWEST, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
    if sinks is not None:  # one more key, whose value is zero
        highest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, highest)
        total += (split == 0).to(tl.float32)
    running = tl.zeros((TILE_ROWS, _padded(VALUE)), tl.float32), highest, total

    start = tl.load(starts + sequence)
    cached = tl.minimum(start, pages * PAGE)
    span = tl.cdiv(cached, splits * TILE_KEYS) * TILE_KEYS
    for offset in range(split * span, tl.minimum(split * span + span, cached), TILE_KEYS):
        index = offset + tl.arange(0, TILE_KEYS)
        slot = tl.minimum(index, cached - 1)  # so that no slot is read before it was written
        page = tl.load(table + sequence * pages + slot // PAGE).to(tl.int64)
        entry = (page * PAGE + slot % PAGE) * KV_HEADS + kv_head
        seen = (index < cached)[None, :]
        if WINDOW:  # a slot holds the latest token that maps to it
            age = (start - 1 - slot) % RING + 1
            seen &= token[:, None] + age[None, :] < WINDOW
        running = _absorb(
            running, queries, k_pool + entry * KEY, v_pool + entry * VALUE, seen,
            k_scale, v_scale, VALUE, FIRST, SECOND, LATENT,
        )  # fmt: skip

    earliest = tl.maximum(tl.min(token) - WINDOW + 1, 0) if WINDOW else 0
    end = tl.where(split == 0, tl.max(token) + 1, 0)
    for offset in tl.range(earliest, end, TILE_KEYS, num_stages=1):
        index = offset + tl.arange(0, TILE_KEYS)
        own = (sequence * tokens + tl.minimum(index, tokens - 1)) * KV_HEADS + kv_head
        visible = index[None, :] <= token[:, None]
        if WINDOW:
            visible &= token[:, None] - index[None, :] < WINDOW
        running = _absorb(
            running, queries, k + own * KEY, v + own * VALUE, visible,
            k_scale, v_scale, VALUE, FIRST, SECOND, LATENT,
        )  # fmt: skip

    mixed, highest, total = running
    total = tl.maximum(total, 1e-30)  # a split may have seen no key
    mixed *= ((1.0 if v_scale is None else tl.load(v_scale)) / total)[:, None]
    column = tl.arange(0, _padded(VALUE))[None, :]
    real = row < tokens * GROUP
    wanted = real[:, None] & (column < VALUE)
    tl.store(y + place[:, None] * VALUE + column, mixed, wanted & (splits == 1))
    if parts is not None:
        place = place * splits + split
        tl.store(parts + place[:, None] * VALUE + column, mixed, wanted & (splits > 1))
        tl.store(logs + place, highest + tl.log2(total), real & (splits > 1))


@triton.jit
def merge(
    parts: tl.tensor, logs: tl.tensor, y: tl.tensor, splits: tl.tensor, VALUE: tl.constexpr
) -> None:
    """One head's result from those of up to 64 splits."""
    split, column = tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    place = tl.program_id(0) * splits + split
    sizes = tl.load(logs + place, split < splits, _LOWEST)
    weights = tl.exp2(sizes - tl.max(sizes))
    wanted = (split < splits)[:, None] & (column < VALUE)[None, :]
    results = tl.load(parts + place[:, None] * VALUE + column[None, :], wanted, 0.0)
    mixed = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(y + tl.program_id(0) * VALUE + column, mixed, column < VALUE)

"""Causal conv1d, the Mamba-2 scan and the gated delta rule. State is float32, updated in place."""

import triton
import triton.language as tl

from trtq_plugins.kernels.formats import FP4_GAIN, SCALED_FP8, dot, is_fp4, unpack_fp4


@triton.constexpr_function
def _cover(length: int, least: int = 16) -> int:
    return max(least, 1 << (length - 1).bit_length())


@triton.jit
def _floats(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(places, mask, 0.0).to(tl.float32)


@triton.jit
def _conv_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[TILE, taps] in float32. They are read as one flat run, which makes the loads wide."""
    ACROSS: tl.constexpr = _cover(TAPS, 1)
    COUNT: tl.constexpr = TILE * ACROSS
    if is_fp4(FORMAT):
        word = tl.program_id(0) * (COUNT // 8) + tl.arange(0, COUNT // 8)[None, :]
        block = tl.program_id(0) * (COUNT // 16) + tl.arange(0, COUNT // 16)[None, :]
        words = tl.load(codes + word, word < CHANNELS * TAPS // 8, 0)  # bulk
        blocks = tl.load(scales + block, block < CHANNELS * TAPS // 16, 0.0)
        weights = unpack_fp4(words, blocks, FORMAT, False).to(tl.float32)
        return (weights * (FP4_GAIN * tl.load(scale))).reshape(TILE, ACROSS)
    else:
        index = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
        if ACROSS != TAPS:
            index = index // ACROSS * TAPS + index % ACROSS
        weights = _floats(codes + index, index < CHANNELS * TAPS)  # bulk
        weights = weights.reshape(TILE, ACROSS)
        if scales is not None:
            tl.static_assert(FORMAT == SCALED_FP8, "no kernel unpacks this format")
            channel = tl.program_id(0) * TILE + tl.arange(0, TILE)
            weights *= _floats(scales + channel, channel < CHANNELS)[:, None]
        return weights


@triton.jit
def _history(
    x: tl.tensor,
    state: tl.tensor,
    token: tl.tensor,
    real: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The input at a token. Those before the step's first are in the state."""
    earlier = _floats(state + (token + TAPS - 1) * CHANNELS, real & (token < 0))
    return earlier + _floats(x + token * CHANNELS, real & (token >= 0))


@triton.jit
def conv1d(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    FORMAT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,  # tokens of a program; at least TAPS, so only the first reads the state
    TILE: tl.constexpr,
) -> None:
    sequence, first = tl.program_id(2), tl.program_id(1) * SPAN
    channel = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = channel < CHANNELS
    inputs = x + sequence * tokens * CHANNELS + channel
    state = pool + tl.load(slots + sequence).to(tl.int64) * ((TAPS - 1) * CHANNELS) + channel
    weights = _conv_weights(codes, scales, scale, FORMAT, CHANNELS, TAPS, TILE)
    column = tl.arange(0, weights.shape[1])[None, :]
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.sum(tl.where(column == tap, weights, 0.0), 1),)
    offset = tl.zeros((TILE,), tl.float32) if bias is None else _floats(bias + channel, real)

    for token in range(first, tl.minimum(first + SPAN, tokens)):
        total = offset
        for tap in tl.static_range(TAPS):
            total += taps[tap] * _history(
                inputs, state, token + tap + 1 - TAPS, real, CHANNELS, TAPS
            )
        places = y + (sequence * tokens + token) * CHANNELS + channel
        tl.store(places, total * tl.sigmoid(total), real)

    if first == 0:
        length = 1 if lengths is None else tl.load(lengths + sequence)
        kept = ()
        for age in tl.static_range(TAPS - 1):
            kept += (_history(inputs, state, length + age + 1 - TAPS, real, CHANNELS, TAPS),)
        tl.debug_barrier()  # every thread has read the old state
        for age in tl.static_range(TAPS - 1):
            tl.store(state + age * CHANNELS, kept[age], real)


@triton.jit
def _share(
    pool: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """This program's sequence, head, group, state, and indices along the values and the keys."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    state = pool + (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * (WIDTH * SIZE)
    value = tl.program_id(0) * TILE + tl.arange(0, TILE)
    return sequence, head, head // (HEADS // GROUPS), state, value, tl.arange(0, _cover(SIZE))


@triton.jit
def _rows(
    base: tl.tensor, row: tl.tensor, real: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    places = base + row[:, None] * WIDTH + column[None, :]
    return _floats(places, real[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """The nearest bfloat16, and what it leaves over."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x8000) & 0xFFFF0000
    high = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return high, x - bits.to(tl.float32, bitcast=True)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In a 16-bit model, as three bfloat16 products: 16 bits, in half of TF32's registers."""
    if like.dtype.element_ty == tl.float32:
        return dot(a, b)
    else:
        a_high, a_rest = _split(a)
        b_high, b_rest = _split(b)
        small = tl.dot(a_high, _split(b_rest)[0], tl.dot(_split(a_rest)[0], b_high))
        return tl.dot(a_high, b_high, small)


@triton.jit
def _decays(logs: tl.tensor) -> tl.tuple:
    """From token s to token t, as [t, s]; from the start to each; from each to the end; in all.

    Each span is summed by itself. A difference of two running sums would lose the small ones.
    """
    t, s = tl.arange(0, logs.shape[0])[:, None], tl.arange(0, logs.shape[0])[None, :]
    later = tl.where(s < t, logs[:, None], 0.0)
    between = tl.where(s <= t, tl.exp(tl.cumsum(later, 0)), 0.0)
    return between, tl.exp(tl.cumsum(logs, 0)), tl.exp(tl.sum(later, 0)), tl.exp(tl.sum(logs))


@triton.jit
def scan_token(
    x: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence, head, group, own, value, key = _share(pool, slots, HEADS, GROUPS, WIDTH, SIZE, TILE)
    places = own + value[:, None] * SIZE + key[None, :]
    held = (value < WIDTH)[:, None] & (key < SIZE)[None, :]
    state = _floats(places, held)  # bulk
    values, keys = (
        (sequence * HEADS + head) * WIDTH + value,
        (sequence * GROUPS + group) * SIZE + key,
    )
    step = tl.load(dt + sequence * HEADS + head)
    added = (_floats(x + values, value < WIDTH) * step)[:, None] * _floats(b + keys, key < SIZE)
    state = state * tl.exp(step * tl.load(a + head)) + added
    tl.store(places, state, held)
    tl.store(y + values, tl.sum(state * _floats(c + keys, key < SIZE), 1), value < WIDTH)


@triton.jit
def scan_chunk(
    x: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    sequence, head, group, own, value, key = _share(pool, slots, HEADS, GROUPS, WIDTH, SIZE, TILE)
    places = own + value[:, None] * SIZE + key[None, :]
    held = (value < WIDTH)[:, None] & (key < SIZE)[None, :]
    state, length, rate = _floats(places, held), tl.load(lengths + sequence), tl.load(a + head)
    for start in range(0, tokens, CHUNK):
        token = start + tl.arange(0, CHUNK)
        row, real = sequence * tokens + token, token < tokens
        step = _floats(dt + row * HEADS + head, token < length)  # zero on padding
        between, from_start, to_end, whole = _decays(step * rate)
        inputs = _rows(x, row * HEADS + head, real, value, WIDTH) * step[:, None]
        writes = _rows(b, row * GROUPS + group, real, key, SIZE)
        reads = _rows(c, row * GROUPS + group, real, key, SIZE)
        result = _dot(_dot(reads, writes.T, x) * between, inputs, x)
        result += _dot(reads, state.T, x) * from_start[:, None]
        outputs = y + (row * HEADS + head)[:, None] * WIDTH + value[None, :]
        tl.store(outputs, result, real[:, None] & (value < WIDTH)[None, :])
        state = state * whole + _dot((inputs * to_end[:, None]).T, writes, x)
    tl.store(places, state, held)


@triton.jit
def delta_token(
    v: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence, head, group, own, value, key = _share(pool, slots, HEADS, GROUPS, WIDTH, SIZE, TILE)
    places = own + key[:, None] * WIDTH + value[None, :]
    held = (key < SIZE)[:, None] & (value < WIDTH)[None, :]
    state = _floats(places, held)  # bulk
    state *= tl.exp(tl.load(g + sequence * HEADS + head))
    values, keys = (
        (sequence * HEADS + head) * WIDTH + value,
        (sequence * GROUPS + group) * SIZE + key,
    )
    writes = _floats(k + keys, key < SIZE)[:, None]
    missed = _floats(v + values, value < WIDTH) - tl.sum(state * writes, 0)
    state += writes * (missed * tl.load(beta + sequence * HEADS + head))[None, :]
    tl.store(places, state, held)
    tl.store(y + values, tl.sum(state * _floats(q + keys, key < SIZE)[:, None], 0), value < WIDTH)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I plus what lies below the diagonal, by doubling the solved blocks."""
    SIDE: tl.constexpr = lower.shape[0]
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    inverse = (row == column).to(tl.float32)
    for level in tl.static_range(6):
        if (1 << level) < SIDE:
            corner = tl.where(((row ^ column) >> level == 1) & (column < row), lower, 0.0)
            inverse -= dot(dot(inverse, corner), inverse) if level else corner
    return inverse


@triton.jit
def delta_mixing(
    v: tl.tensor,  # only for its type
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    lengths: tl.tensor,
    mixing: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """What a chunk needs that does not depend on the state, for all chunks side by side.

    Each token's update depends on those before it: a triangular system. Its inverse, and then
    the weights of the updates in each token's result, make a row of `mixing`.
    """
    head, sequence = tl.program_id(1), tl.program_id(2)
    token = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row, real = sequence * tokens + token, token < tokens
    keys = row * GROUPS + head // (HEADS // GROUPS)
    overlaps, scores = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, SIZE, 16):
        writes = _rows(k, keys, real, first + tl.arange(0, 16), SIZE)
        overlaps += dot(writes, writes.T)
        scores += _dot(_rows(q, keys, real, first + tl.arange(0, 16), SIZE), writes.T, v)
    unpadded = token < tl.load(lengths + sequence)
    share = _floats(beta + row * HEADS + head, unpadded)
    between = _decays(_floats(g + row * HEADS + head, unpadded))[0]
    places = mixing + (row * HEADS + head)[:, None] * (2 * CHUNK) + tl.arange(0, CHUNK)[None, :]
    tl.store(places, _invert(overlaps * between * share[:, None]) * share[None, :], real[:, None])
    tl.store(places + CHUNK, scores * between, real[:, None])


@triton.jit
def delta_chunk(
    v: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    mixing: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    sequence, head, group, own, value, key = _share(pool, slots, HEADS, GROUPS, WIDTH, SIZE, TILE)
    # The state is held transposed, as the left operand, so that each warp keeps rows of its own.
    places = own + value[:, None] + key[None, :] * WIDTH
    held = (value < WIDTH)[:, None] & (key < SIZE)[None, :]
    state, length = _floats(places, held), tl.load(lengths + sequence)
    column = tl.arange(0, CHUNK)
    for start in range(0, tokens, CHUNK):
        row, real = sequence * tokens + start + column, start + column < tokens
        own_row, keys = row * HEADS + head, row * GROUPS + group
        _, from_start, to_end, whole = _decays(_floats(g + own_row, start + column < length))
        result = _dot(state, _rows(q, keys, real, key, SIZE).T, v) * from_start[None, :]
        writes = _rows(k, keys, real, key, SIZE)
        missed = (
            _rows(v, own_row, real, value, WIDTH).T - _dot(state, writes.T, v) * from_start[None, :]
        )
        updates = _dot(missed, _rows(mixing, own_row, real, column, 2 * CHUNK).T, v)
        result += _dot(updates, _rows(mixing, own_row, real, CHUNK + column, 2 * CHUNK).T, v)
        outputs = y + own_row[None, :] * WIDTH + value[:, None]
        tl.store(outputs, result, real[None, :] & (value < WIDTH)[:, None])
        state = state * whole + _dot(updates * to_end[None, :], writes, v)
    tl.store(places, state, held)

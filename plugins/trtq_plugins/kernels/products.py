"""Products with packed weights: one linear module, or the experts that the tokens chose."""

import triton
import triton.language as tl

from trtq_plugins.kernels.formats import cover, float_type, floats, quantize
from trtq_plugins.kernels.tile_products import product


@triton.jit
def linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,  # [splits, tokens, ROWS]
    tokens: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SCALE_EACH_ROW: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    UNFOLD: tl.constexpr,  # see `Tiles.must_unfold_fp8_sums`
) -> None:
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    split = tl.program_id(2)
    # Past the end, a tile repeats the last row or token, which needs no mask on the loads.
    inputs, rows = tl.minimum(token, tokens - 1), tl.minimum(row, ROWS - 1)
    steps, splits = tl.cdiv(COLUMNS, STEP), tl.num_programs(2)
    first, last = split * steps // splits, (split + 1) * steps // splits
    tl.assume(first < last)  # ptxas serializes the products of a loop that might be skipped
    total = product(
        x, x_scales, inputs, codes, scales, 0, rows, first, last,
        FORMAT, 0, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, STEP, False, UNFOLD,
    )  # fmt: skip
    total *= tl.load(scale + rows)[:, None] if SCALE_EACH_ROW else tl.load(scale)
    places = (split * tokens + token)[None, :] * ROWS + row[:, None]
    tl.store(y + places, total, (token < tokens)[None, :] & (row < ROWS)[:, None])


@triton.jit
def add_parts(parts: tl.tensor, y: tl.tensor, count: tl.tensor, PARTS: tl.constexpr) -> None:
    """The order is fixed. Atomic adds would save this launch, and make results vary by run."""
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for part in tl.static_range(PARTS):
        total += floats(parts + part * count + index, index < count)
    tl.store(y + index, total, index < count)


@triton.jit
def add_experts(
    parts: tl.tensor,  # [PARTS, tokens, WIDTH]
    chosen: tl.tensor,
    y: tl.tensor,
    PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program adds one token's parts. If `route` dropped one, it is stale, and y gets NaN."""
    token, column = tl.program_id(0), tl.program_id(1) * 512 + tl.arange(0, 512)
    rank = tl.arange(0, cover(PARTS, 2))
    expert = tl.load(chosen + token * PARTS + rank, rank < PARTS, 0)
    uses = tl.sum(((expert[:, None] == expert[None, :]) & (rank < PARTS)[None, :]).to(tl.int32), 1)
    is_dropped = ((uses > 1) | (expert < 0) | (expert >= EXPERTS)) & (rank < PARTS)
    is_whole = tl.max(is_dropped.to(tl.int32)) == 0
    total = tl.zeros((512,), tl.float32)
    for part in tl.static_range(PARTS):
        total += floats(
            parts + (part * tl.num_programs(0) + token) * WIDTH + column, column < WIDTH
        )
    tl.store(y + token * WIDTH + column, tl.where(is_whole, total, float("nan")), column < WIDTH)


@triton.jit
def route(
    chosen: tl.tensor,
    routes: tl.tensor,  # [groups, 1 + tokens]
    counts: tl.tensor,  # [groups]
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each row of `routes` gets an expert, and then the `counts` places in `chosen` that name it.

    With fewer places than experts each place has a row, and only an expert's first is used.
    A router that met a NaN may name an unknown expert, or one expert twice for a token. Only a
    token's first use of a known expert is routed, so a row always has room for all the tokens.
    """
    group, pairs = tl.program_id(0), tokens * TOP_K
    routes += group * (tokens + 1)
    expert = tl.load(chosen + group) if pairs < EXPERTS else group
    count, earliest = 0, pairs
    rank = tl.arange(0, cover(TOP_K, 1))[None, :]
    for start in range(0, tokens, TILE):
        pair = (start + tl.arange(0, TILE))[:, None] * TOP_K + rank
        real = (pair < pairs) & (rank < TOP_K)
        first = tl.min(tl.where(real & (tl.load(chosen + pair, real, 0) == expert), pair, pairs), 1)
        hit = first < pairs
        tl.store(routes + count + tl.cumsum(hit.to(tl.int32), 0), first, hit)
        count += tl.sum(hit.to(tl.int32))
        earliest = tl.minimum(earliest, tl.min(first))
    repeated = (pairs < EXPERTS) & (earliest != group)
    unknown = (expert < 0) | (expert >= EXPERTS)
    tl.store(routes, expert)
    tl.store(counts + group, tl.where(repeated | unknown, 0, count))


@triton.jit
def _find_tile(
    counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of `routes`, where its tile starts there, and the places left, or 0.

    The rows' tiles are numbered in order. So an expert's tiles run at about the same time, and can
    share its weights in the L2 cache. Numbering them beforehand would take one more launch.
    """
    tile = tl.program_id(1)
    if tokens <= TILE_TOKENS:  # no row has a second tile
        group, start, left = tile, 0, tl.load(counts + tile)
    else:
        groups = tl.arange(0, cover(EXPERTS))
        sizes = tl.load(counts + groups, groups < tl.minimum(tokens * TOP_K, EXPERTS), 0)
        tiles = tl.cdiv(sizes, TILE_TOKENS)
        starts = (tile + tiles - tl.cumsum(tiles, 0)) * TILE_TOKENS
        holds = (starts >= 0) & (starts < sizes)
        group = tl.sum(tl.where(holds, groups, 0))
        start = tl.sum(tl.where(holds, starts, 0))
        left = tl.sum(tl.where(holds, sizes - starts, 0))
    return group, start, left


@triton.jit
def _expert_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    pair: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    input_scale: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    SKIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SHARING: tl.constexpr,
    STEP: tl.constexpr,
    FP4_CORES: tl.constexpr,
    UNFOLD: tl.constexpr,
) -> tl.tensor:
    total = product(
        x, x_scales, pair // SHARING, codes, scales, expert, rows, 0, (COLUMNS + STEP - 1) // STEP,
        FORMAT, SKIPPED, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, STEP, FP4_CORES, UNFOLD,
    )  # fmt: skip
    gain = tl.load(scale + expert)
    if input_scale is not None:
        gain *= tl.load(input_scale + expert)
    total *= gain
    if bias is not None:
        total += tl.load(bias + expert * ROWS + rows + SKIPPED).to(tl.float32)[:, None]
    return total


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":  # with tanh, as 0.5 (1 + tanh(u)) is sigmoid(2 u)
        return x * tl.sigmoid((x + 0.044715 * x * x * x) * 1.5957691216057308)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def experts(
    routes: tl.tensor,
    counts: tl.tensor,
    shares: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,  # each expert's, if y is the FP8 input of the next product
    tokens: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    input_scale: tl.tensor,
    bias: tl.tensor,
    gate_x: tl.tensor,
    gate_x_scales: tl.tensor,
    gate_codes: tl.tensor,
    gate_scales: tl.tensor,
    gate_scale: tl.tensor,
    gate_input_scale: tl.tensor,
    gate_bias: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SHARING: tl.constexpr,  # how many of the tokens' choices share a row of x
    STEP: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    GATE_BLOCK_ROWS: tl.constexpr,
    GATE_BLOCK_COLUMNS: tl.constexpr,
    GATE_SHARING: tl.constexpr,
    GATE_STEP: tl.constexpr,
    DTYPE: tl.constexpr,  # the model's
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,  # these two are for `clamped`, whose bank has each gate before its `up`
    LIMIT: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,  # twice OUTPUTS where one bank holds the gate's rows and then the rest
    COLUMNS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    FP4_CORES: tl.constexpr,  # the target has them for a tile of so many rows
    UNFOLD: tl.constexpr,  # see `Tiles.must_unfold_fp8_sums`
) -> None:
    """Up: [tokens, COLUMNS] to [tokens * TOP_K, OUTPUTS], activated.

    Down, with `shares`: that to [TOP_K, tokens, OUTPUTS], each row times its share.
    A program multiplies one tile of an expert's rows by one tile of its tokens, or by none.
    """
    group, start, left = _find_tile(counts, tokens, TOP_K, EXPERTS, TILE_TOKENS)
    if left == 0:
        return
    routes += group * (tokens + 1)
    expert = tl.load(routes).to(tl.int64)
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.minimum(row, OUTPUTS - 1)
    IN_PAIRS: tl.constexpr = ACTIVATION == "clamped"
    # Skipping one row also tells the product that a tile may lie in two blocks of scales.
    SKIPPED: tl.constexpr = 1 if IN_PAIRS else ROWS - OUTPUTS
    GATE_SKIPPED: tl.constexpr = 1 if IN_PAIRS else 0
    if IN_PAIRS:
        rows *= 2
    index = tl.arange(0, TILE_TOKENS)
    pair = tl.load(routes + 1 + start + tl.minimum(index, left - 1))
    total = _expert_product(
        x, x_scales, pair, codes, scales, scale, input_scale, bias, expert, rows,
        FORMAT, SKIPPED, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, SHARING, STEP,
        FP4_CORES, UNFOLD,
    )  # fmt: skip
    if shares is not None:
        total *= tl.load(shares + pair)[None, :]
        pair = pair % TOP_K * tokens + pair // TOP_K
    elif gate_codes is not None:
        gate = _expert_product(
            gate_x, gate_x_scales, pair, gate_codes, gate_scales, gate_scale,
            gate_input_scale, gate_bias, expert, rows - GATE_SKIPPED,
            GATE_FORMAT, GATE_SKIPPED, ROWS, COLUMNS, GATE_BLOCK_ROWS, GATE_BLOCK_COLUMNS,
            GATE_SHARING, GATE_STEP, FP4_CORES, UNFOLD,
        )  # fmt: skip
        if IN_PAIRS:
            gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
            total = tl.clamp(total, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
            total *= gate * tl.sigmoid(gate * ALPHA)
        else:
            total *= _activate(gate, ACTIVATION)
    else:
        total = _activate(total, ACTIVATION)
    wanted = (index < left)[None, :] & (row < OUTPUTS)[:, None]
    if y_scale is None:
        tl.store(y + pair[None, :] * OUTPUTS + row[:, None], total, wanted)
    else:
        rounded = quantize(total.to(float_type(DTYPE)), tl.load(y_scale + expert))
        tl.store(y + pair[None, :] * OUTPUTS + row[:, None], rounded, wanted)

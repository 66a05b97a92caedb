"""One tile of a product with a packed weight, on the tensor cores of the inputs' type.

The weight is the left operand, so that it fills a tensor core's long side when tokens are few.
`inputs` and `starts` point to where each token's row and each row of the weight begin.
"""

import triton
import triton.language as tl

from trtq_plugins.kernels.formats import (
    FP4_GAIN,
    MXFP4,
    NVFP4,
    SCALED_FP8,
    dot,
    fp4_gain,
    is_fp4,
    load_rows,
    load_to_widen,
    unpack_fp4,
)

_E2M1 = tl.constexpr("e2m1")


@triton.constexpr_function
def _within(block_rows: int, skipped: int, tile: int) -> bool:
    """Whether each tile of a weight's rows lies within one of its blocks."""
    return block_rows % tile == 0 and skipped % tile == 0


@triton.jit
def widen(weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The GPU's own conversion from FP8 to bfloat16 runs on its slow special-function units."""
    if weight.dtype == tl.float8e4nv and tl.bfloat16 == DTYPE:
        bits = weight.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)  # four bits, so exact
    else:
        return weight.to(DTYPE)


@triton.jit
def _load_fp4(
    starts: tl.tensor, index: tl.tensor, COLUMNS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """`tl.dot_scaled` takes bytes, with the first of two codes in the low nibble."""
    places = starts.to(tl.pointer_type(tl.uint8))
    places = tl.multiple_of(places, 16 if COLUMNS % 32 == 0 else 8)
    return load_rows(places, index * (STEP // 2), COLUMNS // 2, STEP // 2)


@triton.jit
def _fp4_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    FP4_CORES: tl.constexpr,
) -> tl.tensor:
    """Both operands are NVFP4. Without FP4_CORES they are unpacked, which changes no value."""
    tl.static_assert(FORMAT == NVFP4, "no kernel unpacks this format")
    total = tl.zeros((starts.shape[0], inputs.shape[0]), tl.float32)
    if FP4_CORES and COLUMNS <= STEP:  # outside a loop, Triton fails on sm_100's scaled product
        last += tl.minimum(tl.program_id(0), 0)  # a zero that it cannot see
    for index in range(first, last):
        blocks = load_rows(scales, index * (STEP // 16), COLUMNS // 16, STEP // 16)
        x_blocks = load_rows(input_scales, index * (STEP // 16), COLUMNS // 16, STEP // 16)
        if FP4_CORES:
            weight = _load_fp4(starts, index, COLUMNS, STEP)  # bulk
            x = _load_fp4(inputs, index, COLUMNS, STEP)
            # The scales of both operands are [rows, blocks], although x is transposed.
            total = tl.dot_scaled(weight, blocks, _E2M1, x.T, x_blocks, _E2M1, total)
        else:
            words = load_rows(starts, index * (STEP // 8), COLUMNS // 8, STEP // 8)  # bulk
            x_words = load_rows(inputs, index * (STEP // 8), COLUMNS // 8, STEP // 8)
            x = unpack_fp4(x_words, x_blocks, FORMAT, True)
            total += tl.dot(unpack_fp4(words, blocks, FORMAT, True), x.T)
    return total if FP4_CORES else total * (FP4_GAIN * FP4_GAIN)


@triton.jit
def _fp8_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    UNFOLD: tl.constexpr,
) -> tl.tensor:
    """Both operands are FP8. Each may have a scale for each of a row's ACROSS blocks."""
    tl.static_assert(ACROSS == 1 or BLOCK_COLUMNS % STEP == 0, "a step would cross FP8 blocks")
    # A thread holds many of a tile's columns and few of its rows. So where every step is scaled
    # token by token, many tokens make the left operand, and a thread needs few of their scales.
    SWAP: tl.constexpr = ACROSS > 1 and len(scales.shape) == 0 and inputs.shape[0] >= 64
    total = tl.zeros((starts.shape[0], inputs.shape[0]), tl.float32)
    total = total.T if SWAP else total
    for index in range(first, last):
        x = load_rows(inputs, index * STEP, COLUMNS, STEP)
        weight = load_rows(starts, index * STEP, COLUMNS, STEP)  # bulk
        # Ada and Hopper keep about 14 bits of an FP8 sum, so each step's is added in float32.
        if ACROSS == 1 and UNFOLD:
            total += tl.dot(weight, x.T, max_num_imprecise_acc=STEP)
        elif ACROSS == 1:  # with that argument, ptxas may serialize Hopper's products
            total += tl.dot(weight, x.T)
        else:
            gains = _gains(scales, input_scales, index * STEP // BLOCK_COLUMNS)
            total += tl.dot(x, weight.T) * gains.T if SWAP else tl.dot(weight, x.T) * gains
    if ACROSS == 1:
        total *= _gains(scales, input_scales, 0)
    return total.T if SWAP else total


@triton.jit
def _gains(scales: tl.tensor, input_scales: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The gains multiply the sums over one block of columns. They broadcast over the tile."""
    gains = tl.full((1, 1), 1.0, tl.float32)
    if scales is not None:
        gains *= tl.load(scales + block)[:, None] if len(scales.shape) else tl.load(scales + block)
    if input_scales is not None:
        gains *= tl.load(input_scales + block)[None, :]
    return gains


@triton.jit
def _unpacked_product(
    inputs: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """The inputs are not quantized, so the weight is brought to their type."""
    FP4: tl.constexpr = is_fp4(FORMAT)
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    WIDE: tl.constexpr = tl.float16 != DTYPE if FORMAT == MXFP4 else tl.bfloat16 == DTYPE
    total = tl.zeros((starts.shape[0], inputs.shape[0]), tl.float32)
    for index in range(first, last):
        x = load_rows(inputs, index * STEP, COLUMNS, STEP)
        if FP4:
            words = load_rows(starts, index * (STEP // 8), COLUMNS // 8, STEP // 8)  # bulk
            blocks = load_rows(
                scales, index * (STEP // BLOCK_COLUMNS), ACROSS, STEP // BLOCK_COLUMNS
            )
            weight = unpack_fp4(words, blocks, FORMAT, WIDE)
            total += dot(weight.to(x.dtype), x.T)
        else:
            weight = load_to_widen(starts, index * STEP, COLUMNS, STEP)  # bulk
            weight = widen(weight, x.dtype)
            if ACROSS == 1:
                total += dot(weight, x.T)
            elif BLOCK_COLUMNS % STEP == 0:
                total += dot(weight, x.T) * _gains(scales, None, index * STEP // BLOCK_COLUMNS)
            else:
                block = tl.minimum((index * STEP + tl.arange(0, STEP)) // BLOCK_COLUMNS, ACROSS - 1)
                weight = weight.to(tl.float32) * tl.load(scales[:, None] + block[None, :])
                total += dot(weight.to(x.dtype), x.T)
    if FP4:
        total *= fp4_gain(FORMAT, WIDE)
    elif ACROSS == 1:
        total *= _gains(scales, None, 0)
    return total


@triton.jit
def product(
    x: tl.tensor,  # its type is that of the product
    x_scales: tl.tensor,  # a token's, for each block of the weight's columns
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FORMAT: tl.constexpr,
    SKIPPED: tl.constexpr,  # the weight's rows that come before row 0 of `rows`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    FP4_CORES: tl.constexpr,
    UNFOLD: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens] in float32, over steps `first` to `last`, before the global scales."""
    FP4: tl.constexpr = is_fp4(FORMAT)
    ACROSS: tl.constexpr = 1 if scales is None else (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    rows += SKIPPED
    starts = codes + (expert * ROWS + rows.to(tl.int64)) * (COLUMNS // 8 if FP4 else COLUMNS)
    if scales is not None:
        tl.static_assert(FP4 or FORMAT == SCALED_FP8, "no kernel unpacks this format")
        TILE: tl.constexpr = rows.shape[0]
        if x.dtype.element_ty == tl.float8e4nv and _within(BLOCK_ROWS, SKIPPED, TILE):
            rows = tl.min(rows)  # the tile lies in one block, and so has one scale a step
        scales += (expert * tl.cdiv(ROWS, BLOCK_ROWS) + rows // BLOCK_ROWS) * ACROSS
    if x_scales is not None:
        x_scales += tokens * ACROSS
    if x.dtype.element_ty == tl.int32:
        return _fp4_product(
            x + tokens * (COLUMNS // 8), x_scales, starts, scales, first, last,
            FORMAT, COLUMNS, STEP, FP4_CORES,
        )  # fmt: skip
    elif x.dtype.element_ty == tl.float8e4nv:
        return _fp8_product(
            x + tokens * COLUMNS, x_scales, starts, scales, first, last,
            COLUMNS, BLOCK_COLUMNS, ACROSS, STEP, UNFOLD,
        )  # fmt: skip
    else:
        return _unpacked_product(
            x + tokens * COLUMNS, starts, scales, first, last,
            FORMAT, COLUMNS, BLOCK_COLUMNS, ACROSS, STEP,
        )  # fmt: skip

"""Quantizing the inputs of a product, once, before the many tiles that read them.

A program takes a part of one row. Under the experts' own scales, the result has a row for each
place in `chosen`, and SHARING says how many of those come from one row of `x`.
"""

import triton
import triton.language as tl

from trtq_plugins.kernels.formats import cover, quantize, to_fp8


@triton.jit
def _experts_scale(chosen: tl.tensor, input_scale: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    expert = tl.load(chosen + tl.program_id(0))
    return tl.load(input_scale + expert, (expert >= 0) & (expert < EXPERTS), 1.0)


@triton.jit
def _largest(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude. Compared as bits, a NaN is the largest, and so is not lost."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def fp8_by_expert(
    x: tl.tensor,
    chosen: tl.tensor,
    input_scale: tl.tensor,
    y: tl.tensor,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
    values = tl.load(x + row // SHARING * COLUMNS + column, column < COLUMNS, 0.0)
    codes = quantize(values, _experts_scale(chosen, input_scale, EXPERTS))
    tl.store(y + row * COLUMNS + column, codes, column < COLUMNS)


@triton.jit
def fp8_by_group(
    x: tl.tensor,
    y: tl.tensor,
    y_scales: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    """Each GROUP of a row's columns gets a scale of its own. The last group may be partial."""
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    row, group = tl.program_id(0), tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    within = tl.arange(0, cover(GROUP))[None, :]
    column = group[:, None] * GROUP + within
    real = (within < GROUP) & (column < COLUMNS)
    values = tl.load(x + row * COLUMNS + column, real, 0.0).to(tl.float32)
    scales = tl.maximum(tl.div_rn(_largest(values), 448.0), 2.0**-100)
    tl.store(y_scales + row * GROUPS + group, scales, group < GROUPS)
    tl.store(y + row * COLUMNS + column, quantize(values, scales[:, None]), real)


@triton.jit
def _fp4_codes(x: tl.tensor) -> tl.tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a tie going to the even code."""
    size = tl.abs(x)
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(x < 0, 8, 0)


@triton.jit
def fp4_by_expert(
    x: tl.tensor,
    chosen: tl.tensor,
    input_scale: tl.tensor,
    y: tl.tensor,
    y_scales: tl.tensor,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Rows become NVFP4, packed as a weight is, with the expert's input scale as the global one."""
    row, block = tl.program_id(0), tl.program_id(1) * (STEP // 16) + tl.arange(0, STEP // 16)
    real = block < COLUMNS // 16
    places = x + row // SHARING * COLUMNS + block[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = tl.load(places, real[:, None], 0.0).to(tl.float32)
    values = tl.div_rn(values, _experts_scale(chosen, input_scale, EXPERTS))
    scales = to_fp8(tl.div_rn(_largest(values), 6.0))
    tl.store(y_scales + row * (COLUMNS // 16) + block, scales, real)
    steps = scales.to(tl.float32)[:, None]  # where one is zero, the block's codes do not count
    codes = _fp4_codes(tl.div_rn(values, tl.where(steps > 0, steps, 1.0))).reshape(STEP // 8, 8)
    word = tl.program_id(1) * (STEP // 8) + tl.arange(0, STEP // 8)
    words = tl.sum(codes << (4 * tl.arange(0, 8))[None, :], 1)
    tl.store(y + row * (COLUMNS // 8) + word, words, word < COLUMNS // 8)

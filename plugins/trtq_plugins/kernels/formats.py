"""Number formats, unpacked and rounded in registers.

A FORMAT is the type of a weight's codes, and that of any block scales after a slash.
"""

import triton
import triton.language as tl

NVFP4 = tl.constexpr("fp4/fp8")
MXFP4 = tl.constexpr("fp4/uint8")
SCALED_FP8 = tl.constexpr("fp8/float32")
FP4_GAIN = tl.constexpr(128.0)  # what `unpack_fp4` leaves its values to be multiplied by
TO_FP8 = tl.constexpr("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;")  # the high byte's comes first


@triton.constexpr_function
def is_fp4(format_: str) -> bool:
    return format_.startswith("fp4/")


@triton.constexpr_function
def fp4_gain(format_: str, bfloat: bool) -> float:
    """MXFP4 leaves more, because gpt-oss has scales above 448 and bfloat16 has room for them."""
    return FP4_GAIN.value * (2**16 if bfloat and format_ == MXFP4.value else 1)


@triton.constexpr_function
def float_type(name: str) -> tl.dtype:
    return getattr(tl, name)


@triton.constexpr_function
def cover(length: int, minimum: int = 16) -> int:
    """The power of two that holds a length."""
    return max(minimum, 1 << (length - 1).bit_length())


@triton.jit
def floats(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(places, mask, 0.0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:  # one TF32 product keeps 10 bits; three keep nearly all 24
        return tl.dot(a, b, input_precision="tf32x3")
    else:
        return tl.dot(a, b)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """It takes float32, saturates, and keeps a NaN. On sm_89 a cast rounds to float16 first."""
    return tl.inline_asm_elementwise(TO_FP8, "=h,r,r", [x], tl.float8e4nv, True, 2)


@triton.jit
def quantize(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Round to FP8. Under a token's own scale many inputs are ties, which `/` rounds either way."""
    return to_fp8(tl.div_rn(x.to(tl.float32), scale))


@triton.jit
def _two_codes(words: tl.tensor, NIBBLE: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    """Nibbles n and n + 4, as the bits of 16-bit floats whose exponent's bias is too large."""
    raised = words << (12 - 4 * NIBBLE)
    magnitudes = (raised >> 6) & 0x01C001C0 if BFLOAT else (raised >> 3) & 0x0E000E00
    bits = (raised & 0x80008000) | magnitudes
    return tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16))


@triton.jit
def _block_scales(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """They become float32. In float16, `unpack_fp4` is exact for those from 2**-9 to 448."""
    if FORMAT == MXFP4:
        return (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(FORMAT == NVFP4, "no kernel unpacks this format")
        return scales.to(tl.float32)


@triton.jit
def unpack_fp4(
    words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, BFLOAT: tl.constexpr
) -> tl.tensor:
    """[rows, columns / 8] words times [rows, blocks] scales, over `fp4_gain`.

    A code times a scale has six significant bits, so the result is exact in either 16-bit type.
    The scale takes as much of the missing exponent as it can hold without overflow.
    """
    words = words.to(tl.uint32, bitcast=True)
    even = tl.join(_two_codes(words, 0, BFLOAT), _two_codes(words, 2, BFLOAT))
    odd = tl.join(_two_codes(words, 1, BFLOAT), _two_codes(words, 3, BFLOAT))
    COLUMNS: tl.constexpr = words.shape[1] * 8
    bits = tl.join(even, odd).reshape(scales.shape[0], scales.shape[1], COLUMNS // scales.shape[1])
    if BFLOAT:
        RAISE: tl.constexpr = 2.0**126 / fp4_gain(FORMAT, True)
        raised = (_block_scales(scales, FORMAT) * RAISE).to(tl.bfloat16)
    else:
        raised = (_block_scales(scales, FORMAT) * 2.0**7).to(tl.float16)
    values = bits.to(raised.dtype, bitcast=True) * raised[:, :, None]
    return values.reshape(scales.shape[0], COLUMNS)


@triton.jit
def load_rows(
    starts: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """TILE columns from `first` on, of the rows that begin at `starts`, and zero past WIDTH."""
    columns = (first + tl.arange(0, TILE))[None, :]
    if WIDTH % TILE == 0:
        return tl.load(starts[:, None] + columns)
    else:
        return tl.load(starts[:, None] + columns, columns < WIDTH, 0.0)


@triton.jit
def load_to_widen(
    starts: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Load rows as `load_rows` does, for a product that takes them in 16 bits.

    FP8 is read as words. Read as bytes, it would be fetched 64 bits at a time to suit the product.
    """
    if starts.dtype.element_ty == tl.float8e4nv and WIDTH % 16 == 0:
        words = load_rows(
            tl.multiple_of(starts.to(tl.pointer_type(tl.int32)), 16),
            first // 4,
            WIDTH // 4,
            TILE // 4,
        )
        even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
        odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
        return tl.join(even, odd).reshape(starts.shape[0], TILE).to(tl.float8e4nv, bitcast=True)
    else:
        return load_rows(starts, first, WIDTH, TILE)

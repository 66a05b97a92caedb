"""Weights between their stored formats and float32, on the CPU."""

from collections.abc import Iterator

import numpy as np

from trtq.checkpoint.stored import Stored
from trtq.checkpoint.tensors import Tensors
from trtq.dtypes import DTYPES, FP4_MAX, FP8_MAX, NVFP4_BLOCK, Array, from_bytes

_FP8, _FP4 = DTYPES["fp8"].numpy, DTYPES["fp4"].numpy
_PIECE = 2**24  # values


def pieces(rows: range, columns: int) -> Iterator[range]:
    """Runs of rows that are small enough to hold in float32."""
    step = max(16, _PIECE // columns // 16 * 16)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def dequantize(stored: Stored, tensors: Tensors, rows: range) -> Array:
    """Some rows of a module's weight, as [rows, columns]."""
    codes = tensors.array(stored.weight)[rows.start : rows.stop].reshape(len(rows), -1)
    if stored.format == "nvfp4":
        codes = from_bytes(codes, "fp4", (len(rows), -1))
    values: Array = codes.astype(np.float32)
    if stored.scales and stored.block:
        high, wide = stored.block
        scales = tensors.array(stored.scales).reshape(-(-stored.shape[0] // high), -1)
        scales = scales[np.array(rows) // high].astype(np.float32)
        values *= np.repeat(scales, wide, 1)[:, : values.shape[1]]
    return values * np.float32(stored.weight_scale)


def to_fp8(values: Array, scales: Array | float) -> Array:
    return np.clip(values / scales, -FP8_MAX, FP8_MAX).astype(_FP8)


def row_scales(values: Array) -> Array:
    """FP8's scale for each row, as [rows, 1]."""
    return np.maximum(
        np.abs(values).max(1, keepdims=True) / np.float32(FP8_MAX), np.float32(2.0**-126)
    )


def nvfp4_scale(largest: float) -> float:
    """The global scale at which the largest weight takes the largest code and block scale."""
    return float(np.float32(max(largest / (FP4_MAX * FP8_MAX), 2.0**-100)))


def to_nvfp4(values: Array, scale: float) -> tuple[Array, Array]:
    """Codes, two to a byte, and an FP8 scale for each block of a row."""
    blocks = values.reshape(len(values), -1, NVFP4_BLOCK)
    scales = to_fp8(np.abs(blocks).max(-1), FP4_MAX * scale)
    steps = scales.astype(np.float32)[..., None] * np.float32(scale)
    ratios = np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0)
    codes = np.clip(ratios, -FP4_MAX, FP4_MAX).astype(_FP4).view(np.uint8).reshape(len(values), -1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def relative_error(actual: Stored, exact: Stored, tensors: Tensors) -> float:
    """The L2 norm of the difference of two weights, over that of the second."""
    count, difference, norm = exact.shape[0], 0.0, 0.0
    for rows in pieces(range(count), exact.shape[-1]):
        # A convolution in NVFP4 has one block to a row, and so fewer rows.
        own = range(rows.start * actual.shape[0] // count, rows.stop * actual.shape[0] // count)
        wanted = dequantize(exact, tensors, rows).reshape(-1)
        error = dequantize(actual, tensors, own).reshape(-1) - wanted
        difference += float(np.square(error, dtype=np.float64).sum())
        norm += float(np.square(wanted, dtype=np.float64).sum())
    return float((difference / norm) ** 0.5) if norm else 0.0

"""The numbers that a stored weight stands for, in float32 on the CPU."""

import numpy as np

from trtq.checkpoint.banks import matrix_of
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.views import WeightView
from trtq.core.dtypes import Array, from_bytes
from trtq.formats import FORMATS
from trtq.formats.stored import Stored


def whole_view(stored: Stored) -> WeightView:
    """The view counts values, however many of them a byte holds."""
    return WeightView.whole(stored.weight, stored.shape)


def read_values(stored: Stored, tensors: Tensors, view: WeightView) -> Array:
    """A part of `whole_view(stored)`, with every scale applied, that of its input too."""
    if (format_ := FORMATS.get(stored.format)) is None:
        return view.read(tensors).astype(np.float32)
    upright = view._replace(transposed=False)
    raw = upright.in_blocks(stored.weight, format_.codes_a_byte).read(tensors).view(np.uint8)
    values = from_bytes(raw, format_.codes, (len(view.rows), -1)).astype(np.float32)
    if stored.scales and stored.block:
        high, wide = stored.block
        scales = tensors.array(stored.scales).reshape(-(-stored.shape[0] // high), -1)
        scales = format_.scale_values(scales[np.array(view.rows) // high])
        values *= np.repeat(scales, wide, 1)[:, view.columns.start : view.columns.stop]
    values *= np.float32(stored.weight_scale)
    if stored.pre_scale:
        inputs = tensors.array(stored.pre_scale).reshape(-1).astype(np.float32)
        values *= inputs[view.columns.start : view.columns.stop]
    return values.T if view.transposed else values


def read_expert(bank: Stored, tensors: Tensors, expert: int) -> Array:
    """One expert's [outputs, inputs], from a module that holds them all, with its scales."""
    codes = matrix_of(bank.weight, expert, bank.transposed, tensors)
    if (format_ := FORMATS.get(bank.format)) is None:
        return codes.astype(np.float32)
    values = from_bytes(codes.view(np.uint8), format_.codes, bank.shape[1:]).astype(np.float32)
    if bank.scales and bank.block:
        scales = format_.scale_values(matrix_of(bank.scales, expert, bank.transposed, tensors))
        each = scales.repeat(bank.block[0], 0).repeat(bank.block[1], 1)
        values *= each[: values.shape[0], : values.shape[1]]
    return values * np.float32(bank.global_scales(expert)[0])


def relative_error(actual: Stored, exact: Stored, tensors: Tensors) -> float:
    """The L2 norm of the difference of two weights, over that of the second."""
    count, difference, norm = exact.shape[0], 0.0, 0.0
    for piece in whole_view(exact).pieces():
        # A convolution in NVFP4 has one block to a row, and so fewer rows.
        start, stop = (
            row * actual.shape[0] // count for row in (piece.rows.start, piece.rows.stop)
        )
        same = whole_view(actual)._replace(rows=range(start, stop))
        wanted = read_values(exact, tensors, piece).reshape(-1)
        error = read_values(actual, tensors, same).reshape(-1) - wanted
        difference += float(np.square(error, dtype=np.float64).sum())
        norm += float(np.square(wanted, dtype=np.float64).sum())
    return float((difference / norm) ** 0.5) if norm else 0.0

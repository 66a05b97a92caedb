"""FP8 (E4M3), with a scale for the whole weight, for each row, or for each 2-D block."""

import math

import numpy as np

from trtq.core.dtypes import DTYPES, EXPONENTS, UNQUANTIZED, Array, as_floats
from trtq.formats.interface import Encoder, Value, WritableFormat
from trtq.formats.stored import ModuleReader, Stored

FP8_MAX = 448.0
_SCALE_TYPES = (None, *UNQUANTIZED)  # a missing scale is reported when the module is read
_MX_BLOCK = 32


def to_fp8(values: Array, scales: Array | float) -> Array:
    return np.clip(values / scales, -FP8_MAX, FP8_MAX).astype(DTYPES["fp8"].numpy)


def row_scales(values: Array) -> Array:
    """The result is [rows, 1]."""
    return np.maximum(
        np.abs(values).max(1, keepdims=True) / np.float32(FP8_MAX), np.float32(2.0**-126)
    )


def dequantize(codes: Value, scale: Value, dtype: str) -> Value:
    """Record the node for one scale, or one a row. Scales stay float32 whatever `dtype` is."""
    per_row = {"axis": 0} if scale.shape else {}
    return codes.op("DequantizeLinear", scale, output_dtype=DTYPES[dtype].onnx, **per_row)


class Fp8(WritableFormat):
    name, codes, scales, block = "fp8", "fp8", "float32", None

    def recognizes(self, module: ModuleReader) -> bool:
        if module.weight.dtype != "fp8":
            return False
        if module.scale and module.scale.dtype in EXPONENTS:  # MXFP8 has one to every 32 values
            return math.prod(module.scale.shape) * _MX_BLOCK < math.prod(module.weight.shape)
        return module.scale_type in _SCALE_TYPES

    def read(self, module: ModuleReader) -> Stored:
        rows, columns = module.weight.shape
        weight_scale, scales, block = 1.0, None, None
        if module.scale is None:
            module.missing("weight_scale")
        elif math.prod(module.scale.shape) == 1:
            weight_scale = module.value()
        else:
            scales, block = module.scale_name, _block(module, module.scale.shape)
        input_scale = module.value() if module.take("input_scale", "activation_scale") else None
        module.take_pre_scale(columns)
        return module.stored(self.name, (rows, columns), weight_scale, input_scale, scales, block)

    def unpack(
        self, codes: Value, scales: Value | None, scale: Value
    ) -> tuple[Value, Value | None]:
        return dequantize(codes, scale, "float32"), scales

    def scale_values(self, scales: Array) -> Array:
        return as_floats(scales)

    def why_weight_only(self, sm: int) -> str | None:
        return None

    def encoder(self, columns: int, largest: float) -> Encoder:
        def encode(values: Array) -> tuple[Array, Array]:
            scales = row_scales(values)
            return to_fp8(values, scales), scales

        return Encoder(columns, 1.0, encode)


def _block(module: ModuleReader, scales: tuple[int, ...]) -> tuple[int, int] | None:
    """The rows and columns that each scale covers, given the shape of the scales."""
    (rows, columns), block = module.weight.shape, module.stated_block
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    if scales in ((rows,), (rows, 1)):
        return 1, columns
    if scales in (grid, (grid[0], 1, grid[1], 1)):
        return block
    module.misshapen(
        f"a weight of {[rows, columns]} needs one scale, one for each row, or {list(grid)} for "
        f"blocks of {list(block)}"
    )
    return None


FORMAT = Fp8()

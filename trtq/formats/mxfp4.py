"""MXFP4: E2M1 codes, and a power of two for every 32 values of a row. It is built weight-only."""

from trtq.core.dtypes import DTYPES, EXPONENTS, Array, as_floats
from trtq.formats.interface import Format, Value
from trtq.formats.stored import ModuleReader, Stored

_BLOCK, _BIAS = 32, 127


class Mxfp4(Format):
    name, codes, scales, block = "mxfp4", "fp4", "uint8", _BLOCK

    def recognizes(self, module: ModuleReader) -> bool:
        return module.weight.dtype == "uint8" and module.scale_type in EXPONENTS

    def read(self, module: ModuleReader) -> Stored:
        shape = module.check_blocks(self.codes_a_byte, _BLOCK)
        return module.stored(self.name, shape, scales=module.scale_name, block=(1, _BLOCK))

    def scale_values(self, scales: Array) -> Array:
        return as_floats(scales)

    def unpack(
        self, codes: Value, scales: Value | None, scale: Value
    ) -> tuple[Value, Value | None]:
        assert scales is not None
        exponents = scales.op("Cast", to=DTYPES["float32"].onnx).op("Sub", scale.like(_BIAS))
        steps = scale.like(2).op("Pow", exponents).op("Mul", scale)
        return codes.op(
            "DequantizeLinear", steps, axis=len(codes.shape) - 1, block_size=_BLOCK
        ), None


FORMAT = Mxfp4()

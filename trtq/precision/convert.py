"""Writing the weights that a plan wants in another format, and measuring what that loses."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtq.checkpoint import numbers
from trtq.checkpoint.stored import Stored
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.dtypes import DTYPES, NVFP4_BLOCK, Array
from trtq.findings import Fault
from trtq.precision.plan import Plan
from trtq.schema import Schema

CONVERTED = "converted.safetensors"


class Conversion(Schema):
    name: str
    stored: str
    built: str
    error: float  # the L2 norm of the change in its weight, over that of the weight


def convert(plan: Plan, tensors: Tensors, out: Path) -> tuple[Plan, Tensors, list[Conversion]]:
    """The plan and the tensors as if the checkpoint had stored every module as planned."""
    pairs, entries = {}, []
    for name, module in plan.modules.items():
        if module.stored and module.weights != module.stored.format:
            new, written = _converted(f"converted.{name}", module.stored, module.weights, tensors)
            pairs[name] = module.stored, new
            entries += written
    if not pairs:
        return plan, tensors, []
    write_tensors(out / CONVERTED, entries)
    tensors = tensors.with_file(out / CONVERTED)
    changed = {name: plan.modules[name]._replace(stored=new) for name, (_, new) in pairs.items()}
    conversions = [
        Conversion(
            name=name,
            stored=old.format,
            built=new.format,
            error=numbers.relative_error(new, old, tensors),
        )
        for name, (old, new) in pairs.items()
    ]
    return replace(plan, modules=plan.modules | changed), tensors, conversions


def _converted(
    name: str, old: Stored, format_: str, tensors: Tensors
) -> tuple[Stored, list[Entry]]:
    rows, columns = old.shape[0], math.prod(old.shape[1:])
    if format_ == "nvfp4" and len(old.shape) == 3:  # its blocks run over channels and taps alike
        rows, columns = rows * columns // NVFP4_BLOCK, NVFP4_BLOCK

    def values() -> Iterator[Array]:
        for some in numbers.pieces(range(old.shape[0]), old.shape[-1]):
            yield numbers.dequantize(old, tensors, some).reshape(-1, columns)

    largest = float(np.max([np.abs(piece).max() for piece in values()]))
    if not math.isfinite(largest):
        raise Fault("scale-invalid", f"{old.weight} holds a value that is not finite.")
    weight, scales = f"{name}.weight", f"{name}.weight_scale"
    new = Stored(format_, (rows, columns), weight, (), 0)
    if format_ == "fp8":
        return new._replace(scales=scales, block=(1, columns)), [
            Entry(
                weight,
                "fp8",
                new.shape,
                lambda: (numbers.to_fp8(v, numbers.row_scales(v)) for v in values()),
            ),
            Entry(scales, "float32", (rows, 1), lambda: map(numbers.row_scales, values())),
        ]
    if format_ == "nvfp4":
        scale = numbers.nvfp4_scale(largest)

        def part(index: int) -> Iterator[Array]:
            return (numbers.to_nvfp4(piece, scale)[index] for piece in values())

        return new._replace(weight_scale=scale, scales=scales, block=(1, NVFP4_BLOCK)), [
            Entry(weight, "uint8", (rows, columns // 2), lambda: part(0)),
            Entry(scales, "fp8", (rows, columns // NVFP4_BLOCK), lambda: part(1)),
        ]
    kind = DTYPES[format_].numpy
    return new, [Entry(weight, format_, new.shape, lambda: (v.astype(kind) for v in values()))]

"""Each module's format and scales, read from its tensors alone."""

import math
from typing import NamedTuple

from trtq.checkpoint.tensors import TensorInfo, Tensors
from trtq.dtypes import NVFP4_BLOCK, UNQUANTIZED
from trtq.findings import Fault, Findings

BUILDABLE = ("fp8", "nvfp4", *UNQUANTIZED)
UNREAD = 1.0  # stands for a scale that is in error, or whose value is not at hand

_WEIGHT_LEAVES = frozenset(("weight", "weight_packed", "qweight"))
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**126  # a normal float32, and so is its reciprocal


class Stored(NamedTuple):
    """A module as the checkpoint holds it. Global scales are multipliers, whatever the producer."""

    format: str
    shape: tuple[int, ...]  # of the weight once unpacked
    weight: str  # tensor name
    parts: tuple[str, ...]  # the names of the weight and all its scales
    size: int  # their bytes
    weight_scale: float = 1.0
    input_scale: float | None = None
    scales: str | None = None  # the tensor with a scale for each block
    block: tuple[int, int] | None = None  # the rows and columns that one of those covers


def read_modules(
    tensors: Tensors, fp8_block: tuple[int, int], findings: Findings
) -> dict[str, Stored]:
    """One entry for each stored weight. A fault in its scales is a finding."""
    by_module: dict[str, dict[str, str]] = {}
    for name in tensors.table:
        module, _, leaf = name.rpartition(".")
        if module in by_module:
            by_module[module][leaf] = name
        else:
            by_module[module] = {leaf: name}

    modules = {}
    for module, leaves in by_module.items():
        if not _WEIGHT_LEAVES.isdisjoint(leaves):
            modules[module] = _Reader(tensors, module, leaves, findings).read(fp8_block)
        elif module.endswith(
            ".experts"
        ):  # a bank of experts in one tensor, as transformers 5 has it
            for leaf, name in leaves.items():
                if leaf.endswith("_proj"):
                    modules[name] = _Reader(tensors, name, {"weight": name}, findings).read(
                        fp8_block
                    )
    return modules


def read_scale(tensors: Tensors, name: str) -> float:
    """A tensor that must hold one positive, finite number."""
    info = tensors.table[name]
    if info.dtype not in UNQUANTIZED or (info.shape and math.prod(info.shape) != 1):
        raise Fault("scale-shape", f"{name} is {describe(info)}, but must be one float.")
    if tensors.folder is None:
        return UNREAD
    value = tensors.scalar(name)
    if not _SMALLEST_SCALE <= value <= _LARGEST_SCALE:
        raise Fault(
            "scale-invalid", f"{name} is {value:g}, but a scale must be positive and finite."
        )
    return value


def describe(info: TensorInfo) -> str:
    return f"{info.dtype} {list(info.shape)}"


class _Reader:
    __slots__ = ("findings", "leaves", "module", "parts", "size", "tensors")

    def __init__(
        self, tensors: Tensors, module: str, leaves: dict[str, str], findings: Findings
    ) -> None:
        self.tensors, self.module, self.leaves, self.findings = tensors, module, leaves, findings
        self.parts: list[str] = []
        self.size = 0

    def take(self, *leaves: str) -> TensorInfo | None:
        """Claim the first of these tensors that the module has."""
        for leaf in leaves:
            if leaf in self.leaves:
                self.parts.append(self.leaves[leaf])
                info = self.tensors.table[self.parts[-1]]
                self.size += info.size
                return info
        return None

    def value(self) -> float:
        """The number in the tensor that was claimed last."""
        try:
            return read_scale(self.tensors, self.parts[-1])
        except Fault as fault:
            self.findings.add(fault.finding.code, fault.finding.message)
            return UNREAD

    def global_scale(self, direct: str, reciprocal: str) -> float | None:
        if self.take(direct):
            return self.value()
        return 1 / self.value() if self.take(reciprocal) else None

    def missing(self, leaf: str) -> float:
        self.findings.add("scale-missing", f"{self.module}.{leaf} is missing.")
        return UNREAD

    def stored(
        self,
        format_: str,
        shape: tuple[int, ...],
        weight_scale: float = 1.0,
        input_scale: float | None = None,
        scales: str | None = None,
        block: tuple[int, int] | None = None,
    ) -> Stored:
        names = (self.parts[0], tuple(self.parts))
        return Stored(format_, shape, *names, self.size, weight_scale, input_scale, scales, block)

    def read(self, fp8_block: tuple[int, int]) -> Stored:
        weight = self.take("weight", "weight_packed", "qweight")
        assert weight is not None
        if weight.dtype in UNQUANTIZED:
            return self.stored(weight.dtype, weight.shape)
        scale = self.take("weight_scale", "weight_scale_inv", "scales", "scale")
        scale_type = scale.dtype if scale else None
        if len(weight.shape) == 2:
            if weight.dtype == "fp8" and scale_type in (None, *UNQUANTIZED):
                return self.fp8(weight, scale, fp8_block)
            marked = "weight_scale_2" in self.leaves or "weight_global_scale" in self.leaves
            if weight.dtype == "uint8" and (scale_type == "fp8" or (marked and not scale)):
                return self.nvfp4(weight, scale)
        format_ = self.other_format(weight, scale_type)
        self.parts, self.size = self.parts[:1], weight.size
        for leaf in sorted(self.leaves.keys() - _WEIGHT_LEAVES - {"bias"}):
            self.take(leaf)
        return self.stored(format_, weight.shape)

    def fp8(self, weight: TensorInfo, scale: TensorInfo | None, block: tuple[int, int]) -> Stored:
        rows, columns = weight.shape
        weight_scale, scales, covers = 1.0, None, None
        if scale is None:
            self.missing("weight_scale")
        elif math.prod(scale.shape) == 1:
            weight_scale = self.value()
        else:
            scales = self.parts[-1]
            grid = (-(-rows // block[0]), -(-columns // block[1]))
            if scale.shape in ((rows,), (rows, 1)):
                covers = (1, columns)
            elif scale.shape in (grid, (grid[0], 1, grid[1], 1)):
                covers = block
            else:
                self.findings.add(
                    "scale-shape",
                    f"{scales} is {list(scale.shape)}, but a weight of {[rows, columns]} needs one "
                    f"scale, one for each row, or {list(grid)} for blocks of {list(block)}.",
                )
        input_scale = self.value() if self.take("input_scale", "activation_scale") else None
        return self.stored("fp8", weight.shape, weight_scale, input_scale, scales, covers)

    def nvfp4(self, weight: TensorInfo, scale: TensorInfo | None) -> Stored:
        rows, columns = weight.shape[0], weight.shape[1] * 2
        scales = self.parts[-1] if scale else None
        if scale is None:
            self.missing("weight_scale")
        elif scale.shape != (rows, columns / NVFP4_BLOCK):
            self.findings.add(
                "scale-shape",
                f"{scales} is {list(scale.shape)}, but a weight of {[rows, columns]} (packed as "
                f"{list(weight.shape)}) needs {[rows, -(-columns // NVFP4_BLOCK)]}.",
            )
        weight_scale = self.global_scale("weight_scale_2", "weight_global_scale") or self.missing(
            "weight_scale_2" if "weight" in self.leaves else "weight_global_scale"
        )
        input_scale = self.global_scale("input_scale", "input_global_scale")
        shape, block = (rows, columns), (1, NVFP4_BLOCK)
        return self.stored("nvfp4", shape, weight_scale, input_scale, scales, block)

    def other_format(self, weight: TensorInfo, scale_type: str | None) -> str:
        """Name a format that trtq cannot build."""
        if "qweight" in self.leaves:
            return "gptq" if "g_idx" in self.leaves else "awq"
        if "SCB" in self.leaves or f"{self.module}.weight.absmax" in self.tensors.table:
            return "bitsandbytes"
        if weight.dtype == "uint32":
            return "mlx"
        if scale_type in ("uint8", "e8m0"):
            return "mxfp8" if weight.dtype == "fp8" else "mxfp4"
        if len(weight.shape) != 2:
            return f"{weight.dtype} with {len(weight.shape)} axes"
        return "int4" if weight.dtype in ("uint8", "int32") else weight.dtype

"""Each module's format and scales, read from its tensors alone."""

import functools
import math

from trtq.checkpoint.tensors import Tensors
from trtq.core.dtypes import UNQUANTIZED
from trtq.core.findings import Fault, Findings
from trtq.formats import FORMATS
from trtq.formats.stored import UNREAD, WEIGHT_LEAVES, ModuleReader, ReadContext, Stored

_WEIGHT_LEAVES = frozenset(WEIGHT_LEAVES)
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**126  # a normal float32, and so is its reciprocal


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

    context = ReadContext(
        tensors.table, functools.partial(read_scale, tensors), fp8_block, findings
    )
    modules = {}
    for module, leaves in by_module.items():
        if not _WEIGHT_LEAVES.isdisjoint(leaves):
            modules[module] = _read(ModuleReader(context, module, leaves), tensors)
        elif module.endswith(".experts"):  # transformers 5 keeps all of them in one tensor
            for leaf, name in leaves.items():
                if leaf.endswith("_proj"):
                    modules[name] = _read(ModuleReader(context, name, {"weight": name}), tensors)
    return modules


def _read(module: ModuleReader, tensors: Tensors) -> Stored:
    weight = module.weight
    if weight.dtype in UNQUANTIZED:
        return module.stored(weight.dtype, weight.shape)
    if len(weight.shape) == 2:
        for format_ in FORMATS.values():
            if format_.recognizes(module):
                return format_.read(module)
    module.take_all()
    return module.stored(_other_format(module, tensors), weight.shape)


def _other_format(module: ModuleReader, tensors: Tensors) -> str:
    """The name of a layout that has no `Format`."""
    weight, leaves = module.weight, module.leaves
    if "qweight" in leaves:
        return "gptq" if "g_idx" in leaves else "awq"
    if "SCB" in leaves or f"{module.name}.weight.absmax" in tensors.table:
        return "bitsandbytes"
    if weight.dtype == "uint32":
        return "mlx"
    if module.scale_type in ("uint8", "e8m0"):
        return "mxfp8" if weight.dtype == "fp8" else "mxfp4"
    if len(weight.shape) != 2:
        return f"{weight.dtype} with {len(weight.shape)} axes"
    return "int4" if weight.dtype in ("uint8", "int32") else weight.dtype


def read_scale(tensors: Tensors, name: str) -> float:
    """A tensor that must hold one positive, finite number."""
    info = tensors.table[name]
    if info.dtype not in UNQUANTIZED or (info.shape and math.prod(info.shape) != 1):
        raise Fault("scale-shape", f"{name} is {info}, but must be one float.")
    if tensors.folder is None:
        return UNREAD
    value = tensors.scalar(name)
    if not _SMALLEST_SCALE <= value <= _LARGEST_SCALE:
        raise Fault(
            "scale-invalid", f"{name} is {value:g}, but a scale must be positive and finite."
        )
    return value

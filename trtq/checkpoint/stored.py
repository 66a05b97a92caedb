"""Each module's format and scales, read from its tensors alone."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from trtq.checkpoint.banks import banks_among, upright
from trtq.checkpoint.interleaved import block_rows
from trtq.checkpoint.tensors import Tensors
from trtq.core.declarations import Declared
from trtq.core.dtypes import EXPONENTS, UNQUANTIZED, as_floats
from trtq.core.findings import Fault, Findings
from trtq.formats import FORMATS
from trtq.formats.nvfp4 import NVFP4_BLOCK, W4A8
from trtq.formats.stored import (
    SCALE_LEAVES,
    UNREAD,
    WEIGHT_LEAVES,
    ModuleReader,
    ReadContext,
    Stored,
)

_WEIGHT_LEAVES = frozenset(WEIGHT_LEAVES)
_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**126  # a normal float32, and so is its reciprocal


def read_modules(
    tensors: Tensors,
    fp8_block: tuple[int, int],
    findings: Findings,
    named: Collection[str] = (),
    declared: Mapping[str, Declared] = {},
) -> dict[str, Stored]:
    """One entry for each stored weight. A fault in its scales is a finding.

    `named` are the formats that the configs name. `declared` says which banks are transposed.
    """
    by_module: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors.table:
        module, _, leaf = name.rpartition(".")
        by_module[module][leaf] = name
    context = ReadContext(
        tensors.table, functools.partial(read_scale, tensors), fp8_block, findings
    )
    modules = {}
    for module, leaves in by_module.items():
        if not _WEIGHT_LEAVES.isdisjoint(leaves):
            here = context
            if group := tensors.interleaved.get(module):
                here = context._replace(stated_block=(block_rows(group), fp8_block[1]))
            modules[module] = _read(ModuleReader(here, module, leaves), tensors, named)
        elif module.endswith(".experts"):
            for bank, own in banks_among(leaves).items():
                name = f"{module}.{bank}"
                transposed = name in declared and declared[name].transposed
                modules[name] = _read_bank(context, name, own, transposed, tensors, named)
    return modules


def _read_bank(
    context: ReadContext,
    name: str,
    leaves: dict[str, str],
    transposed: bool,
    tensors: Tensors,
    named: Collection[str],
) -> Stored:
    """A format reads one expert's part as a module. A global scale is shared, or each one's own."""
    weight = tensors.table[leaves["weight"]]
    if len(weight.shape) < 3 or not weight.shape[0]:
        return _read(ModuleReader(context, name, leaves), tensors, named)
    count, headers, has_own = weight.shape[0], {}, False
    transposed &= len(weight.shape) == 3  # blocks always lie along a row
    for tensor in leaves.values():
        headers[tensor] = info = tensors.table[tensor]
        if info.shape[:1] == (count,):
            headers[tensor] = info._replace(shape=upright(info.shape, transposed)[1:])
            has_own |= math.prod(info.shape) == count
        elif math.prod(info.shape) != 1:
            context.findings.add(
                "scale-shape", f"{tensor} is {info}, but {name} has {count} experts."
            )

    def read(expert: int) -> Stored:
        scale = functools.partial(read_scale, tensors, expert=expert, experts=count)
        own = context._replace(headers=headers, read_scale=scale)
        return _read(ModuleReader(own, name, leaves), tensors, named)

    each = [read(0)]
    while has_own and len(each) < count and not context.findings.failed:
        each.append(read(len(each)))
    scales = tuple((one.weight_scale, one.input_scale) for one in each if len(each) == count)
    shape = count, *each[0].shape
    return each[0]._replace(shape=shape, transposed=transposed, by_expert=scales)


def _read(module: ModuleReader, tensors: Tensors, named: Collection[str]) -> Stored:
    weight = module.weight
    if weight.dtype in UNQUANTIZED:
        return module.stored(weight.dtype, weight.shape)
    relative = None
    if len(weight.shape) == 2 and not (relative := _relative_of_nvfp4(module, named)):
        for format_ in FORMATS.values():
            if format_.recognizes(module):
                return format_.read(module)
    module.take_all()
    return module.stored(relative or _other_format(module, tensors), weight.shape)


def _relative_of_nvfp4(module: ModuleReader, named: Collection[str]) -> str | None:
    """The name of a layout that would pass for a damaged NVFP4."""
    if "svdquant_lora_a" in module.leaves:
        return "nvfp4_svd"
    # Only a config tells its blocks of 32 from scales that are half as wide as they should be.
    if W4A8 in named and module.scale and module.scale.dtype == "fp8":
        rows, pairs = module.weight.shape
        return W4A8 if module.scale.shape != (rows, 2 * pairs / NVFP4_BLOCK) else None
    return None


def _other_format(module: ModuleReader, tensors: Tensors) -> str:
    """The name of a layout that has no `Format`."""
    weight, leaves = module.weight, module.leaves
    if "qweight" in leaves:
        return "gptq" if "g_idx" in leaves else "awq"
    if "SCB" in leaves or f"{module.name}.weight.absmax" in tensors.table:
        return "bitsandbytes"
    if weight.dtype == "uint32":
        return "mlx"
    if module.scale_type in EXPONENTS:
        return "mxfp8" if weight.dtype == "fp8" else f"{weight.dtype} with exponents for scales"
    if len(weight.shape) != 2:
        return f"{weight.dtype} with {len(weight.shape)} axes"
    return "int4" if weight.dtype in ("uint8", "int32") else weight.dtype


def read_scale(tensors: Tensors, name: str, expert: int = 0, experts: int = 1) -> float:
    """The tensor must hold one positive, finite number, or one for each of the `experts`."""
    info = tensors.table[name]
    is_exponent = info.dtype in EXPONENTS and name.rpartition(".")[2] in SCALE_LEAVES
    is_number = is_exponent or info.dtype in UNQUANTIZED
    count = math.prod(info.shape)
    if not is_number or count not in (1, experts):
        raise Fault("scale-shape", f"{name} is {info}, but must be one float.")
    if tensors.folder is None:
        return UNREAD
    if is_exponent or count > 1:
        value = float(as_floats(tensors.array(name)).flat[expert % count])
    else:
        value = tensors.scalar(name)
    if not _MIN_SCALE <= value <= _MAX_SCALE:
        raise Fault(
            "scale-invalid", f"{name} is {value:g}, but a scale must be positive and finite."
        )
    return value

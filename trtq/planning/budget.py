"""Sizes in bits a weight, and the choices that a search has within one."""

import fnmatch
import functools
import math
from collections.abc import Collection, Iterable

from trtq.checkpoint.dialects.modelopt import ALGORITHMS
from trtq.core.declarations import Declared, Inventory
from trtq.core.findings import Findings
from trtq.core.gpus import Gpu
from trtq.formats import FORMATS
from trtq.planning.backend import PlanningBackend
from trtq.planning.modules import LINEAR_KINDS, predicted_size
from trtq.planning.plan import ModulePlan, SearchGroup, Space

LEFT_ALONE = (
    *("*lm_head", "*.linear_attn.in_proj_[ab]", "*.linear_attn.in_proj_ba"),  # as ModelOpt does
    "*.kv_b_proj",  # latent attention never runs it as a GEMM
    "*.indexer.*",  # as in NVIDIA's releases. It has no gradient that a search could use.
)
NO_FORMAT = "unquantized"
# Servers run each of these as one GEMM, which has one format.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
)
_SLACK = 0.05  # bits. `bits: 4.5` means all NVFP4, though each module also has global scales.


def unit_of(name: str, module: Declared) -> str:
    """What is quantized as one: a module, or all the routed experts of a layer."""
    return module.group or name


@functools.cache
def _counts(kind: str, role: str) -> bool:
    is_left_alone = any(fnmatch.fnmatchcase(f".{role}", glob) for glob in LEFT_ALONE)
    return kind in LINEAR_KINDS and kind != "head" and not is_left_alone


def stored_bits(modules: Iterable[ModulePlan]) -> float:
    """Average the bits a weight over the modules that can be quantized, with their scales."""
    counted = [m for m in modules if not m.left_out and _counts(m.kind, m.declared.role)]
    size = sum(module.stored.size for module in counted if module.stored)
    return 8 * size / sum(math.prod(module.declared.shape) for module in counted)


def formats_for(backend: PlanningBackend, gpu: Gpu) -> list[str]:
    """List the formats that a search may choose for this target, the smallest first."""
    nvfp4 = FORMATS["nvfp4"]
    if backend.why_unsupported(gpu, [nvfp4]):
        return ["fp8"]
    return ["w4a16_nvfp4" if nvfp4.why_weight_only(gpu.sm) else "nvfp4", "fp8"]


def _fused_with(unit: str) -> str:
    parent, _, leaf = unit.rpartition(".")
    return next((f"{parent}.{leaves[0]}" for leaves in _FUSED if leaf in leaves), unit)


def _size(format_: str, module: Declared, dtype: str) -> int | None:
    """The size is None if the module cannot have that format."""
    if (formats := ALGORITHMS.get(format_)) is None:
        return predicted_size(dtype, module.shape, False)
    if module.shape[-1] % (FORMATS[formats.weights].block or 1):
        return None
    return predicted_size(formats.weights, module.shape, formats.activations is not None)


def search_space(
    inventory: Inventory,
    free: Collection[str],
    candidates: list[str],
    dtype: str,
    bits: float,
    findings: Findings,
) -> Space:
    """`free` are the units that nothing excludes. What is fused with another is left out too."""
    members: dict[str, list[tuple[str, Declared]]] = {}
    for name, module in inventory.modules.items():
        if _counts(module.kind, module.role):
            unit = unit_of(name, module)
            members.setdefault(_fused_with(unit), []).append((unit, module))
    groups, weights, fixed = [], 0, 0
    for held in members.values():
        units = list(dict.fromkeys(unit for unit, _ in held))
        each = {f: [_size(f, m, dtype) for _, m in held] for f in (*candidates, NO_FORMAT)}
        sizes = {f: sum(filter(None, found)) for f, found in each.items() if all(found)}
        weights += sum(math.prod(module.shape) for _, module in held)
        if all(unit in free for unit in units):
            groups.append(SearchGroup(units, sizes))
        else:
            fixed += sizes[NO_FORMAT]
    space = Space(groups, weights, fixed, int(bits * weights / 8) - fixed)
    if bits + _SLACK < (min_bits := space.bits(space.smallest)):
        with_excluded = ", with the excluded modules" if fixed else ""
        findings.add(
            "bits-unreachable",
            f"quantize.bits is {bits:g}, and the least for this model is {min_bits:.2f}: this "
            f"target's smallest format is {candidates[0]}{with_excluded}.",
        )
    return space._replace(budget=max(space.budget, space.smallest))


def stand_in(space: Space, findings: Findings) -> dict[str, str]:
    """Formats that fill the budget as a search would, so that a plan can give the memory."""
    chosen: dict[str, str] = {}
    left = space.budget - space.smallest
    ladders = [list(group.sizes.items()) for group in space.groups]
    for _ in range(max(map(len, ladders), default=0)):
        for ladder in ladders:
            if len(ladder) > 1 and (more := ladder[1][1] - ladder[0][1]) <= left:
                left -= more
                del ladder[0]
    for group, ((format_, _), *_) in zip(space.groups, ladders, strict=True):
        if format_ != NO_FORMAT:
            chosen |= dict.fromkeys(group.units, format_)
    findings.add(
        "formats-unsearched",
        "The search chooses each module's format during the build. Those in this plan only "
        "stand in for its choice, and have the same size.",
    )
    return chosen

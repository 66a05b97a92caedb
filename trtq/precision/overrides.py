"""Modules that are built in another format than they are stored in."""

import fnmatch
import math
from collections.abc import Mapping

from trtq.checkpoint.stored import BUILDABLE
from trtq.dtypes import NVFP4_BLOCK, UNQUANTIZED, byte_size
from trtq.findings import Findings
from trtq.gpus import FP4_SM, Target
from trtq.precision.inventory import Inventory
from trtq.precision.plan import ModulePlan
from trtq.text import brief

_CONVERTIBLE = ("conv", "latent", "linear", "absorbed", "head")


def apply_overrides(
    modules: dict[str, ModulePlan],
    overrides: Mapping[str, str],
    inventory: Inventory | None,
    target: Target,
    dtype: str,
    findings: Findings,
) -> None:
    """Where several globs match a module, the last one decides."""
    wanted: dict[str, tuple[str, str]] = {}
    if target.has_plugins and target.gpu.sm < FP4_SM:
        reason = f"no plugin reads it, and sm_{target.gpu.sm} has no FP4"
        for module in modules.values():
            if module.kind == "absorbed" and module.weights == "nvfp4":
                wanted[module.name] = "unquantized", reason
    for glob, format_ in overrides.items():
        matched = [name for name in fnmatch.filter(modules, glob) if not modules[name].left_out]
        if modules and not matched:
            findings.add(
                "pattern-unmatched", f"{brief(glob)} in precision.overrides matches nothing."
            )
        wanted |= dict.fromkeys(matched, (format_, f"`{glob}` in precision.overrides"))

    for name, (format_, why) in wanted.items():
        module = modules[name]
        if format_ == ("unquantized" if module.weights in UNQUANTIZED else module.weights):
            continue
        declared = inventory.modules.get(name) if inventory else None
        if obstacle := _obstacle(module, format_, declared and declared.shape):
            findings.add("override-unsupported", f"{name} cannot become {format_}: {obstacle}.")
            continue
        assert declared is not None
        weights, count = dtype if format_ == "unquantized" else format_, math.prod(declared.shape)
        sizes = {"fp8": count + 4 * declared.shape[0], "nvfp4": count // 2 + count // NVFP4_BLOCK}
        size = sizes.get(weights) or byte_size(dtype, [count])
        modules[name] = module.converted(weights, dtype, size, why)


def _obstacle(module: ModulePlan, format_: str, shape: tuple[int, ...] | None) -> str | None:
    if shape is None or module.weights not in BUILDABLE:
        return "trtq cannot build it"
    if module.kind not in _CONVERTIBLE:
        return f"only convolutions and linear modules are converted, and its kind is {module.kind}"
    if format_ != "nvfp4":
        return None
    if module.kind == "absorbed":
        return "attention reads it in parts"
    if module.kind == "conv":
        whole = NVFP4_BLOCK % shape[-1] == 0 and math.prod(shape) % NVFP4_BLOCK == 0
    else:
        whole = shape[-1] % NVFP4_BLOCK == 0
    return None if whole else f"{list(shape)} does not divide into blocks of {NVFP4_BLOCK}"

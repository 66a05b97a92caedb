"""The KV cache's type and scales."""

import math

from trtq.checkpoint.scheme import Scheme
from trtq.checkpoint.stored import read_scale
from trtq.checkpoint.tensors import Tensors
from trtq.core.declarations import Cache, Inventory
from trtq.core.dtypes import UNQUANTIZED
from trtq.core.findings import Findings
from trtq.formats.stored import UNREAD
from trtq.planning.plan import KvPlan


def scale_names(attention: str, part: str) -> tuple[str, ...]:
    """Where producers store the scale of an attention module's `k` or `v`."""
    return (
        f"{attention}.{part}_proj.{part}_scale",
        f"{attention}.{part}_scale",
        f"{attention}.qkv_proj.{part}_scale",
        f"{attention}.attn.{part}_scale",
        f"{attention}.{part}_proj.output_scale",
        f"{attention}.kv_scale",
    )


def offset_names(attention: str, part: str) -> tuple[str, ...]:
    """Where an affine cache stores what it subtracts before rounding, and adds back after."""
    return f"{attention}.{part}_proj.{part}_bias", f"{attention}.{part}_zero_point"


def _why_not_plain(
    caches: list[Cache], scales: dict[tuple[str, str], str], tensors: Tensors
) -> str | None:
    """Why the checkpoint's FP8 cache is not trtq's, which has one scale for K and one for V."""
    for cache in caches:
        for part, (heads, _) in (("k", cache.key), ("v", cache.value)):
            for name in offset_names(cache.name, part):
                if name in tensors.table:
                    return f"{name} is the offset of an affine KV cache"
            scale = scales.get((cache.name, part))
            if scale and 1 < heads == math.prod(tensors.table[scale].shape):
                return f"{scale} has a scale for each head"
    return None


def _latent_scale(cache: Cache, tensors: Tensors) -> float:
    """A norm with tiny weights would leave its latent among FP8's subnormals, at scale 1."""
    info = tensors.table.get(cache.norm or "")
    if not (cache.norm and info and tensors.folder and info.dtype in UNQUANTIZED and info.size):
        return 1.0
    largest = float(abs(tensors.array(cache.norm).astype("float32")).max())
    return 2.0 ** math.ceil(math.log2(largest)) if 2.0**-64 < largest < 1 else 1.0


def plan_kv_cache(
    wanted: str,
    dtype: str,
    scheme: Scheme | None,
    inventory: Inventory | None,
    tensors: Tensors | None,
    findings: Findings,
) -> KvPlan:
    table = tensors.table if tensors else {}
    caches = inventory.caches if inventory else []
    found = {
        (cache.name, part): name
        for cache in caches
        for part in "kv"
        for name in reversed(scale_names(cache.name, part))
        if name in table
    }
    has_scales = bool(found) if inventory else any(name.endswith(".k_scale") for name in table)
    declared = scheme.kv_cache if scheme else None

    if wanted == "unquantized":
        return KvPlan(dtype, "precision.kv_cache is unquantized", {})
    if declared not in (None, "fp8") and scheme:
        # Scales that were calibrated for another format would be wrong for FP8.
        found = {}
        if wanted == "auto":
            findings.add(
                "option-unsupported",
                f"{scheme.file} asks for a KV cache in {declared}; trtq has fp8 and unquantized. "
                "Set precision.kv_cache to one of those.",
            )
            return KvPlan(dtype, f"{scheme.file} asks for {declared}", {})
    if wanted == "fp8":
        reason = "precision.kv_cache is fp8"
    elif declared and scheme:
        reason = f"{scheme.file} asks for it"
    elif has_scales:
        reason = "the checkpoint stores KV scales"
    else:
        return KvPlan(dtype, "the checkpoint does not quantize it", {})
    if tensors is None:
        return KvPlan("fp8", reason, {})
    if declared in (None, "fp8") and (why := _why_not_plain(caches, found, tensors)):
        findings.add(
            "option-unsupported",
            f"{why}. trtq does not implement that. It builds with precision.kv_cache: unquantized.",
        )
        return KvPlan("fp8", reason, {})

    def scale(cache: Cache, part: str) -> float:
        name = found.get((cache.name, part))
        with findings.catching():
            value = read_scale(tensors, name) if name else 1.0
            # A producer calibrates on expanded keys and values, which says nothing of the latent.
            if cache.latent:
                return max(value, 1.0) if part == "k" else _latent_scale(cache, tensors)
            return value
        return UNREAD

    attending = [cache for cache in caches if not cache.index_heads]
    unscaled = [
        cache.name
        for cache in attending
        if any((cache.name, part) not in found for part in ("k" if cache.latent else "kv"))
    ]
    scales = {cache.name: (scale(cache, "k"), scale(cache, "v")) for cache in caches}
    if unscaled and found:
        findings.add(
            "kv-scales-partial",
            f"The KV cache is FP8, and {len(unscaled)} of {len(attending)} attention layers, such "
            f"as {unscaled[0]}, lack a scale for it that the others have.",
        )
    elif unscaled:
        is_any_small = any(cache.latent and scales[cache.name][1] < 1 for cache in caches)
        smaller = ", or less for a latent whose norm makes it small" if is_any_small else ""
        findings.add(
            "kv-scales-missing",
            f"The KV cache is FP8, and the checkpoint stores no scale for it, so each layer gets "
            f"scale 1.0{smaller}.",
        )
    return KvPlan("fp8", reason, scales)

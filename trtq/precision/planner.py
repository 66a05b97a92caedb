"""Checkpoint + declarations + build config -> plan. A pure function that reads headers only."""

import functools
from collections import Counter
from collections.abc import Iterable

from trtq.checkpoint.dialects import modelopt
from trtq.checkpoint.folder import Checkpoint
from trtq.checkpoint.scheme import Matcher, Scheme, find_root, summarize
from trtq.checkpoint.stored import BUILDABLE, Stored, read_modules
from trtq.config import BuildConfig
from trtq.dtypes import DTYPES, UNQUANTIZED, byte_size
from trtq.findings import Fault, Findings
from trtq.gpus import BACKEND_SMS, FP4_SM, FP8_SM, Target
from trtq.precision.coverage import check_coverage
from trtq.precision.fit import fit
from trtq.precision.inventory import Inventory
from trtq.precision.kv_cache import plan_kv_cache
from trtq.precision.memory import estimate
from trtq.precision.modules import LINEAR_KINDS, Decider, guess_kind
from trtq.precision.overrides import apply_overrides
from trtq.precision.parallel import Splitter
from trtq.precision.plan import LeftOut, ModulePlan, Plan
from trtq.precision.reconcile import reconcile
from trtq.precision.tensorrt_llm import Model, choose_route
from trtq.text import brief

_PARTS = {"expert": "experts", "embedding": "embeddings", "head": "embeddings"}


def make_plan(
    checkpoint: Checkpoint, inventory: Inventory | None, config: BuildConfig, target: Target
) -> Plan:
    """`inventory` is None where the architecture is not known or not supported."""
    findings = Findings()
    findings.extend(checkpoint.findings)
    for finding in inventory.findings if inventory else ():
        findings.add(finding.code, finding.message)
    tensors = checkpoint.tensors
    block = next((scheme.fp8_block for scheme in checkpoint.schemes), Scheme.fp8_block)
    stored = read_modules(tensors, block, findings) if tensors else None
    left_out = []
    if tensors and stored is not None and inventory:
        left_out = check_coverage(tensors, stored, inventory, findings)
    dtype = _dtype(config, checkpoint, stored)

    schemes = checkpoint.schemes
    if section := config.quantize:
        if schemes or any(module.format not in UNQUANTIZED for module in (stored or {}).values()):
            findings.add("already-quantized", f"{config.name} is quantized already.")
        elif inventory:  # plan the checkpoint that the `quantize` stage will write
            schemes = [modelopt.intended(section.format, section.kv_cache, section.exclude)]
            stored = None

    decide = functools.partial(
        _decide, checkpoint, inventory, stored, left_out, config, target, dtype
    )
    try:
        scheme, modules = decide(schemes, findings)
    except Fault as fault:  # a pattern that cannot be run explains nothing, but the tensors stand
        findings.add(fault.finding.code, fault.finding.message)
        scheme, modules = decide([], Findings())
    apply_overrides(modules, config.precision.overrides, inventory, target, dtype, findings)
    kv_cache = plan_kv_cache(
        config.precision.kv_cache, dtype, scheme, inventory, tensors if stored else None, findings
    )
    route = None
    if target.is_tensorrt_llm and inventory and checkpoint.config and not findings.failed:
        dynamic = bool(scheme and scheme.default and scheme.default.dynamic)
        model = Model(checkpoint.config, inventory, modules, kv_cache, dtype, dynamic)
        route, modules = choose_route(model, config, target, findings)
    used = [module for module in modules.values() if not module.left_out]
    formats = {module.weights for module in used}.difference(UNQUANTIZED)
    if scheme and not stored:
        formats = formats or scheme.formats
    memory = estimate(
        _sizes(used, checkpoint, inventory, config.precision.dtype, dtype),
        sum(part.size for part in left_out),
        inventory,
        kv_cache.dtype,
        config.limits,
        FP8_SM if formats or kv_cache.dtype == "fp8" else 0,
    )

    _check_formats(scheme, formats, target, kv_cache.dtype, findings)
    _check_context(config, inventory, findings)
    if inventory:
        _check_banks(inventory, modules, dtype, findings)
    family = (checkpoint.config or {}).get("model_type")
    parts = modules, kv_cache.dtype, config.limits
    splitter = (lambda: Splitter(checkpoint.config or {}, inventory, *parts)) if inventory else None
    # TensorRT-LLM would refuse what these settings make.
    suggests = not (config.precision.overrides or config.precision.activations != "auto")
    memory = fit(memory, target, str(family), splitter, findings, suggests=suggests)
    if tensors is None:
        source = "its configs" if checkpoint.config else "a quantization config"
        findings.add(
            "weights-absent", f"No weights were read: this plan is predicted from {source}."
        )
    elif tensors.folder is None and formats and stored:
        findings.add("scales-unchecked", "Only headers were fetched, so no scale's value was read.")

    return Plan(
        config.name,
        family if isinstance(family, str) else None,
        inventory.layers if inventory else None,
        "tensors" if tensors else "configs" if checkpoint.config else "quantization config",
        target,
        dtype,
        scheme,
        # Headers alone cannot tell all 4-bit integer layouts apart, and the config can.
        scheme.weights if scheme and formats.difference(BUILDABLE) else summarize(formats),
        modules,
        kv_cache,
        left_out,
        memory,
        findings.sorted(),
        route,
    )


def _decide(
    checkpoint: Checkpoint,
    inventory: Inventory | None,
    stored: dict[str, Stored] | None,
    left_out: list[LeftOut],
    config: BuildConfig,
    target: Target,
    dtype: str,
    schemes: list[Scheme],
    findings: Findings,
) -> tuple[Scheme | None, dict[str, ModulePlan]]:
    declared = inventory.modules if inventory else {}
    kinds = {name: module.kind for name, module in declared.items()}
    for name in (stored or {}).keys() - declared.keys():
        kinds[name] = guess_kind(name, (stored or {})[name].shape)
    root = inventory.root if inventory else find_root(stored or ()) or "model."
    linears = sorted(n for n in kinds if kinds[n] in LINEAR_KINDS) if len(schemes) > 1 else []
    scheme = reconcile(schemes, linears, stored, root, findings)

    weight_only = {}
    if target.gpu.sm < FP4_SM:
        weight_only["nvfp4"] = f"weight-only, because sm_{target.gpu.sm} has no FP4 tensor cores"
    if config.precision.activations == "unquantized":
        weight_only = dict.fromkeys(("fp8", "nvfp4"), "precision.activations is unquantized")
    matcher = Matcher(scheme.rules if scheme else (), root, findings)
    expert_inputs = {"plugin": ("fp8",), "native": ("fp8", "nvfp4")}.get(target.fused_ops, ())
    decider = Decider(scheme, matcher, dtype, weight_only, expert_inputs, findings)
    if stored is None:
        modules = {name: decider.predicted(name, module) for name, module in declared.items()}
    else:
        spare = {name: part.reason for part in left_out for name in part.tensors}
        in_order = [name for name in declared if name in stored]
        in_order += [name for name in stored if name not in declared]
        modules = {
            name: decider.stored(name, kinds[name], stored[name], spare.get(stored[name].weight))
            for name in in_order
        }
    if scheme and modules:
        _report_unmatched(scheme, matcher, checkpoint, inventory, findings)
    return scheme, modules


def _report_unmatched(
    scheme: Scheme,
    matcher: Matcher,
    checkpoint: Checkpoint,
    inventory: Inventory | None,
    findings: Findings,
) -> None:
    if not matcher.unused():
        return
    # An entry may also name a bias, a bare parameter, a parent, or a head that is tied.
    others = {"lm_head", "language_model.lm_head", *(inventory.parameters if inventory else ())}
    tensors = checkpoint.tensors.table if checkpoint.tensors else {}
    others.update(name for name in tensors if ".experts." not in name or name.endswith("_proj"))
    for name in list(others):
        while (name := name.rpartition(".")[0]) and name not in others:
            others.add(name)
    for name in others:
        matcher.match(name)
    for rule in matcher.unused():
        # Without tensors, nothing is known of the parts that a build leaves out.
        unknowable = inventory and not tensors and not _is_in_decoder(rule.pattern, inventory)
        if rule.key == "quantize.exclude":
            findings.add(
                "exclude-unmatched", f"{brief(rule.text)} in quantize.exclude matches no module."
            )
        elif not unknowable:
            findings.add(
                "pattern-unmatched",
                f"{brief(rule.text)} in {scheme.file}'s `{rule.key}` matches nothing.",
            )


def _is_in_decoder(pattern: str, inventory: Inventory) -> bool:
    drafts = (f"layers.{inventory.layers + n}" for n in range(inventory.draft_layers))
    return not any(word in pattern for word in ("mtp", "visual", "vision", "audio", *drafts))


def _dtype(config: BuildConfig, checkpoint: Checkpoint, stored: dict[str, Stored] | None) -> str:
    if config.precision.dtype != "auto":
        return config.precision.dtype
    sizes: Counter[str] = Counter()
    for module in (stored or {}).values():
        if module.format in UNQUANTIZED:
            sizes[module.format] += module.size
    if sizes:
        return sizes.most_common(1)[0][0]
    outer = checkpoint.config or {}
    holders = [holder for holder in (outer.get("text_config"), outer) if isinstance(holder, dict)]
    stated = (holder.get(key) for holder in holders for key in ("dtype", "torch_dtype"))
    return next((str(name) for name in stated if name in UNQUANTIZED), "bfloat16")


def _sizes(
    used: Iterable[ModulePlan],
    checkpoint: Checkpoint,
    inventory: Inventory | None,
    wanted: str,
    dtype: str,
) -> dict[str, int]:
    """The bytes of the weights on the GPU, by part of the model."""
    sizes: Counter[str] = Counter()
    as_stored = 0
    for module in used:
        size = module.size
        as_stored += size
        if wanted != "auto" and module.weights in UNQUANTIZED:
            size = size * DTYPES[dtype].bits // DTYPES[module.weights].bits
        dense = "linear layers" if module.kind in LINEAR_KINDS else "other"
        sizes[_PARTS.get(module.kind, dense)] += size
    if inventory:
        for shape in inventory.parameters.values():
            sizes["other"] += byte_size(dtype, shape)
    elif checkpoint.tensors:
        sizes["other"] += sum(info.size for info in checkpoint.tensors.table.values()) - as_stored
    return {part: size for part, size in sizes.items() if size}


def _check_formats(
    scheme: Scheme | None, formats: set[str], target: Target, kv_dtype: str, findings: Findings
) -> None:
    unbuildable = (scheme.formats if scheme else set()).difference(BUILDABLE)
    if scheme and unbuildable and formats.difference(BUILDABLE):
        findings.add(
            "format-unsupported",
            f"{scheme.file} says {', '.join(sorted(unbuildable))}; "
            "trtq builds FP8, NVFP4 and unquantized weights.",
        )
    sm, backend = target.gpu.sm, target.backend
    if sm not in BACKEND_SMS[backend]:
        supported = ", ".join(f"sm_{n}" for n in BACKEND_SMS[backend])
        other = " The tensorrt backend has it." if sm in BACKEND_SMS["tensorrt"] else ""
        findings.add("target-unsupported", f"{backend} builds for {supported}, not sm_{sm}.{other}")
    elif "nvfp4" in formats and sm < FP4_SM and (backend == "tensorrt-rtx" or sm < FP8_SM):
        findings.add(
            "target-unsupported",
            f"{backend} cannot build NVFP4 for sm_{sm}, even weight-only. It builds for sm_120 and "
            "sm_121; for sm_89 and sm_90, `target.backend: tensorrt` builds it weight-only.",
        )
    elif sm < FP8_SM and ("fp8" in formats or kv_dtype == "fp8"):
        what = "weights" if "fp8" in formats else "KV cache (see precision.kv_cache)"
        findings.add("target-unsupported", f"sm_{sm} has no FP8: FP8 {what} need sm_89 or later.")
    elif "nvfp4" in formats and sm < FP4_SM:
        findings.add(
            "weight-only-on-target",
            f"sm_{sm} has no FP4 tensor cores, so NVFP4 modules are built weight-only.",
        )


def _check_context(config: BuildConfig, inventory: Inventory | None, findings: Findings) -> None:
    trained = inventory.trained_context if inventory else None
    if (
        trained
        and config.limits.max_seq_len > trained
        and "max_seq_len" in config.limits.model_fields_set
    ):
        findings.add(
            "context-beyond-training",
            f"limits.max_seq_len is {config.limits.max_seq_len:,}, but the model is made for "
            f"{trained:,} positions, and its output degrades past them.",
        )


def _check_banks(
    inventory: Inventory, modules: dict[str, ModulePlan], dtype: str, findings: Findings
) -> None:
    """The experts of one projection are stacked into one tensor, so they need one layout."""
    packed = False
    for bank, count in inventory.banks.items():
        before, _, after = bank.partition("{}")
        experts = [modules.get(f"{before}{index}{after}") for index in range(count)]
        layouts = {(e.weights, e.stored and e.stored.block): e for e in experts if e}
        packed = packed or any(
            e.weights != e.activations for e in layouts.values() if e.weights not in UNQUANTIZED
        )
        if len(layouts) > 1 and not findings.has("scale-shape", "scale-missing"):
            one, other, *_ = layouts.values()
            findings.add(
                "experts-mixed",
                f"{one.name} is {one.weights}, and {other.name} is {other.weights} "
                "or has another scale layout.",
            )
    if packed:
        findings.add(
            "unquantized-math",
            f"Routed experts stay packed in GPU memory and compute in {dtype}, "
            "with unquantized activations.",
        )

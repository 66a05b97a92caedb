"""What the `quantize` stage is to write: a format, a recipe, or a search within a size."""

from dataclasses import replace

from trtq.checkpoint.dialects.modelopt import ALGORITHMS
from trtq.checkpoint.folder import Checkpoint
from trtq.checkpoint.matcher import Matcher
from trtq.checkpoint.scheme import DEFAULT_EXCLUSIONS, Formats, Rule, Scheme
from trtq.config import QuantizeSection
from trtq.core.declarations import Inventory
from trtq.core.findings import Findings
from trtq.formats import is_buildable
from trtq.planning.budget import LEFT_ALONE, search_space, stand_in, unit_of
from trtq.planning.modules import LINEAR_KINDS, expected_formats
from trtq.planning.plan import Intent
from trtq.planning.reconcile import reconcile

EXCLUDE = "quantize.exclude"
_SECTION = "the `quantize` section"
# ModelOpt's names for what it exports and trtq builds.
_WRITTEN = {
    ALGORITHMS[name]: name
    for name in ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4")
}


def intent_of(
    section: QuantizeSection,
    recipe: Checkpoint | None,
    inventory: Inventory,
    dtype: str,
    candidates: list[str],
    findings: Findings,
) -> Intent:
    """`dtype` is the original's. `candidates` are the formats that the target runs."""
    excluded = tuple(Rule(glob, "subtree", None, EXCLUDE) for glob in section.exclude)
    kv_cache = None if section.kv_cache == "unquantized" else "fp8"
    scheme = _of_recipe(recipe, inventory, findings) if recipe else None
    if scheme:
        if section.kv_cache != "auto":
            scheme = replace(scheme, kv_cache=kv_cache)
        scheme = replace(scheme, rules=excluded + scheme.rules)
    else:
        first = candidates[0] if section.format == "auto" else section.format
        rules = excluded + tuple(Rule(g, "glob", None, DEFAULT_EXCLUSIONS) for g in LEFT_ALONE)
        scheme = Scheme("modelopt", _SECTION, ALGORITHMS[first], rules, kv_cache)
    formats, space = {}, None
    with findings.catching():  # a pattern that is too slow
        formats = _assign(scheme, inventory, findings)
    if section.bits is not None:
        space = search_space(inventory, formats, candidates, dtype, section.bits, findings)
        chosen = stand_in(space, findings)
        rules = tuple(
            Rule(unit, "parent", ALGORITHMS.get(chosen.get(unit, "")), "the search's stand-in")
            for unit in formats
        )
        scheme, formats = replace(scheme, rules=scheme.rules + rules), chosen

    if section.kv_cache == "auto" and not recipe:
        findings.add(
            "kv-cache-chosen",
            "The KV cache is planned in fp8. A build leaves it unquantized if that doubles the KL.",
        )
    algorithm = section.algorithm or ("awq" if scheme.pre_scaled else "max")
    if algorithm == "awq":
        _check_awq(section, formats, inventory, findings)
    return Intent(scheme, formats, algorithm, dtype, space)


def _of_recipe(recipe: Checkpoint, inventory: Inventory, findings: Findings) -> Scheme | None:
    """Give each format as ModelOpt will write it."""
    findings.extend(recipe.findings)
    linears = sorted(n for n, module in inventory.modules.items() if module.kind in LINEAR_KINDS)
    scheme = reconcile(recipe.schemes, linears, None, inventory.root, findings)
    if scheme is None or not scheme.formats:
        if not recipe.findings.failed:
            findings.add("recipe-invalid", "quantize.recipe names no quantized format.")
        return None

    def written(formats: Formats | None) -> Formats | None:
        if formats is None or formats in _WRITTEN or not is_buildable(formats.weights):
            return formats  # what cannot be built is refused by its name
        if formats.blocked and len(set(scheme.fp8_block)) == 1:
            findings.add(
                "recipe-changed",
                f"{scheme.file} quantizes the inputs of block FP8, and ModelOpt exports that "
                "format weight-only.",
            )
            return ALGORITHMS["fp8_pb_wo"]
        inputs = f"{formats.activations or 'unquantized'} inputs"
        findings.add(
            "recipe-invalid",
            f"{scheme.file} has {formats.weights} weights with {inputs}, "
            "which ModelOpt does not export.",
        )
        return formats

    rules = tuple(rule._replace(formats=written(rule.formats)) for rule in scheme.rules)
    # Early releases of ModelOpt list no exclusions, and leave the head alone all the same.
    if scheme.dialect == "modelopt" and all(rule.formats for rule in rules):
        rules += (Rule("*lm_head", "glob", None, DEFAULT_EXCLUSIONS),)
    with findings.catching():  # a pattern that is too slow
        rules = _with_parents_excluded(rules, inventory)
    result = replace(scheme, default=written(scheme.default), rules=rules)
    is_blocked = any(f and f.blocked for f in (result.default, *(r.formats for r in rules)))
    if is_blocked and len(set(scheme.fp8_block)) > 1:
        findings.add("recipe-invalid", f"{scheme.file} has FP8 blocks that are not square.")
    return result


def _with_parents_excluded(rules: tuple[Rule, ...], inventory: Inventory) -> tuple[Rule, ...]:
    """An exclusion that names only parents of modules is for all that is below them.

    Most dialects match whole names, and would quantize the very modules that it was written for.
    """
    matcher = Matcher((rule for rule in rules if not rule.formats), inventory.root, Findings())
    parents: dict[str, None] = {}
    for name in inventory.modules:
        matcher.match(name)
        while (name := name.rpartition(".")[0]) and name not in parents:
            parents[name] = None
    matcher = Matcher(matcher.unused(), inventory.root, Findings())
    named: dict[Rule, list[Rule]] = {}
    for parent in parents:
        if rule := matcher.match(parent):
            named.setdefault(rule, []).append(Rule(parent, "parent", None, rule.key))
    return tuple(each for rule in rules for each in named.get(rule, [rule]))


def _assign(scheme: Scheme, inventory: Inventory, findings: Findings) -> dict[str, str]:
    matcher = Matcher(scheme.rules, inventory.root, Findings())
    first: dict[str, tuple[str, Formats | None]] = {}  # each unit's first module
    for name, module in inventory.modules.items():
        if module.kind in LINEAR_KINDS:
            formats = expected_formats(scheme, module.kind, matcher.match(name))
            other, theirs = first.setdefault(unit_of(name, module), (name, formats))
            if theirs != formats:  # transformers holds a layer's experts as one module
                findings.add("experts-mixed", f"{scheme.file} sets {name} apart from {other}.")
    if not any(formats for _, formats in first.values()):
        findings.add("recipe-invalid", f"With {scheme.file}, no module would be quantized.")
    return {unit: _WRITTEN[f] for unit, (_, f) in first.items() if f and f in _WRITTEN}


def _check_awq(
    section: QuantizeSection, formats: dict[str, str], inventory: Inventory, findings: Findings
) -> None:
    has_experts = any(module.group in formats for module in inventory.modules.values())
    # ModelOpt would label a weight-only export NVFP4_AWQ too, which says that inputs are quantized.
    if has_experts or section.bits or any(name != "nvfp4" for name in formats.values()):
        findings.add(
            "option-unsupported",
            "quantize.algorithm is awq, and AWQ is for `nvfp4` alone, with any experts excluded.",
        )

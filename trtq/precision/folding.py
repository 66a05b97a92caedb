"""A plan folded over layers and experts, so that 80,000 modules fit one screen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from trtq.checkpoint.scheme import Scheme
from trtq.precision.plan import Plan

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,6})(?:\.|(?=\*)|$)")
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


@dataclass
class Fold:
    """The modules that have one role in their layers, and one precision."""

    role: str
    weights: str
    activations: str
    kind: str
    implementation: str
    reason: str  # of the first
    count: int = 0
    size: int = 0
    layers: dict[int, str] = field(default_factory=dict)  # each one's reason


def split_layer(name: str) -> tuple[int | None, str]:
    """`model.layers.3.mlp.experts.7.up_proj` -> (3, `mlp.experts.*.up_proj`)."""
    found = _LAYER.search(name)
    if found is None:
        return None, _NUMBER.sub(".*", name)
    return int(found[1]), _NUMBER.sub(".*", name[found.end() :])


def fold(plan: Plan) -> list[Fold]:
    folds: dict[tuple[str, str, str], Fold] = {}
    places: dict[str, tuple[int | None, str]] = {}
    for module in plan.modules.values():
        if module.left_out:
            continue
        stem, found, rest = module.name.partition(".experts.")
        name = (
            f"{stem}.experts.0.{rest.partition('.')[2]}"
            if found and rest[:1].isdigit()
            else module.name
        )
        if name not in places:
            places[name] = split_layer(name)
        layer, role = places[name]
        key = (role, module.weights, module.activations)
        if key not in folds:
            folds[key] = Fold(*key, module.kind, module.implementation(plan.target), module.reason)
        entry = folds[key]
        entry.count += 1
        entry.size += module.size
        if layer is not None and layer not in entry.layers:
            entry.layers[layer] = module.reason
    return sorted(folds.values(), key=lambda entry: (not entry.layers, entry.role))


def fold_rules(scheme: Scheme) -> list[tuple[str, str, str]]:
    """A config's entries, grouped by what they name in a layer: that, its format, the layers."""
    groups: dict[tuple[str, str], list[int]] = {}
    if scheme.default:
        groups["any linear module not below", scheme.default.weights] = []
    for rule in scheme.rules:
        layer, role = split_layer(rule.text)
        entry = rule.text if layer is None else role if role.strip("*") else "the whole layer"
        layers = groups.setdefault(
            (entry, rule.formats.weights if rule.formats else "excluded"), []
        )
        layers += [] if layer is None else [layer]
    return [(*key, spans(layers)) for key, layers in groups.items()]


def overview(plan: Plan) -> dict[str, Any]:
    """The plan's document, with its modules and rules folded."""
    folds = [
        vars(entry) | {"bytes": entry.size, "layers": list(entry.layers.items())}
        for entry in fold(plan)
    ]
    rules = fold_rules(plan.scheme) if plan.scheme else []
    return replace(plan, modules={}, left_out=[]).to_dict() | {"folds": folds, "rules": rules}


def spans(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 -> `0-2, 5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)

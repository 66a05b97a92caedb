"""A plan folded over layers and experts, so that 80,000 modules fit one screen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trtq.precision.plan import ModulePlan

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,6})(?:\.|(?=\*)|$)")
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


@dataclass
class Fold:
    """The modules that have one role in their layers, and one precision."""

    role: str
    weights: str
    activations: str
    kind: str
    count: int = 0
    size: int = 0
    layers: dict[int, ModulePlan] = field(default_factory=dict)  # the first of each layer
    first: ModulePlan | None = None


def split_layer(name: str) -> tuple[int | None, str]:
    """`model.layers.3.mlp.experts.7.up_proj` -> (3, `mlp.experts.*.up_proj`)."""
    found = _LAYER.search(name)
    if found is None:
        return None, _NUMBER.sub(".*", name)
    return int(found[1]), _NUMBER.sub(".*", name[found.end() :])


def fold(modules: Iterable[ModulePlan]) -> list[Fold]:
    folds: dict[tuple[str, str, str], Fold] = {}
    places: dict[str, tuple[int | None, str]] = {}
    for module in modules:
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
            folds[key] = Fold(*key, module.kind, first=module)
        entry = folds[key]
        entry.count += 1
        entry.size += module.size
        if layer is not None and layer not in entry.layers:
            entry.layers[layer] = module
    return sorted(folds.values(), key=lambda entry: (not entry.layers, entry.role))


def fold_patterns(patterns: Iterable[str]) -> dict[str, list[int]]:
    """Exclusions grouped by what they name in a layer: the layers for each."""
    groups: dict[str, list[int]] = {}
    for pattern in patterns:
        layer, role = split_layer(pattern)
        if layer is None:
            groups.setdefault(pattern, [])
        else:
            groups.setdefault("the whole layer" if role in ("", "*") else role, []).append(layer)
    return groups


def spans(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 -> `0-2, 5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)

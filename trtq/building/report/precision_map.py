"""The report's map: a row for each role, grouped by kind of block, and a column for each layer."""

import math
from dataclasses import replace
from typing import NamedTuple

from trtq.building.overview import Fold
from trtq.bundle.accuracy import Quantized
from trtq.core.names import split_layer

_BLOCKS = ("Attention", "Recurrence", "MLP", "Experts")
_DECADES = 3  # that the bars span, below the most sensitive module
_MAX_LISTED = 8


class Sensitivity(NamedTuple):
    name: str
    kl: dict[str, float]  # in each format
    height: float  # of its bar, from 0 to 1


class Cell(NamedTuple):
    fold: Fold  # with this layer's reason
    sensitivity: Sensitivity | None


Rows = dict[str, dict[int, Cell]]  # by role, then by layer


def _block_of(members: list[Fold]) -> str:
    kinds = {fold.kind for fold in members}
    if "expert" in kinds:
        return "Experts"
    if "conv" in kinds:
        return "Recurrence"
    return "Attention" if any(fold.role.endswith(".o_proj") for fold in members) else "MLP"


def _sensitivities(quantized: Quantized | None) -> dict[tuple[int | None, str], Sensitivity]:
    """The keys are layer and role."""
    scores = quantized.sensitivities if quantized else {}
    worst = {name: max(kl.values(), default=0.0) for name, kl in scores.items()}
    top, found = max(worst.values(), default=0.0), {}
    for name, kl in scores.items():
        height = 1 + math.log10(worst[name] / top) / _DECADES if worst[name] > 0 else 0
        found[split_layer(name)] = Sensitivity(name, kl, max(height, 0.05))
    return found


def rows_by_block(folds: list[Fold], quantized: Quantized | None) -> dict[str, Rows]:
    members: dict[tuple[int, str], list[Fold]] = {}
    for fold in folds:
        for layer in fold.layers:
            members.setdefault((layer, fold.role.partition(".")[0]), []).append(fold)
    blocks: dict[str, Rows] = {block: {} for block in _BLOCKS}
    sensitivities = _sensitivities(quantized)
    for (layer, _), own in members.items():
        rows = blocks[_block_of(own)]
        for fold in own:
            experts, has_experts, _ = fold.role.partition(".experts.")
            unit = f"{experts}.experts" if has_experts else fold.role
            cell = Cell(replace(fold, reason=fold.layers[layer]), sensitivities.get((layer, unit)))
            rows.setdefault(fold.role, {})[layer] = cell
    return {block: dict(sorted(rows.items())) for block, rows in blocks.items() if rows}


def sensitive_cells(blocks: dict[str, Rows]) -> list[Cell]:
    cells = {
        cell.sensitivity.name: (-max(cell.sensitivity.kl.values(), default=0.0), cell)
        for rows in blocks.values()
        for row in rows.values()
        for cell in row.values()
        if cell.sensitivity
    }
    return [cell for _, cell in sorted(cells.values(), key=lambda pair: pair[0])[:_MAX_LISTED]]

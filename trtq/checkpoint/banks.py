"""Banks: tensors that hold one projection of all of a layer's experts, along their first axis.

A bank's scales have its name and a suffix, as in `experts.down_proj_weight_scale`.
"""

import math
import re
from collections.abc import Sequence

from trtq.checkpoint.tensors import Tensors
from trtq.core.dtypes import Array, from_bytes

_PART = re.compile(r"(\w+?_proj)(?:_(\w+))?")
_AS_IN_A_MODULE = {None: "weight", "blocks": "weight", "scale_inv": "weight_scale_inv"}


def banks_among(leaves: dict[str, str]) -> dict[str, dict[str, str]]:
    """The tensors directly under `experts`, by bank and then by what a module would call them."""
    banks: dict[str, dict[str, str]] = {}
    for leaf, name in leaves.items():
        if part := _PART.fullmatch(leaf):
            banks.setdefault(part[1], {})[_AS_IN_A_MODULE.get(part[2], part[2])] = name
    return {bank: own for bank, own in banks.items() if "weight" in own}


def upright(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """The result is [experts, rows, columns]. Axes after the third count as columns."""
    if transposed and len(shape) == 3:
        return shape[0], shape[2], shape[1]
    return (*shape[:2], math.prod(shape[2:])) if len(shape) > 3 else tuple(shape)


def matrix_of(name: str, expert: int, transposed: bool, tensors: Tensors) -> Array:
    """One expert's part of a bank or of its scales, as [rows, columns] in the stored type."""
    info = tensors.table[name]
    each = info.size // info.shape[0]
    raw = tensors.raw(name, expert * each, (expert + 1) * each)
    matrix = from_bytes(raw, info.dtype, (info.shape[1], -1))
    return matrix.T.copy() if transposed and len(info.shape) == 3 else matrix

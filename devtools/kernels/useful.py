"""The work that attention's formula asks of a loop, whatever the kernel does to get it.

Warps that have too few rows repeat each other's products, two programs that share wide values
both compute the scores, and a head is padded to a power of two. None of that is useful.
"""

from collections.abc import Sequence
from typing import Any

from devtools.kernels.loops import Loop, rate_of
from trtq_plugins.program import Kernel

_FLOAT32_COST = 6  # three TF32 products, at half the rate


def _multiply_adds(kernel: Kernel) -> float | None:
    """One program's, in one pass. Other kernels' loops may be unrolled, so a pass is unknown."""
    given: dict[str, Any] = kernel.constants
    match kernel.function:
        case "attention.attend" | "latent.attend_piece":
            widths = given["FIRST"] + given["SECOND"] + given["VALUE"]
            each = given["TILE_ROWS"] * widths / (2 if given.get("HALVED") else 1)
        case "sparse.attend_picked":
            each = min(given["TILE_ROWS"], given["HEADS"]) * (2 * given["VALUE"] + given["KEY"])
        case "sparse.score_keys":
            each = given["TILE_TOKENS"] * given["HEADS"] * given["WIDTH"]
        case _:
            return None
    cost = _FLOAT32_COST if kernel.types["q"] == "*float32" else 1
    return float(each * given["TILE_KEYS"] * cost)


def with_useful_work(loops: Sequence[Loop], kernel: Kernel, sm: int, warps: int) -> list[Loop]:
    if (wanted := _multiply_adds(kernel)) is None:
        return list(loops)
    cycles = wanted / warps / rate_of(sm)
    return [loop._replace(useful=min(1.0, cycles / loop.cycles)) for loop in loops]

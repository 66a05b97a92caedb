"""The report's chart of accuracy against size, in the units of its SVG."""

import math
from typing import NamedTuple

from trtq.bundle.accuracy import Accuracy, Quantized

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 600, 16, 220
_MIN_BITS = 4


class Point(NamedTuple):
    x: float
    y: float


class Chart(NamedTuple):
    across: list[tuple[float, str]]  # each tick's place and label
    up: list[tuple[float, str]]
    estimates: list[Point]
    original: Point
    measured: Point | None
    error: float  # half the height of the measured point's bar


def chart(quantized: Quantized, accuracy: Accuracy | None) -> Chart | None:
    highest = max((estimate.kl for estimate in quantized.estimates), default=0.0)
    highest = max(highest, accuracy.kl + accuracy.kl_error if accuracy else 0.0)
    if not highest > 0:
        return None
    power = 10 ** math.floor(math.log10(highest / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= highest)
    steps, widest = math.ceil(highest / step), quantized.original_bits

    def at(bits: float, kl: float) -> Point:
        x = _LEFT + (_RIGHT - _LEFT) * (bits - _MIN_BITS) / (widest - _MIN_BITS)
        return Point(round(x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * kl / (step * steps), 1))

    return Chart(
        [(at(bits, 0).x, str(bits)) for bits in range(_MIN_BITS, widest + 1, widest // 8)],
        [(at(widest, step * n).y, f"{step * n:.3g}") for n in range(steps + 1)],
        [at(min(estimate.bits, widest), estimate.kl) for estimate in quantized.estimates],
        at(widest, 0),
        at(quantized.bits, accuracy.kl) if accuracy else None,
        _BOTTOM - at(widest, accuracy.kl_error if accuracy else 0).y,
    )

"""Whether errors, one for each token, are larger than rounding would make them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trtq.core.dtypes import Array

_NOISE_FACTOR = 2.0  # what the median error of many tokens may reach, in units of the noise
_MIN_GAIN = 0.02  # a result that is too large or too small by less than this always passes
_STRAY_FACTOR, _MAX_STRAYS = 12.0, 2  # no more than so many tokens may be this far off

Groups = Mapping[
    str, Array
]  # a mask of the tokens that one kind of fault would touch, under its phrase


class Verdict(NamedTuple):
    error: float  # a median over tokens
    noise: float
    fault: str | None = None  # where and by how much it is wrong, if it is


class Allowance(NamedTuple):
    min_noise: float = 2.0**-8  # one rounding to bfloat16
    # The part of an error that may lie along the result, in units of the noise. Rounding points
    # anywhere, so little of it does. A wrong scale lies all along.
    gain: float = 0.5


USUAL = Allowance()


class Errors(NamedTuple):
    """Each token's errors are relative to its exact result."""

    total: Array
    along: Array  # signed: 0.5 if the result is half as large again
    noise: Array  # what `total` is when rounding alone is to blame


def sizes(values: Array) -> Array:
    """Each row's L2 norm, but not far below the others': a tiny row's errors do not matter."""
    norms = np.linalg.norm(values, axis=-1)
    floor: Array = np.maximum(norms, max(np.median(norms) / 4, 1e-30))
    return floor


def errors_of(difference: Array, exact: Array, noise: Array) -> Errors:
    size = sizes(exact)[:, None]
    relative = difference / size
    total = np.nan_to_num(np.linalg.norm(relative, axis=-1), nan=np.inf)
    return Errors(total, (relative * (exact / size)).sum(-1), noise)


def judge_errors(errors: Errors, groups: Groups, allowance: Allowance = USUAL) -> Verdict:
    """Each group's median is judged, and the median of few tokens may stray further.

    One value that rounds the other way before a quantized product changes a token by far more than
    16 bits would. So a token's noise is at least the usual one, and no single token decides.
    """
    if not len(errors.total):
        return Verdict(0.0, allowance.min_noise)
    noise = np.maximum(
        errors.noise, max(float(np.quantile(errors.noise, 0.75)), allowance.min_noise)
    )
    total = errors.total / (_NOISE_FACTOR * noise)
    along = errors.along / np.maximum(allowance.gain * noise, _MIN_GAIN)

    def median(values: Array, mask: Array) -> float:
        return float(np.median(values[mask]))

    def verdict(mask: Array, fault: str | None = None) -> Verdict:
        error, usual = median(errors.total, mask), median(noise, mask)
        if fault and abs(gain := median(errors.along, mask)) > 0.7 * error:
            fault += f" is about {1 + gain:.2f} times what it should be"
        elif fault:
            fault += f" is off by {error:.2g}, where rounding explains {usual:.2g}"
        return Verdict(error, usual, fault)

    everything = np.ones(len(total), bool)
    failing = {
        phrase: mask
        for phrase, mask in groups.items()
        if (count := mask.sum())
        and (
            median(total, mask) > 1 + 2 / np.sqrt(count)
            or abs(median(along, mask)) > 1 + 8 / np.sqrt(count)
        )
    }
    if failing:
        # Name the group that has the most of the wrong tokens and the fewest of the others.
        wrong = (total > 1) | (np.abs(along) > 1)
        masks = ({"": everything} if wrong.mean() > 0.5 else {}) | failing
        best = max(masks, key=lambda p: (masks[p] & wrong).sum() / (masks[p] | wrong).sum())
        return verdict(masks[best], f"its result {best}".rstrip())
    if (strays := errors.total > _STRAY_FACTOR * noise).sum() > _MAX_STRAYS:
        return verdict(strays, f"its result on {strays.sum()} of {len(strays)} tokens")
    return verdict(everything)

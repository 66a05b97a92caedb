"""Whether what the GPU gave differs from the CPU's by more than rounding would make it."""

from collections.abc import Sequence

import numpy as np

from trtq.core.dtypes import Array
from trtq.core.tolerance import Errors, errors_of, judge_errors, sizes

_MAX_OTHER_CHOICES = 0.25  # the share that near ties may change, beyond twice what rounding does


def fault_in(actual: Array, exact: Array, noisy: Array, *, keep: float = 1.0) -> str | None:
    """Each has a row for each token. `noisy` is right, and rounds as `actual` may.

    Only the best rows are judged if `keep` is below 1, because a near tie in a router gives a token
    other experts.
    """
    actual, exact, noisy = (
        x.astype(np.float32).reshape(len(x), -1) for x in (actual, exact, noisy)
    )
    if not np.isfinite(exact).all():
        return None  # it was given values that are not finite, and their maker is to blame
    if not np.isfinite(actual).all():
        return "it gives values that are not finite"
    noise = np.nan_to_num(np.linalg.norm(noisy - exact, axis=-1) / sizes(exact), posinf=0)
    errors = errors_of(actual - exact, exact, noise)
    kept = np.argsort(errors.total)[: max(1, round(keep * len(exact)))]
    everything = {"": np.ones(len(kept), bool)}
    return judge_errors(Errors(*(values[kept] for values in errors)), everything).fault


def fault_in_outputs(outputs: Sequence[tuple[Array, Array, Array]]) -> str | None:
    """Each is as `fault_in` takes them. Integers are choices, of experts or keys, in any order."""
    agreed, widths = np.ones(len(outputs[0][0]), bool), set()
    for actual, exact, noisy in (three for three in outputs if three[0].dtype == np.int32):
        ours, rounded = _other_choices(actual, exact), _other_choices(noisy, exact)
        if ours.mean() > 2 * rounded.mean() + _MAX_OTHER_CHOICES:
            return f"it makes other choices for {np.count_nonzero(ours)} of {len(ours)} tokens"
        agreed &= (ours == 0) & (rounded == 0)
        widths.add(actual.shape[1:])
    for three in (three for three in outputs if three[0].dtype != np.int32 and agreed.any()):
        rows = [values[agreed].astype(np.float32) for values in three]
        follows_choices = three[0].shape[1:] in widths  # as the experts' shares do
        if fault := fault_in(*(map(np.sort, rows) if follows_choices else rows)):
            return fault
    return None


def _other_choices(actual: Array, exact: Array) -> Array:
    """For each token, the share of its choices that are not the right ones. -1 is no choice."""
    pairs = ((set(a[a >= 0]), set(b[b >= 0])) for a, b in zip(actual, exact, strict=True))
    return np.array([len(a ^ b) / max(1, len(a) + len(b)) for a, b in pairs])


def distance(actual: Array, expected: Array) -> float:
    """The median over their rows, relative to `expected`."""
    errors = np.linalg.norm(actual - expected, axis=-1) / sizes(expected)
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))

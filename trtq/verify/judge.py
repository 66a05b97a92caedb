"""Whether a block's result differs from the exact one by more than rounding would make it."""

from collections.abc import Iterator, Mapping

import numpy as np

from trtq.core.dtypes import Array
from trtq.core.tolerance import (
    USUAL,
    Allowance,
    Errors,
    Groups,
    Verdict,
    errors_of,
    judge_errors,
    sizes,
)
from trtq.verify.probe import BY_ENGINE, DECODING
from trtq.verify.reference import Result


def judge(
    actual: Result,
    exact: Result,
    noisy: Result,
    groups: Groups,
    slack: Array | float = 0.0,
    allowance: Allowance = USUAL,
) -> Verdict:
    """`noisy` is a right result that rounds as `actual` may. Each value may be off by `slack`."""
    if not np.isfinite(actual.values).all():
        return Verdict(np.inf, 0, "it gives values that are not finite")
    if not np.isfinite(exact.values).all():
        return Verdict(np.inf, 0, "the checkpoint gives values that are not finite")
    difference = actual.values - exact.values
    difference -= np.clip(difference, -slack, slack)
    noise = np.linalg.norm(noisy.values - exact.values, axis=-1) / sizes(exact.values)
    errors = errors_of(difference, exact.values, np.nan_to_num(noise, posinf=0))
    if exact.chosen is None or actual.chosen is None or noisy.chosen is None:
        return judge_errors(errors, groups, allowance)

    chosen = actual.chosen, exact.chosen, noisy.chosen
    count = 1 + max(experts.max() for experts in chosen)
    given, right, by_rounding = (_members(experts, count) for experts in chosen)
    faults = _router_faults(given, right, by_rounding, groups)
    if exact.values.any() and (fault := next(faults, None)):
        return Verdict(float(np.median(errors.total)), float(np.median(noise)), fault)
    # A near tie gives a token other experts, and then its error says nothing of the experts.
    kept = (given == right).all(1)
    errors = errors._replace(noise=np.where((by_rounding == right).all(1), errors.noise, 0))
    by_expert = {f"on the tokens of expert {e}": right[:, e] for e in range(count)}
    by_expert |= {  # other engines compute those
        f"{engine} {phrase}": mask & groups[engine]
        for engine in (DECODING, *BY_ENGINE.values())
        if engine in groups
        for phrase, mask in by_expert.items()
    }
    groups = {**groups, **by_expert}
    return judge_errors(
        Errors(*(values[kept] for values in errors)),
        {phrase: mask[kept] for phrase, mask in groups.items()},
        allowance,
    )


def judge_states(
    actual: Mapping[str, Array], exact: Result, noisy: Result, block_noise: float
) -> Verdict | None:
    """The first wrong state. A state that forgets slowly adds little to any one token's result.

    A few sequences may happen to show no noise, so that of the block's many tokens is the least.
    """
    for name, state in exact.states.items() if actual else ():
        count, rows = state.shape[:2]  # of each sequence: a row for each head, or each tap
        sequence = np.arange(count * rows) // rows
        groups = {"": sequence >= 0} | {f"of sequence {n}": sequence == n for n in range(count)}
        states = actual[name], state, noisy.states[name]
        given, right, by_rounding = (Result(x.reshape(count * rows, -1)) for x in states)
        verdict = judge(given, right, by_rounding, groups, allowance=Allowance(1.5 * block_noise))
        if verdict.fault:
            return verdict._replace(
                fault=verdict.fault.replace("its result", "its recurrent state")
            )
    return None


def _members(chosen: Array, count: int) -> Array:
    """Mark the experts that each token has: [tokens, experts]."""
    members = np.zeros((len(chosen), count), bool)
    np.put_along_axis(members, np.maximum(chosen, 0), True, axis=1)
    return members


def _router_faults(actual: Array, exact: Array, noisy: Array, groups: Groups) -> Iterator[str]:
    def too_many(differing: int, by_rounding: float, total: int) -> bool:
        return bool(differing > 2 * by_rounding + 3 + total / 8 + np.sqrt(total))

    differs, may_differ = (actual != exact).any(1), (noisy != exact).any(1)
    for phrase, mask in groups.items():
        total = int(mask.sum())
        if too_many(wrong := differs[mask].sum(), may_differ.mean() * total, total):
            yield f"its router gives other experts to {wrong} of {total} tokens {phrase}"
    for expert, (ours, theirs, noisys) in enumerate(zip(actual.T, exact.T, noisy.T, strict=True)):
        total = int((ours | theirs).sum())
        if too_many(wrong := (ours != theirs).sum(), (noisys != theirs).sum(), total):
            yield f"its router is wrong about expert {expert} on {wrong} of {total} tokens"

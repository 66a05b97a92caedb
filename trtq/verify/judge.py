"""Whether two runs of a model differ by more than rounding would make them."""

import numpy as np

from trtq.bundle.manifest import Check
from trtq.core.dtypes import Array

# Two correct runs that round at different places each lie about one noise from the exact result.
NOISE_FACTOR = 2.0
DECODE_STEPS = 8  # the last tokens of a run, which are fed one by one


def judge(name: str, what: str, actual: Array, exact: Array, noise: Array) -> Check:
    """Compare an error with the error of 16-bit rounding, for prefill and for decode apart.

    Quantized activations turn one flipped rounding into a large change in later tokens, so no
    fixed tolerance can tell a right engine from a wrong one. Medians keep one flip from deciding.
    """
    errors, noises = _errors(actual, exact), _errors(noise, exact)
    parts = (slice(None, -DECODE_STEPS), slice(-DECODE_STEPS, None))
    passed = np.isfinite(errors).all() and all(
        np.median(errors[part]) <= NOISE_FACTOR * max(np.median(noises[part]), np.median(noises))
        for part in parts
        if len(errors[part])
    )
    detail = (
        f"{what}: median error {np.median(errors):.2g} over {len(errors)} tokens, "
        f"beside rounding noise of {np.median(noises):.2g}"
    )
    return Check(name=name, status="passed" if passed else "failed", detail=detail)


def _errors(actual: Array, exact: Array) -> Array:
    """Each token's relative L2 error, but for a shift of all its logits, which changes nothing."""
    actual, exact = (x - x.mean(-1, keepdims=True) for x in (actual, exact))
    sizes = np.maximum(np.linalg.norm(exact, axis=-1), 1e-30)
    errors: Array = np.linalg.norm(actual - exact, axis=-1) / sizes
    return errors

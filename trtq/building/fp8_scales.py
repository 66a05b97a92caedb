"""What one FP8 scale covers, in a module's weight and in its input."""

import math
from typing import NamedTuple

from trtq.checkpoint.scheme import Formats, Scheme
from trtq.planning.modules import expected_formats
from trtq.planning.plan import ModulePlan, Plan

UNSTATED = "unstated"
_PER_CHANNEL, _PER_TOKEN = "per-channel", "per-token"


class Scales(NamedTuple):
    """Each holds where its side is FP8. None is one stored scale for the whole tensor."""

    weight: str | None
    input: str | None


_CONVERTED = Scales(_PER_CHANNEL, None)  # as precision.overrides makes it


def scales_of_module(module: ModulePlan, plan: Plan) -> Scales:
    if stored := module.stored:
        if stored.format != "fp8":
            return _CONVERTED
        return _scales(stored.block, stored.shape, is_dynamic=stored.input_scale is None)
    formats = expected_formats(plan.scheme, module.kind, module.rule)
    if not (plan.scheme and formats and formats.weights == "fp8"):
        return _CONVERTED
    if formats.blocked:
        return _scales(plan.scheme.fp8_block, module.declared.shape, is_dynamic=formats.dynamic)
    return _unblocked(formats, "modelopt" if plan.intent else plan.scheme.dialect)


def scales_of_entry(formats: Formats, scheme: Scheme) -> Scales:
    if formats.blocked:
        return _scales(scheme.fp8_block, (math.inf, math.inf), is_dynamic=formats.dynamic)
    return _unblocked(formats, scheme.dialect)


def _unblocked(formats: Formats, dialect: str) -> Scales:
    """Only these two dialects tie the weight's scales to the format's name."""
    known = {"modelopt": _PER_CHANNEL if formats.dynamic else None, "transformers-fp8": None}
    return Scales(known.get(dialect, UNSTATED), _PER_TOKEN if formats.dynamic else None)


def _scales(block: tuple[int, int] | None, shape: tuple[float, ...], *, is_dynamic: bool) -> Scales:
    rows, columns = shape[-2:]
    high, wide = block or (rows, columns)
    inputs = _PER_TOKEN if wide >= columns else f"per-{wide}"
    if high >= rows and wide >= columns:
        weight = None
    else:
        weight = _PER_CHANNEL if high == 1 and wide >= columns else f"per-{high}x{wide}"
    return Scales(weight, inputs if is_dynamic else None)

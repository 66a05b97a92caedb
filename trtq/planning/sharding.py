"""How tensor parallelism cuts one module, and why it cannot."""

import math
from collections.abc import Iterable

from trtq.checkpoint.banks import upright
from trtq.core.declarations import Run
from trtq.core.shard_spec import ShardSpec
from trtq.formats import FORMATS
from trtq.formats.stored import Stored
from trtq.planning.plan import ModulePlan

Block = tuple[int, int]


def why_uneven(runs: Iterable[Run], ranks: int, name: str) -> str | None:
    for run in runs:
        if run.count % ranks and not (run.may_repeat and ranks % run.count == 0):
            what = run.unit or f"rows or columns of {name}"
            return f"the {what}, {run.count:,}, do not divide by {ranks}"
    return None


def values_in_a_block(module: ModulePlan, fp8_block: Block | None = None) -> int:
    """Count along the sharded axis. `fp8_block` is the config's, for a plan with no tensors."""
    declared, stored, format_ = module.declared, module.stored, FORMATS.get(module.weights)
    if format_ is None:
        return 1
    if declared.kind == "conv":  # a block spans channels and taps alike
        return (format_.block or 1) // math.gcd(format_.block or 1, declared.shape[-1])
    block = (1, format_.block) if format_.block else None if stored else fp8_block
    if stored and stored.format == module.weights:
        block = stored.block
    if block is None or block == (1, declared.shape[-1]) != (1, format_.block):
        return 1  # one scale for the weight, or for each row
    return block[declared.split.along == "inputs"]


def why_unshardable(module: ModulePlan, ranks: int, fp8_block: Block | None = None) -> str | None:
    declared = module.declared
    if ranks == 1 or not declared.split.along:
        return None
    if uneven := why_uneven(declared.runs, ranks, declared.role):
        return uneven
    block = values_in_a_block(module, fp8_block)
    for width in ShardSpec.of(declared.runs, declared.shard_axis, ranks).widths:
        if width % block:
            return (
                f"a rank would get {width:,} {declared.split.along} of {declared.role}, which cuts "
                f"a block of {block}"
            )
    return None


def shard_spec_of(
    module: ModulePlan, ranks: int, fp8_block: Block | None = None
) -> ShardSpec | None:
    """None means that every rank holds all of it, as with a vocabulary that does not divide."""
    declared = module.declared
    if ranks == 1 or not declared.split.along or why_unshardable(module, ranks, fp8_block):
        return None
    return ShardSpec.of(declared.runs, declared.shard_axis, ranks)


def narrowed(
    stored: Stored, spec: ShardSpec, weight: tuple[int, ...], scales: tuple[int, ...]
) -> Stored:
    """A rank's part of a module whose two tensors have these shapes in the checkpoint."""
    own = spec.scaled(spec.axis, stored.shape[spec.axis])
    shape, block, scales_shard = own.shape(stored.shape), stored.block, None
    if is_bank := len(shape) == 3 and spec.axis > 0:
        weight, scales = upright(weight, stored.transposed), upright(scales, stored.transposed)
    if block == (1, stored.shape[-1]) and spec.axis == len(shape) - 1:  # a row keeps its one scale
        block = 1, shape[-1]
    elif block:
        # ModelOpt's for block FP8 are [rows, 1, columns, 1].
        axis = spec.axis if is_bank else spec.axis * len(scales) // 2
        scales_shard = spec.scaled(axis, scales[axis])
    weight_shard = spec.scaled(spec.axis, weight[spec.axis])
    return stored._replace(
        shape=shape, block=block, weight_shard=weight_shard, scales_shard=scales_shard
    )

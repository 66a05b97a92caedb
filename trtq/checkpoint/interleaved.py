"""Reading projections that are stored by rank as if they were stacked, with no copy or rounding.

A scale's block may hold the last rows of one projection and the first of the next. So the stacked
form has narrower blocks, and repeats each scale.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from trtq.checkpoint.tensors import Tensors
from trtq.core.declarations import Interleaved
from trtq.formats.stored import SCALE_LEAVES, WEIGHT_LEAVES

Rows = list[tuple[str, range]]  # of stored tensors, laid end to end


def stacked(tensors: Tensors, groups: Iterable[Interleaved]) -> Tensors:
    """A group that the tensors show stacked already stays as it is."""
    new = [group for group in groups if group not in tensors.interleaved.values()]
    if not new:
        return tensors
    result = tensors.with_rows(dict(pair for group in new for pair in _rows(group, tensors)))
    result.interleaved = tensors.interleaved | {m: group for group in new for m in group.modules}
    return result


def has_blocks_by_rank(group: Interleaved, tensors: Tensors) -> bool:
    """Whether only blocks that start afresh at each rank explain the shapes of its scales."""
    scales = _block_scales(group, tensors)
    counts = [tensors.table[name].shape[0] for name in scales]
    by_rank = [group.ranks * len(blocks) for blocks in _blocks_of_a_rank(group)]
    return counts == by_rank != _plain_blocks(group)


def block_rows(group: Interleaved) -> int:
    """The rows under one scale, once it is stacked."""
    return math.gcd(group.block, *group.rows)


def _plain_blocks(group: Interleaved) -> list[int]:
    return [-(-rows * group.ranks // group.block) for rows in group.rows_by_module]


def _blocks_of_a_rank(group: Interleaved) -> list[range]:
    """Each module stores the scales of the blocks that begin in its rows."""
    ends = itertools.accumulate(group.rows_by_module, initial=0)
    return [range(*pair) for pair in itertools.pairwise(-(-end // group.block) for end in ends)]


def _block_scales(group: Interleaved, tensors: Tensors) -> list[str]:
    return [
        name
        for module, rows in zip(group.modules, group.rows_by_module, strict=True)
        for name in (f"{module}.{leaf}" for leaf in SCALE_LEAVES)
        if (info := tensors.table.get(name))
        and len(info.shape) > 1
        and math.prod(info.shape) > 1
        and info.shape[0] < rows * group.ranks
    ]


def _places(group: Interleaved) -> Iterator[tuple[int, int, range]]:
    """Yield a projection's number, a rank, and where that rank has its rows, in stacked order."""
    spans = itertools.pairwise(itertools.accumulate(group.rows, initial=0))
    for (number, span), rank in itertools.product(enumerate(spans), range(group.ranks)):
        yield number, rank, range(*span)


def _rows(group: Interleaved, tensors: Tensors) -> Iterator[tuple[str, Rows]]:
    each = sum(group.rows)
    for leaf in (*WEIGHT_LEAVES, *SCALE_LEAVES, "bias") if group.is_fused else ():
        name = f"{group.modules[0]}.{leaf}"
        if name in tensors.table and tensors.table[name].shape[:1] == (each * group.ranks,):
            shifted = ((rank * each, rows) for _, rank, rows in _places(group))
            yield name, [(name, range(at + rows.start, at + rows.stop)) for at, rows in shifted]

    scales, by_rank = _block_scales(group, tensors), has_blocks_by_rank(group, tensors)
    if not by_rank and [tensors.table[name].shape[0] for name in scales] != _plain_blocks(group):
        return  # it has no blocks, or planning will say that their shape is wrong

    def scale_of(rank: int, row: int) -> tuple[str, int]:
        if not by_rank:
            return scales[0], (rank * each + row) // group.block
        owners = zip(scales, _blocks_of_a_rank(group), strict=True)
        name, blocks = next(owner for owner in owners if row // group.block in owner[1])
        return name, rank * len(blocks) + blocks.index(row // group.block)

    gathered: dict[str, Rows] = {name: [] for name in scales}
    for number, rank, rows in _places(group):
        for name, row in (scale_of(rank, row) for row in rows[:: block_rows(group)]):
            gathered[scales[0 if group.is_fused else number]].append((name, range(row, row + 1)))
    yield from gathered.items()

"""A rank's part of a tensor."""

from collections.abc import Sequence

import numpy as np

from trtq.core.declarations import Run
from trtq.core.dtypes import Array
from trtq.core.schema import Schema


class ShardSpec(Schema):
    """An axis is runs laid end to end, and a rank holds one part of each."""

    axis: int
    runs: tuple[tuple[int, int], ...]  # each one's length, and how many different parts it has
    ranks: int
    rank: int = 0

    @staticmethod
    def of(runs: Sequence[Run], axis: int, ranks: int) -> "ShardSpec":
        parts = tuple((run.count * run.width, min(run.count, ranks)) for run in runs)
        return ShardSpec(axis=axis, runs=parts, ranks=ranks)

    @property
    def widths(self) -> list[int]:
        """A rank holds this much of each run."""
        return [length // parts for length, parts in self.runs]

    @property
    def whole(self) -> int:
        return sum(length for length, _ in self.runs)

    def for_rank(self, rank: int) -> "ShardSpec":
        return self.model_copy(update={"rank": rank})

    def scaled(self, axis: int, length: int) -> "ShardSpec":
        """Fit the spec to packed codes or block scales, which have one element to several."""
        runs = tuple((own * length // self.whole, parts) for own, parts in self.runs)
        return self.model_copy(update={"axis": axis, "runs": runs})

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.axis], sum(self.widths), *whole[self.axis + 1 :])

    def ranges(self) -> list[range]:
        ranges, offset = [], 0
        for length, parts in self.runs:
            start = offset + self.rank * parts // self.ranks * (length // parts)
            ranges.append(range(start, start + length // parts))
            offset += length
        return ranges

    def take(self, values: Array) -> Array:
        before = (slice(None),) * self.axis
        parts = [values[(*before, slice(part.start, part.stop))] for part in self.ranges()]
        return np.concatenate(parts, self.axis)

    def join(self, by_rank: Sequence[Array]) -> Array:
        """The whole, from what each rank took."""
        shape = list(by_rank[0].shape)
        shape[self.axis] = self.whole
        whole = np.empty(shape, by_rank[0].dtype)
        for rank, values in enumerate(by_rank):
            places = np.concatenate(self.for_rank(rank).ranges())
            whole[(*(slice(None),) * self.axis, places)] = values
        return whole

"""The formats with the least estimated KL within a size."""

import numpy as np

from trtq.building.quantizing.search import Scores
from trtq.bundle.accuracy import Estimate
from trtq.planning.budget import NO_FORMAT
from trtq.planning.plan import Space

_MAX_KEPT = 4096  # choices on the frontier; past that, only the best in each span of sizes
_ESTIMATES = 48


class Frontier:
    """Every choice of formats that no smaller one beats.

    `auto_quantize` would solve this too, but with sizes of its own: it leaves out global scales and
    half of Nemotron's experts, and takes float32 for 16 bits.
    """

    def __init__(self, space: Space, scores: Scores) -> None:
        self._space, self._steps = space, []
        self._sizes, self._kls = np.zeros(1, np.int64), np.zeros(1)
        for group in space.groups:
            own = [sum(scores[u].get(f, 0.0) for u in group.units) for f in group.sizes]
            sizes = np.add.outer(self._sizes, list(group.sizes.values())).ravel()
            kls = np.add.outer(self._kls, own).ravel()
            kept = np.lexsort((kls, sizes))
            kept = kept[np.r_[True, kls[kept][1:] < np.minimum.accumulate(kls[kept])[:-1]]]
            if len(kept) > _MAX_KEPT:
                edges = np.linspace(sizes[kept[0]], sizes[kept[-1]], _MAX_KEPT)
                kept = kept[np.unique(np.searchsorted(sizes[kept], edges, "right") - 1)]
            self._steps.append(kept)
            self._sizes, self._kls = sizes[kept], kls[kept]

    def _best_within(self, size: float) -> int:
        return int(np.searchsorted(self._sizes, size, "right")) - 1

    def formats(self) -> dict[str, str]:
        """Choose formats for the units that are quantized, within the space's budget."""
        chosen: dict[str, str] = {}
        index = self._best_within(self._space.budget)
        for group, kept in zip(self._space.groups[::-1], self._steps[::-1], strict=True):
            index, option = divmod(int(kept[index]), len(group.sizes))
            if (format_ := list(group.sizes)[option]) != NO_FORMAT:
                chosen |= dict.fromkeys(group.units, format_)
        return dict(sorted(chosen.items()))

    def estimates(self) -> list[Estimate]:
        sizes = np.geomspace(self._sizes[0], self._sizes[-1], _ESTIMATES).round()
        return [
            Estimate(bits=self._space.bits(int(self._sizes[index])), kl=float(self._kls[index]))
            for index in sorted({self._best_within(size) for size in sizes})
        ]

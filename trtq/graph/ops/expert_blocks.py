"""Sorting a step's tokens by expert, into blocks of one size, with no shape that depends on data.

Each expert has a first block, so those multiply the whole bank where it lies. An expert with more
tokens than that continues in spare blocks. There are as many as the worst routing could need, so
no token is ever dropped.
"""

import math
from typing import NamedTuple

from trtq.graph.tensor import Tensor, concat

_TILE = 64  # rows of a GEMM's tile


def block_rows(tokens: int, top_k: int, experts: int, cheap_copies: bool) -> int:
    """Size the blocks for steps of so many tokens, from an expert's mean share of them.

    Larger blocks multiply more padding, and need fewer spare ones, whose weights are copied.
    Those are `cheap_copies` if they stay in the bank's own format, and are not unpacked.
    """
    wanted = tokens * top_k / experts * (1.5 if cheap_copies else 3)
    return _TILE * math.ceil(min(wanted, tokens) / _TILE)


class Blocks(NamedTuple):
    first: Tensor  # [experts, rows]: the token in each row. A row of padding has token 0.
    spare: Tensor  # [spare blocks, rows]
    owners: Tensor  # [spare blocks]: the expert of each
    places: Tensor  # [tokens, top_k]: each choice's row, counted through `first` and then `spare`


def sort_by_expert(chosen: Tensor, experts: int, rows: int) -> Blocks:
    """`chosen` is [tokens, top_k]."""
    graph, top_k = chosen.graph, chosen.width()
    along_tokens = graph.constant(0, "int64")
    # Counted in float32, which is exact here, because every builder has that cumulative sum.
    has = chosen.unsqueeze(2).equals(graph.arange(experts)).float().sum(1)  # [tokens, experts]
    earlier = has.op("CumSum", along_tokens) - has
    ranks = earlier.op("GatherElements", chosen, axis=1).to("int32")

    needed = ((has.sum(0) - 1).at_least(0) / rows).op("Floor")  # spare blocks, by expert
    ends = needed.op("CumSum", along_tokens)
    tokens = chosen.size(0)
    assert isinstance(tokens, Tensor)
    spares = ((tokens * top_k - top_k) / rows).at_least(1)
    owners = (ends <= graph.arange(spares).float().unsqueeze(1)).float().sum(1)

    beyond = ((ends - needed).to("int32") + (experts - 1)).take(chosen) * rows + ranks
    places = (chosen * rows + ranks).where(ranks < rows, beyond)
    token = (chosen.like(0) * chosen + chosen.arange(0).unsqueeze(1)).reshape(-1)
    empty = chosen.like(0).expand((spares + experts) * rows)
    table = empty.op("ScatterElements", places.reshape(-1), token, axis=0).reshape(-1, rows)
    return Blocks(
        table.take(graph.arange(experts)),
        table.take(graph.arange(spares) + experts),
        owners.at_most(experts - 1).to("int32"),
        places,
    )


def unsorted(blocks: Blocks, results: list[Tensor]) -> Tensor:
    """Each block's [blocks, rows, width], in order, as [tokens, top_k, width]."""
    return concat([part.reshape(-1, part.width()) for part in results], 0).take(blocks.places)

"""Parts of stored tensors, read without loading the rest."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtq.checkpoint.tensors import Tensors
from trtq.core.contract import Weight, each_expert
from trtq.core.dtypes import DTYPES, UNQUANTIZED, Array, from_bytes

_PIECE = 2**24  # values


class WeightView(NamedTuple):
    """Some rows and columns of a stored tensor, perhaps transposed after they are cut out.

    A tensor's first axis is its rows, and all its other axes together are its columns.
    """

    tensor: str
    rows: range
    columns: range
    transposed: bool = False

    @staticmethod
    def whole(tensor: str, shape: Sequence[int]) -> "WeightView":
        return WeightView(tensor, range(math.prod(shape[:1])), range(math.prod(shape[1:])))

    def read(self, tensors: Tensors) -> Array:
        """Its elements in their stored type, mapped from the shard and not copied."""
        stored = tensors.array(self.tensor)
        matrix = stored.reshape(math.prod(stored.shape[:1]), -1)
        part = matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]
        return part.T if self.transposed else part

    def in_blocks(self, tensor: str, block: int) -> "WeightView":
        """The same part of a tensor with one element for every `block` columns of this one.

        That is how packed codes and block scales are stored.
        """
        if self.columns.start % block or self.columns.stop % block:
            raise ValueError(f"{self.columns} of {self.tensor} cuts a block of {block}")
        columns = range(self.columns.start // block, self.columns.stop // block)
        return self._replace(tensor=tensor, columns=columns)

    def pieces(self) -> Iterator["WeightView"]:
        """Views that are small enough to hold in float32, and whose results stack to this one's."""
        along, across = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        step = max(16, _PIECE // len(across) // 16 * 16)
        for start in range(0, len(along), step):
            part = along[start : start + step]
            yield self._replace(columns=part) if self.transposed else self._replace(rows=part)


def weight_pieces(weight: Weight, tensors: Tensors) -> Iterator[Array]:
    """The bytes of a graph's weight, a tensor at a time. They are copied only to change type."""
    for name in each_expert(weight.tensors, weight.experts):
        values = WeightView.whole(name, tensors.table[name].shape).read(tensors)
        if weight.dtype in UNQUANTIZED:
            values = values.astype(DTYPES[weight.dtype].numpy, copy=False)
        yield values.reshape(-1).view(np.uint8)


def weight_bytes(weight: Weight, tensors: Tensors) -> Array:
    pieces = list(weight_pieces(weight, tensors))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def weight_array(weight: Weight, tensors: Tensors) -> Array:
    return from_bytes(weight_bytes(weight, tensors), weight.dtype, weight.shape)

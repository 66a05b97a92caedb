"""Collectives on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx.reference.op_run import OpRun

from trtq.core.dtypes import Array
from trtq.errors import TrtqError
from trtq.graph.collectives import COLLECTIVE
from trtq.runtime.executors.interface import to_numpy

# Given this rank's array, it returns that of each rank in the stage, in order.
Gather = Callable[[Array], list[Array]]


def alone(values: Array) -> list[Array]:
    return [values]


def _reduced(parts: list[Array], reduction: str) -> Array:
    """Every rank sums the same terms in the same order, so all of them get the same bits."""
    stacked = np.stack(parts).astype(np.float32)
    result: Array = (stacked.max(0) if reduction == "max" else stacked.sum(0)).astype(
        parts[0].dtype
    )
    return result


class HostPeers:
    """The collectives of a call list."""

    def __init__(self, gather: Gather) -> None:
        self._gather = gather

    def all_reduce(self, tensor: torch.Tensor, reduction: str) -> None:
        values = to_numpy(tensor)
        values[...] = _reduced(self._gather(values.copy()), reduction)

    def all_gather(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        to_numpy(whole)[...] = np.concatenate(self._gather(to_numpy(part).copy()))


def collective_operator(gather: Gather) -> type[OpRun]:
    def run(
        _: OpRun, x: Array, collective_operation: str, reduce_op: str, nb_rank: int, root: int
    ) -> Any:
        parts = gather(x)
        if len(parts) != nb_rank:
            raise TrtqError(f"A collective for {nb_rank} ranks was run by {len(parts)}.")
        if collective_operation == "all_gather":
            return (np.concatenate(parts),)
        return (_reduced(parts, reduce_op),)

    return type(COLLECTIVE, (OpRun,), {"op_domain": "trt", "_run": run})

"""What the runtime needs of an executor, and the conversions between torch and numpy."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch

from trtq.contract import Phase
from trtq.dtypes import DTYPES, Array

TORCH_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int32": torch.int32,
}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_NUMPY_NAMES = {np.dtype(DTYPES[name].numpy): name for name in TORCH_DTYPES}


class Executor(Protocol):
    device: torch.device

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """One step. `feeds` holds the step's inputs and the pools, and may hold more."""
        ...


# Through bytes, because neither library takes the other's bfloat16 or FP8.


def to_numpy(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.uint8).numpy().view(DTYPES[_NAMES[tensor.dtype]].numpy)


def to_torch(array: Array) -> torch.Tensor:
    raw = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    dtype = TORCH_DTYPES[_NUMPY_NAMES[array.dtype]]
    if not raw.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)

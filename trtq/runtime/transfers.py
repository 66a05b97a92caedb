"""Copies to the device that do not wait for the steps that it is still running."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

ALIGNMENT = 64  # int32s: TensorRT wants each input to start at a multiple of 256 bytes


def staged(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """The result is host memory that torch will not reuse until a copy from it has ended."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> torch.Tensor:
    return staged(np.asarray(values, dtype), device).to(device, non_blocking=True)


def packed(values: list[int], kind: Literal["i", "q"]) -> npt.NDArray[Any]:
    """struct reads a list in a third of the time that numpy takes."""
    array = np.empty(len(values), kind)
    struct.pack_into(f"{len(values)}{kind}", array.data, 0, *values)
    return array


def indices(values: npt.ArrayLike, device: torch.device) -> torch.Tensor:
    """torch waits for the device if it is given a list as an index."""
    return upload(packed(values, "q") if isinstance(values, list) else values, np.int64, device)


class Inbox:
    """Device memory for a step's small inputs. Arrays of the same shapes get the same addresses."""

    def __init__(self, words: int, device: torch.device) -> None:
        self._device, buffer = device, torch.empty(words, dtype=torch.int32, device=device)
        self._layout = functools.lru_cache(1024)(functools.partial(_layout, buffer))

    def upload(self, arrays: Sequence[npt.NDArray[Any]]) -> list[torch.Tensor]:
        """The arrays, of int32 or int64, go in one copy. They last until the next upload."""
        used, starts, tensors = self._layout(*[(array.shape, array.itemsize) for array in arrays])
        host = np.zeros(used.shape, np.int32)
        for array, start in zip(arrays, starts, strict=True):
            words = array.ravel().view(np.int32)
            host[start : start + words.size] = words
        used.copy_(staged(host, self._device), non_blocking=True)
        return tensors


def _layout(
    buffer: torch.Tensor, *arrays: tuple[tuple[int, ...], int]
) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
    starts, tensors, end = [], [], 0
    for shape, itemsize in arrays:
        words = math.prod(shape) * itemsize // 4
        tensor = buffer[end : end + words]
        starts.append(end)
        tensors.append((tensor.view(torch.int64) if itemsize == 8 else tensor).view(shape))
        end += words + -words % ALIGNMENT
    return buffer[:end], starts, tensors

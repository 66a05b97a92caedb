"""Loading and launching a cubin through the CUDA driver."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from trtq_plugins.cubin import Cubin, KernelError

_TYPES = {8: ctypes.c_void_p, 4: ctypes.c_int32}


def _checked(action: str, result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise KernelError(f"CUDA could not {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _load(image: bytes, symbol: str, shared_bytes: int) -> Any:
    """A kernel is loaded once for all its layers, into the current context, and for good."""
    module = _checked(f"load {symbol}", driver.cuModuleLoadData(image))
    function = _checked(f"find {symbol}", driver.cuModuleGetFunction(module, symbol.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(f"give {symbol} its memory", driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Function:
    def __init__(self, cubin: Cubin) -> None:
        self._cubin = cubin
        self._handle = _load(cubin.image, cubin.symbol, cubin.shared_bytes)
        self._types = tuple(_TYPES[size] for size in cubin.parameter_bytes)

    def __call__(self, grid: Sequence[int], arguments: Mapping[str, int], stream: int) -> None:
        """It only queues the kernel, so a CUDA graph can capture the call."""
        cubin = self._cubin
        values = (*(arguments[name] for name in cubin.parameters), 0, 0)
        result = driver.cuLaunchKernel(
            self._handle,
            *grid,
            *(cubin.threads, 1, 1),
            cubin.shared_bytes,
            driver.CUstream(stream),
            (values, self._types),
            0,
        )
        _checked(f"launch {cubin.symbol}", result)

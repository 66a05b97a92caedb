"""NVFP4's rounding for tensors on the CPU, where ModelOpt has only CUDA kernels for it.

Searches and calibrations use it to try roundings. The export is ModelOpt's own on every device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_FP4_MAX, _FP8_MAX, _FP8_MIN = 6.0, 448.0, 2.0**-9


def _to_fp4(x: torch.Tensor) -> torch.Tensor:
    """Round in place. E2M1's step is a half below 2, one below 4 and two above. Ties go to even."""
    size = x.clamp_(-_FP4_MAX, _FP4_MAX).abs()
    step = size.mul_(0.5).floor_().clamp_(0.5, 2.0)
    return x.div_(step).round_().mul_(step)


def round_blocks(
    x: torch.Tensor, largest: torch.Tensor, overall: torch.Tensor, top: float = _FP8_MAX
) -> torch.Tensor:
    """`x` has a block in each row, and `largest` the value that each one's scale is made for."""
    unit = (overall.float().amax() / (_FP4_MAX * top)).clamp(min=torch.finfo().tiny)
    scales = (largest.float().reshape(-1, 1) / (_FP4_MAX * unit)).clamp(_FP8_MIN, _FP8_MAX)
    scales = scales.to(torch.float8_e4m3fn).float() * unit
    return _to_fp4(x.float() / scales).mul_(scales)


def _dynamic(
    kernel: Callable[..., Any], x: torch.Tensor, block: int, amax: torch.Tensor, *rest: Any
) -> Any:
    if x.is_cuda:
        return kernel(x, block, amax, *rest)
    blocks = x.reshape(-1, block)
    return round_blocks(blocks, blocks.abs().amax(-1), amax).to(x.dtype).view(x.shape)


def _static(kernel: Callable[..., Any], x: torch.Tensor, amax: torch.Tensor, *rest: Any) -> Any:
    if x.is_cuda:
        return kernel(x, amax, *rest)
    overall, _, top, dtype, _ = rest
    blocks = x.detach().reshape(amax.numel(), -1)
    return (
        round_blocks(blocks, amax, amax if overall is None else overall, top).to(dtype).view_as(x)
    )


@functools.cache
def install() -> None:
    from modelopt.torch.quantization import tensor_quant
    from modelopt.torch.quantization.nn.modules import tensor_quantizer

    tensor_quant.dynamic_block_quantize_op = functools.partial(
        _dynamic, tensor_quant.dynamic_block_quantize_op
    )
    tensor_quantizer.static_blockwise_fp4_fake_quant = functools.partial(
        _static, tensor_quantizer.static_blockwise_fp4_fake_quant
    )

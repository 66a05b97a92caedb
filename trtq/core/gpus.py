"""GPUs: those that a config can name, and the one in this machine."""

import ctypes
import functools
import re
from dataclasses import dataclass

from trtq.util.messages import brief, nearest

DEFAULT_SM = 120
FP8_SM = 89
FP4_SM = 100

# All that some backend builds for.
SMS: tuple[int, ...] = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    memory: int | None = None  # bytes; unknown for a bare compute capability


# Memory is the size on the data sheet, in GB. A driver reports a little more or less.
CARDS = {
    name: Gpu(name, sm, gigabytes * 10**9)
    for name, sm, gigabytes in (
        ("a10", 86, 24),
        ("rtx3090", 86, 24),
        ("l4", 89, 24),
        ("rtx4090", 89, 24),
        ("rtx5090", 120, 32),
        ("l40", 89, 48),
        ("l40s", 89, 48),
        ("rtx6000ada", 89, 48),
        ("a100", 80, 80),
        ("h100", 90, 80),
        ("rtxpro6000", 120, 96),
        ("gb10", 121, 128),
        ("h200", 90, 141),
        ("b200", 100, 180),
        ("b300", 103, 288),
    )
}


def gpu_named(text: str) -> Gpu:
    """Look up `sm_90`, `9.0`, `H100` or `NVIDIA RTX 4090`. Raises ValueError."""
    key = re.sub(r"nvidia|geforce|[\s_.-]", "", text.lower())
    number = re.fullmatch(r"(?:sm)?(\d{2,3})[af]?", key)
    if number and int(number[1]) in SMS:
        return Gpu(f"sm_{int(number[1])}", int(number[1]))
    if key in CARDS:
        return CARDS[key]
    known = [f"sm_{sm}" for sm in SMS] + list(CARDS)
    guess = nearest(key, known)
    hint = f"; did you mean {guess}?" if guess else "."
    raise ValueError(f"{brief(text)} is not a GPU that trtq knows{hint} Use {', '.join(known)}")


@functools.cache
def local_gpu() -> Gpu | None:
    """CUDA device 0, asked of the driver so that no framework has to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory, name = ctypes.c_size_t(), ctypes.create_string_buffer(256)
    capability_major, capability_minor = 75, 76  # CUdevice_attribute
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), capability_major, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), capability_minor, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return (
        None if failed else Gpu(name.value.decode(), major.value * 10 + minor.value, memory.value)
    )

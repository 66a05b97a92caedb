"""GPUs by name, the one in this machine, and the backend that builds for each."""

import ctypes
import functools
import importlib.metadata
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trtq.environments import find_script, version_beside
from trtq.errors import install_command, installed
from trtq.text import brief, nearest

DEFAULT_SM = 120
FP8_SM = 89
FP4_SM = 100

BACKEND_MODULES = {
    "tensorrt-rtx": "tensorrt_rtx",
    "tensorrt": "tensorrt",
    "tensorrt-llm": "tensorrt_llm",
}
# The builder of TensorRT 10 fails on FP8 and FP4 weights that are an engine's inputs.
_OLDEST = {"tensorrt-rtx": (1, 7), "tensorrt": (11, 0)}
_TENSORRT_LLM_SCRIPTS = ("trtllm-build", "trtllm-serve")  # 1.3 has only the second
BACKEND_SMS: dict[str, tuple[int, ...]] = {
    "tensorrt-rtx": (80, 86, 89, 120, 121),
    "tensorrt": (80, 86, 87, 89, 90, 100, 103, 110, 120, 121),
    "tensorrt-llm": (80, 86, 89, 90, 100, 103, 120, 121),
}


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
    if number and int(number[1]) in BACKEND_SMS["tensorrt"]:
        return Gpu(f"sm_{int(number[1])}", int(number[1]))
    if key in CARDS:
        return CARDS[key]
    known = [f"sm_{sm}" for sm in BACKEND_SMS["tensorrt"]] + list(CARDS)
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


def tensorrt_llm_script() -> Path | None:
    return next(filter(None, map(find_script, _TENSORRT_LLM_SCRIPTS)), None)


def why_no_tensorrt_llm() -> str:
    """For a machine on which `backend_version` finds none."""
    if script := tensorrt_llm_script():
        return (
            f"no Python with TensorRT-LLM was found behind {script} "
            "(put the bin folder of its own environment first on PATH)"
        )
    return (
        "TensorRT-LLM is not installed (use NVIDIA's container, or give it an environment of its "
        "own with trtllm-build on PATH)"
    )


def backend_version(backend: str) -> str | None:
    """The installed version, found without loading the library.

    TensorRT-LLM's is that of its scripts on PATH, which may have a Python environment of their own.
    """
    script = tensorrt_llm_script() if backend == "tensorrt-llm" else None
    if script and (version := version_beside(script, "tensorrt_llm")) is not None:
        return version or None
    for name in (backend, f"{backend}-cu13", f"{backend}-cu12"):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "of unknown version" if installed(BACKEND_MODULES[backend]) else None


def release_of(version: str) -> tuple[int, ...]:
    """`1.3.0rc4` as (1, 3)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def why_unusable(backend: str) -> str | None:
    version = backend_version(backend)
    command = (
        install_command("tensorrt") if backend == "tensorrt" else "pip install -U tensorrt-rtx"
    )
    if version is None:
        return f"{backend} is not installed: run {command}"
    oldest = _OLDEST[backend]
    if () < release_of(version) < oldest:
        return f"{backend} {version} is older than {oldest[0]}.{oldest[1]}: run {command}"
    return None


class Parallel(NamedTuple):
    tensor: int = 1
    expert: int = 1  # on the GPUs of `tensor`
    pipeline: int = 1

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline

    def settings(self) -> dict[str, int]:
        return {f"{kind}_parallel": size for kind, size in self._asdict().items()}

    def __str__(self) -> str:
        return ", ".join(f"{key}: {size}" for key, size in self.settings().items() if size > 1)


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    backend: str
    version: str | None = None  # TensorRT-LLM's, if it is configured or installed
    parallel: Parallel = Parallel()  # noqa: RUF009

    @property
    def is_tensorrt_llm(self) -> bool:
        return self.backend == "tensorrt-llm"

    @property
    def has_plugins(self) -> bool:
        """Whether fused ops become kernels of trtq's own, and not their portable bodies."""
        return self.backend == "tensorrt"

    @property
    def fused_ops(self) -> str:
        return "native" if self.is_tensorrt_llm else "plugin" if self.has_plugins else "portable"

    @property
    def is_local(self) -> bool:
        local = local_gpu()
        return local is not None and local.sm == self.gpu.sm


def choose_target(
    gpu_name: str | None, backend: str, version: str | None = None, *parallel: int
) -> Target:
    gpu = gpu_named(gpu_name) if gpu_name else local_gpu() or gpu_named(f"sm_{DEFAULT_SM}")
    if backend == "tensorrt-llm":
        found = backend_version(backend) or ""
        return Target(
            gpu, backend, version or (found if release_of(found) else None), Parallel(*parallel)
        )
    if backend != "auto":
        return Target(gpu, backend)
    full = Target(gpu, "tensorrt")
    if gpu.sm not in BACKEND_SMS["tensorrt-rtx"] or (
        full.is_local and not why_unusable("tensorrt")
    ):
        return full
    return Target(gpu, "tensorrt-rtx")

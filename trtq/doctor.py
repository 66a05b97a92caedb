"""What this machine can build and run, and what to install for the rest."""

import importlib.metadata
import platform
import shutil
from typing import Any

from trtq import __version__
from trtq.cache import cache_folder
from trtq.deploy.server import find_server
from trtq.errors import TrtqError, install_command, installed
from trtq.files import existing_parent
from trtq.gpus import (
    BACKEND_SMS,
    backend_version,
    local_gpu,
    tensorrt_llm_script,
    why_no_tensorrt_llm,
    why_unusable,
)
from trtq.runtime.availability import why_no_cuda


def examine() -> dict[str, Any]:
    gpu = local_gpu()
    rtx, full = backend_version("tensorrt-rtx"), backend_version("tensorrt")
    llm = backend_version("tensorrt-llm")
    llm_script = tensorrt_llm_script()
    no_gpu = None if gpu else "it needs an NVIDIA GPU and its driver"
    no_full = why_unusable("tensorrt")
    rtx_runs_here = rtx and gpu and gpu.sm in BACKEND_SMS["tensorrt-rtx"]

    def needs(extra: str, *modules: str) -> str | None:
        return None if all(map(installed, modules)) else f"run {install_command(extra)}"

    def versions(*names: str) -> str:
        return ", ".join(f"{name} {_version(name)}" for name in names)

    rtx_targets = ", ".join(f"sm_{sm}" for sm in BACKEND_SMS["tensorrt-rtx"])
    abilities = [
        ("plan", "checkpoints, configs and Hub ids", None),
        (
            "quantize",
            versions("nvidia-modelopt"),
            needs("quantize", "torch", "transformers", "modelopt"),
        ),
        (
            "build with tensorrt-rtx",
            f"{rtx}: {rtx_targets}",
            why_unusable("tensorrt-rtx"),
        ),
        ("compile plugins", versions("triton"), needs("plugins", "triton")),
        (
            "build with tensorrt",
            f"{full}: this GPU",
            "; ".join(filter(None, (no_gpu, no_full))) or None,
        ),
        (
            "build with tensorrt-llm",
            f"{llm}: {llm_script}" if llm_script else f"{llm}",
            None if llm else f"{why_no_tensorrt_llm()}; --until lower needs none",
        ),
        ("run on the CPU", versions("torch", "onnx"), needs("run", "torch")),
        (
            "run engines",
            gpu.name if gpu else "",
            no_gpu or why_no_cuda() or (None if rtx_runs_here else no_full),
        ),
        ("serve", "Triton Inference Server", _why_no_server() or needs("serve", "torch")),
    ]
    cache = cache_folder()
    return {
        "trtq": __version__,
        "python": platform.python_version(),
        "gpu": gpu and {"name": gpu.name, "sm": gpu.sm, "memory_bytes": gpu.memory},
        "cache": {
            "path": str(cache),
            "bytes": sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()),
            "free_bytes": shutil.disk_usage(existing_parent(cache)).free,
        },
        "abilities": [
            {"name": name, "available": remedy is None, "detail": remedy or detail}
            for name, detail, remedy in abilities
        ],
    }


def _why_no_server() -> str | None:
    try:
        find_server()
    except TrtqError as error:
        return str(error)
    return None


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"

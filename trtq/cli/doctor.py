"""`trtq doctor`: what this machine can build and run, and what to install for the rest."""

import platform
import shutil

from trtq.backends.interface import NEEDS_A_GPU, Ability
from trtq.backends.registry import BACKENDS, why_no_backend_runs
from trtq.cli import api_server
from trtq.cli.output import print_json, say, table
from trtq.core.gpus import Gpu, local_gpu
from trtq.core.version import __version__
from trtq.errors import TrtqError
from trtq.runtime.executors.availability import why_no_cuda
from trtq.serve.triton.server import find_server
from trtq.util.cache import cache_folder
from trtq.util.cache_entries import used_bytes
from trtq.util.extras import versions, why_missing
from trtq.util.files import existing_parent
from trtq.util.messages import human_bytes


def doctor(*, as_json: bool) -> None:
    gpu, folder = local_gpu(), cache_folder()
    used, free = used_bytes(), shutil.disk_usage(existing_parent(folder)).free
    abilities = _abilities(gpu)
    if as_json:
        print_json(
            {
                "trtq": __version__,
                "python": platform.python_version(),
                "gpu": gpu and {"name": gpu.name, "sm": gpu.sm, "memory_bytes": gpu.memory},
                "cache": {"path": str(folder), "bytes": used, "free_bytes": free},
                "abilities": [ability._asdict() for ability in abilities],
            }
        )
        return
    say(f"trtq {__version__} on Python {platform.python_version()}", "bold")
    say(f"GPU: {gpu.name}, sm_{gpu.sm}, {human_bytes(gpu.memory or 0)}" if gpu else "GPU: none")
    say(f"Cache: {folder}, {human_bytes(used)} ({human_bytes(free)} free)\n")
    table((name, "yes" if available else "no", detail) for name, available, detail in abilities)


def _abilities(gpu: Gpu | None) -> list[Ability]:
    no_quantize = why_missing("quantize", "torch", "transformers", "modelopt")
    no_engines = why_no_cuda() or why_no_backend_runs(gpu) if gpu else NEEDS_A_GPU
    no_server = _why_no_server() or why_missing("serve", *api_server.ALL_MODULES)
    return [
        Ability("plan", True, "checkpoints, configs and Hub ids"),
        Ability.unless(no_quantize, "quantize", versions("nvidia-modelopt")),
        *(ability for backend in BACKENDS.values() for ability in backend.abilities()),
        Ability.unless(why_missing("run", "torch"), "run on the CPU", versions("torch", "onnx")),
        Ability.unless(no_engines, "run engines", gpu.name if gpu else ""),
        Ability.unless(no_server, "serve", "Triton Inference Server"),
    ]


def _why_no_server() -> str | None:
    try:
        find_server()
    except TrtqError as error:
        return str(error)
    return None

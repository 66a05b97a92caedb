"""The backends by name, and the one that a config or a bundle calls for."""

from trtq.backends.interface import Backend
from trtq.backends.tensorrt.backend import TensorRt, TensorRtRtx
from trtq.backends.tensorrt_llm.backend import TensorRtLlm
from trtq.bundle.store import Bundle
from trtq.config import TargetSection
from trtq.core import gpus
from trtq.core.gpus import DEFAULT_SM, Gpu, gpu_named
from trtq.core.target import Target
from trtq.errors import TrtqError
from trtq.util.messages import brief

_RTX, _FULL, _LLM = TensorRtRtx("segments"), TensorRt("plugins"), TensorRtLlm()
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (_RTX, _FULL, _LLM)}


def backend_of(bundle: Bundle) -> Backend:
    name = bundle.manifest.target.backend
    if name not in BACKENDS:
        raise TrtqError(f"{bundle.folder} is for the backend {brief(name)}. Upgrade trtq.")
    return BACKENDS[name].with_kernels(bundle.manifest.target.kernels)


def refuse_unused_keys(section: TargetSection) -> None:
    """Refuse the keys that the chosen backend would ignore."""
    given = section.model_dump(exclude={"gpu", "backend"}, exclude_defaults=True)
    obeyed = BACKENDS.get(section.backend, _FULL).target_keys  # `auto` is trtq's own engines
    if unused := [key for key in given if key not in obeyed]:
        others = " or ".join(
            f"`backend: {b.name}`" for b in BACKENDS.values() if unused[0] in b.target_keys
        )
        unset = " ".join(f"--set target.{key}=null" for key in unused)
        raise TrtqError(f"`target`: {unused[0]} needs {others}; or give {unset}.")


def choose_target(section: TargetSection) -> tuple[Backend, Target]:
    refuse_unused_keys(section)
    if section.gpu:
        gpu = gpu_named(section.gpu)
    else:
        gpu = gpus.local_gpu() or gpu_named(f"sm_{DEFAULT_SM}")
    backend = backend_for(gpu, section)
    return backend, backend.target(gpu, section)


def backend_for(gpu: Gpu, section: TargetSection) -> Backend:
    backend = BACKENDS.get(section.backend)
    if backend is None:
        needs_full = gpu.sm not in _RTX.sms or section.kernels == "plugins"
        backend = (
            _FULL if needs_full or not _FULL.why_no_build(_FULL.target(gpu, section)) else _RTX
        )
    return backend if section.kernels == "auto" else backend.with_kernels(section.kernels)


def why_no_backend_runs(gpu: Gpu) -> str | None:
    """Why no installed library can run engines on this GPU, if none can."""
    return None if gpu.sm in _RTX.sms and _RTX.installed_version() else _FULL.why_unusable()

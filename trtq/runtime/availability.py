"""Whether this machine can run a bundle's engines. Loads torch only once a GPU is found."""

from trtq.bundle import Bundle
from trtq.errors import TrtqError, install_command, installed
from trtq.gpus import backend_version, local_gpu


def why_no_engine(bundle: Bundle) -> str | None:
    target, gpu = bundle.manifest.target, local_gpu()
    if bundle.manifest.tensorrt_llm:
        return "TensorRT-LLM runs this bundle on GPUs; `trtq inspect BUNDLE` has the commands"
    if not bundle.manifest.engines:
        return "the bundle has no engines; `trtq build BUNDLE` adds them"
    if gpu is None:
        return "this machine has no NVIDIA GPU"
    if gpu.sm != target.sm:
        return (
            f"the engines are for sm_{target.sm}, and this GPU is {gpu.name} (sm_{gpu.sm}); "
            f"`trtq build BUNDLE --set target.gpu=sm_{gpu.sm}` rebuilds them"
        )
    version = backend_version(target.backend)
    if version != target.version:
        return (
            f"the engines are from {target.backend} {target.version}, and this machine has "
            f"{version or 'none'}; install that version, or rebuild them with `trtq build BUNDLE`"
        )
    return why_no_cuda()


def require_engine(bundle: Bundle) -> None:
    if reason := why_no_engine(bundle):
        raise TrtqError(
            f"The engines cannot run here: {reason}. The reference executor runs the same graph on "
            "the CPU: give --executor reference, or set TRTQ_EXECUTOR=reference for tritonserver."
        )


def why_no_cuda() -> str | None:
    if not installed("torch"):
        return f"torch is not installed; run {install_command('run')}"
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use the GPU; install a CUDA build of it"
    return None

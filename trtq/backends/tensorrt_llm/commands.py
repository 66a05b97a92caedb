"""The commands that finish and serve a bundle's `tensorrt_llm` folder, from inside it."""

import shlex
from pathlib import Path

from trtq.backends.tensorrt_llm import serve
from trtq.bundle.layout import EXPORT, EXPORT_OPTIONS
from trtq.bundle.manifest import Export

# Triton's images, by the TensorRT-LLM in them. Engines load only under the one that built them.
_TRITON_TAGS = {"1.0.0": "25.10", "1.1.0": "26.02", "1.2.0": "26.03", "1.2.1": "26.07"}
_IMAGES = "nvcr.io/nvidia"
_BLS_THREADS = 32  # the Python backend's default


def build_command(export: Export, checkpoint: str, engines: str) -> list[str]:
    paths = ["--checkpoint_dir", checkpoint, "--output_dir", engines]
    return ["trtllm-build", *paths, *export.build_flags]


def triton_command(export: Export) -> list[str]:
    command = ["tritonserver", "--model-repository=triton"]
    if export.route == "engines":
        # Up to a batch of calls from `text` each hold a thread until their first token. The
        # running streams send their responses on the same threads, so they need some more.
        batch = int(export.build_flags[export.build_flags.index("--max_batch_size") + 1])
        if batch > _BLS_THREADS // 2:
            command.append(f"--backend-config=python,thread-pool-size={batch + _BLS_THREADS}")
    return command


def _serve_arguments(export: Export) -> list[str]:
    """The first bundles record none, and have a file of options only on the PyTorch route."""
    if export.serve_arguments or export.route == "engines":
        return export.serve_arguments
    return ["checkpoint", serve.options_flag(export.version), EXPORT_OPTIONS]


def in_container(bundle: Path, export: Export) -> dict[str, str]:
    """Give those of `build`, `triton` and `serve` that the route and the version have."""
    tag = _TRITON_TAGS.get(export.version)
    release = f"{_IMAGES}/tensorrt-llm/release:{export.version}"
    triton = tag and f"{_IMAGES}/tritonserver:{tag}-trtllm-python-py3"
    source = f"src={bundle.absolute() / EXPORT}".replace('"', '""')  # --mount takes CSV
    quote = '"' if any(character in source for character in ',"\n') else ""
    mount = f"type=bind,{quote}{source}{quote},dst=/model"

    def docker(image: str, command: list[str], *flags: str) -> str:
        # Triton keeps prompts in shared memory, where `--ipc host` would show them to every user.
        start = ["docker", "run", "--rm", "--gpus", "all", "--shm-size", "16g", "--mount", mount]
        return shlex.join([*start, "--workdir", "/model", *flags, image, *command])

    port, commands = ("--publish", "127.0.0.1:8000:8000"), {}
    is_engines = export.route == "engines"
    image = (triton or release) if is_engines else release
    if is_engines:
        commands["build"] = docker(image, build_command(export, "checkpoint", "engines"))
    if arguments := _serve_arguments(export):
        commands["serve"] = docker(image, ["trtllm-serve", *arguments, "--host", "0.0.0.0"], *port)
    if triton:
        spawns = is_engines and export.gpus > 1  # a process for each rank
        orchestrator = ["--env", "TRTLLM_ORCHESTRATOR=1"] if spawns else []
        commands["triton"] = docker(triton, triton_command(export), *port, *orchestrator)
    return commands

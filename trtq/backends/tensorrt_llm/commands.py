"""The commands that finish and serve a bundle's `tensorrt_llm` folder, from inside it."""

import shlex
from pathlib import Path

from trtq.bundle import TENSORRT_LLM, Handover
from trtq.gpus import release_of

# Triton's images, by the TensorRT-LLM in them. Engines load only under the one that built them.
_TRITON_TAGS = {"1.0.0": "25.10", "1.1.0": "26.02", "1.2.0": "26.03", "1.2.1": "26.07"}
_IMAGES = "nvcr.io/nvidia"
_TRITON = ["tritonserver", "--model-repository=triton"]


def build_command(handover: Handover, checkpoint: str, engines: str) -> list[str]:
    paths = ["--checkpoint_dir", checkpoint, "--output_dir", engines]
    return ["trtllm-build", *paths, *handover.build_flags]


def in_container(bundle: Path, handover: Handover) -> dict[str, str]:
    """By purpose: `build`, `triton` and `serve`, where the route and the version have them."""
    tag = _TRITON_TAGS.get(handover.version)
    release = f"{_IMAGES}/tensorrt-llm/release:{handover.version}"
    triton = tag and f"{_IMAGES}/tritonserver:{tag}-trtllm-python-py3"
    source = f"src={bundle.absolute() / TENSORRT_LLM}".replace('"', '""')  # --mount takes CSV
    quote = '"' * any(character in source for character in ',"\n')
    mount = f"type=bind,{quote}{source}{quote},dst=/model"

    def docker(image: str, command: list[str], *options: str) -> str:
        start = ["docker", "run", "--rm", "--gpus", "all", "--ipc", "host", "--mount", mount]
        return shlex.join([*start, "--workdir", "/model", *options, image, *command])

    port, commands = ("--publish", "127.0.0.1:8000:8000"), {}
    if handover.route == "engines":
        commands["build"] = docker(
            triton or release, build_command(handover, "checkpoint", "engines")
        )
    else:
        flag = "--config" if release_of(handover.version) >= (1, 3) else "--extra_llm_api_options"
        serve = ["trtllm-serve", "checkpoint", flag, "llm_api.yaml", "--host", "0.0.0.0"]
        commands["serve"] = docker(release, serve, *port)
    if triton:
        spawns = handover.route == "engines" and handover.gpus > 1  # a process for each rank
        commands["triton"] = docker(
            triton, _TRITON, *port, *["--env", "TRTLLM_ORCHESTRATOR=1"] * spawns
        )
    return commands

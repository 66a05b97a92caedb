"""A small case on a GPU, under NVIDIA's compute-sanitizer. That program runs this module."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from devtools.gpu.isolated import Result
from devtools.kernels.checks import Device, check_small

_OPTIONS = (
    *("--tool", "memcheck"),
    *("--error-exitcode", "86"),  # by default it exits with 0 whatever it finds
    *("--padding", "4096"),  # so that running over one allocation does not reach the next
    *("--report-api-errors", "no"),  # cuda-bindings asks for functions that a driver may lack
    *("--target-processes", "application-only"),  # and not the compiler
    *("--print-limit", "3"),
    *("--show-backtrace", "device"),
)


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin")


def not_run(device: Device) -> Iterator[Result]:
    reason = "it needs a GPU" if find_sanitizer() else "it is not on PATH or in CUDA_HOME"
    yield Result("", "not run", reason)


def check_memory(device: Device, sanitizer: str, name: str) -> Iterator[Result]:
    run = subprocess.run(
        [sanitizer, *_OPTIONS, sys.executable, "-m", __name__, str(device.sm), name],
        cwd=Path(__file__).parents[2],
        # torch would cut all its tensors from a few allocations, and hide their ends.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(run.stdout, flush=True)  # into the check's log
    said = re.findall(r"^=+ +(?!COMPUTE-SANITIZER)(\S.*)", run.stdout, re.M)
    if refusal := next((line for line in said if "Device not supported" in line), None):
        yield Result("", "not run", refusal)
    elif run.returncode == 0 and "ERROR SUMMARY: 0 errors" in said:
        yield Result("", "passed", "0 errors")
    else:
        yield Result("", "failed", "; ".join([f"status {run.returncode}", *said[:2]]))


if __name__ == "__main__":
    is_rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    results = list(check_small(Device(int(sys.argv[1]), is_rehearsal), sys.argv[2]))
    print(*results, sep="\n")
    sys.exit(any(result.status == "failed" for result in results))

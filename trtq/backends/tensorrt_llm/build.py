"""Running `trtllm-build`: its progress is shown, its log is kept, and it never outlives trtq."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtq.backends.tensorrt_llm.commands import build_command
from trtq.bundle.manifest import Export
from trtq.errors import TrtqError
from trtq.util.environments import find_script, script_environment
from trtq.util.messages import brief
from trtq.util.processes import Process, supervised
from trtq.util.progress import Update

LOG = "build.log"
_PATIENCE = "3600"  # seconds without a line of output


def run_builder(export: Export, checkpoint: Path, out: Path, log: Path, update: Update) -> None:
    """Fill `out` with the engines, their config and the log. After a failure, `log` stays."""
    patience = os.environ.get("TRTQ_BUILD_TIMEOUT") or _PATIENCE
    if not (patience.isdecimal() and len(patience) < 10):
        raise TrtqError(f"TRTQ_BUILD_TIMEOUT is {brief(patience)}. Use a whole number of seconds.")
    # It finds quant_cfg.json by editing the checkpoint's path, so that path is kept plain.
    cache = ["--output_timing_cache", str(out / "timing.cache")]
    command = [*build_command(export, checkpoint.name, str(out)), *cache]
    log.parent.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {
        "executable": find_script(command[0]),  # PATH may be relative to the working folder
        "cwd": checkpoint.parent,
        "env": script_environment() | {"PYTHONUNBUFFERED": "1"},
    }
    with log.open("wb") as writer, supervised(command, stdout=writer, **options) as process:
        failure = _follow(process, log, export.gpus, int(patience), update)

    expected = ["config.json", *(f"rank{rank}.engine" for rank in range(export.gpus))]
    missing = [name for name in expected if not (out / name).is_file()]
    if failure or missing:
        cause = failure or f"it wrote no {missing[0]}."
        raise TrtqError(f"trtllm-build failed: {cause}\nIts output is in {log}")
    (out / "timing.cache").unlink(missing_ok=True)
    shutil.move(log, out / LOG)


def _follow(process: Process, log: Path, ranks: int, patience: int, update: Update) -> str | None:
    """Wait for it, and say what went wrong."""
    done, last, heard = 0, "", time.monotonic()
    with log.open(errors="replace") as reader:
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            for line in filter(None, map(str.strip, reader.readlines())):
                last, heard = line[-500:], time.monotonic()
                done += "Total time of building" in line and "all engines" not in line
                update(f"rank {min(done, ranks - 1)}", min(done, ranks), ranks)
            if (status := process.returncode) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                return f"it {how}: {last}" if status else None
            if time.monotonic() - heard > patience:
                return f"it was silent for {patience} s. Raise TRTQ_BUILD_TIMEOUT if it needs more."

"""Heavy work in a child process: its crash is an error message, and its memory comes back."""

import ctypes
import errno
import json
import os
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from trtq.errors import TrtqError
from trtq.progress import Update

_PROGRESS, _ERROR = "@trtq-progress ", "@trtq-error "
_PR_SET_PDEATHSIG = 1


def run_child(module: str, job: dict[str, Any], what: str, log: Path, update: Update) -> None:
    """Run `python -m module` on a job. Its output is kept in `log` if it fails."""
    # The child imports exactly what this process does, whatever the working folder holds.
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    lines: deque[str] = deque(maxlen=2000)
    message = None
    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, json.dumps(job)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": path},
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if line.startswith(_PROGRESS):
                    update(*json.loads(line.removeprefix(_PROGRESS)))
                elif line.startswith(_ERROR):
                    message = json.loads(line.removeprefix(_ERROR))
                else:
                    lines.append(line)
        except BaseException:
            child.kill()
            raise
    if child.returncode == 0:
        return
    if child.returncode == -signal.SIGKILL:
        message = "it was killed, most often for lack of memory. Free some, or lower the limits."
    elif child.returncode < 0:
        message = f"it crashed with {signal.Signals(-child.returncode).name}."
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(lines))
        kept = f" Its output is in {log}"
    except OSError:
        kept = ""
    raise TrtqError(f"{what} failed: {message or f'it exited with {child.returncode}.'}{kept}")


def report(doing: str, done: int = 0, total: int = 0) -> None:
    print(f"\n{_PROGRESS}{json.dumps([doing, done, total])}", flush=True)


def serve(work: Callable[..., None]) -> NoReturn:
    """The child's side: run `work` on the job, and die if the parent does."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = 0
    try:
        work(**json.loads(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        message = str(error).strip()[:1500]
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = "the disk is full. Make room, or set TRTQ_CACHE to a folder on another disk."
        elif not isinstance(error, TrtqError):
            message = f"{type(error).__name__}: {message}"
        print(f"\n{_ERROR}{json.dumps(message)}")
        status = 1
    sys.stdout.flush()
    os._exit(status)  # unloading TensorRT or torch takes seconds, and can crash

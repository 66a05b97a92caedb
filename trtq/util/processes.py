"""Starting and ending child processes. `child.py` gives them jobs, and `confined.py` calls."""

import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

Process = Popen[str]
_PR_SET_PDEATHSIG = 1
_PIPES: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
# A child calls this. The kernel then kills it when the thread that started it ends.
die_with_parent = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def start(command: Sequence[str | Path], **options: Any) -> Process:
    """`options` are Popen's. By default the child reads nothing, and prints into one pipe."""
    return Popen(command, text=True, errors="replace", **_PIPES | options)


def start_module(module: str, *arguments: str, env: Mapping[str, str], **options: Any) -> Process:
    """The child imports exactly what this process does, whatever the working folder holds."""
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *arguments]
    return start(command, env={**os.environ, "PYTHONPATH": path, **env}, **options)


@contextmanager
def supervised(
    command: Sequence[str], prepare: Callable[[], object] = lambda: None, **options: Any
) -> Iterator[Process]:
    """Run another's program until the block ends, which also kills all that the program started.

    It has its own process group, so Ctrl-C does not reach it. `prepare` runs in the child.
    """
    process = start(
        command, process_group=0, preexec_fn=lambda: (die_with_parent(), prepare()), **options
    )
    try:
        yield process
    finally:
        kill_group(process.pid)
        process.wait()


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def run_in_fork(work: Callable[[], object]) -> int:
    """Do `work` in a copy of this process, and return its status: negative for a signal."""
    if not (fork := os.fork()):
        try:
            die_with_parent()
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])

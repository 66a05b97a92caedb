"""Heavy work in a child process: its crash is an error message, and its memory comes back."""

import ctypes
import errno
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn, Self

from trtq.errors import NoRoomError, TrtqError
from trtq.util.progress import Update
from trtq.util.threads import in_thread

_PROGRESS, _ERROR = "@trtq-progress ", "@trtq-error "
_PR_SET_PDEATHSIG = 1
_QUERY_PERSONALITY, _ADDR_NO_RANDOMIZE = 0xFFFFFFFF, 0x0040000
# With malloc's caches off, an allocation that is soon freed leaves no trace in the heap's layout.
_REPEATABLE = {
    "PYTHONHASHSEED": "0",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@contextmanager
def _fixed_addresses() -> Iterator[None]:
    """Start children at the same addresses each time, where the system allows it.

    TensorRT orders an engine's shape arithmetic by the addresses of its own objects, so only
    then do two builds give the same bytes.
    """
    personality = ctypes.CDLL(None).personality
    before = personality(_QUERY_PERSONALITY)
    personality(before | _ADDR_NO_RANDOMIZE)
    try:
        yield
    finally:
        personality(before)


@dataclass(frozen=True)
class ChildJob(ABC):
    """Work for a child, which runs the module that defines the job. Its fields travel as JSON."""

    @abstractmethod
    def run(self) -> None:
        """Called in the child."""


class Children:
    """Runs children, from any thread. Leaving the block kills those that are still running."""

    def __init__(self, *, repeatable: bool = True, secrets: Mapping[str, str] = {}) -> None:
        """A `repeatable` child has the same heap each time, which makes it slower.

        `secrets` go into its environment, since anyone can read a job in its command line.
        """
        self._repeatable, self._secrets = repeatable, dict(secrets)
        self._lock = threading.Lock()
        self._started: list[subprocess.Popen[str]] | None = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            for process in self._started or ():
                process.kill()
            self._started = None

    def _start(self, job: ChildJob) -> subprocess.Popen[str]:
        # The child imports exactly what this process does, whatever the working folder holds.
        path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
        module, fields = type(job).__module__, json.dumps(asdict(job))
        settings: dict[str, str] = _REPEATABLE if self._repeatable else {}
        with self._lock, _fixed_addresses() if self._repeatable else nullcontext():
            if self._started is None:
                raise TrtqError("The build was interrupted.")
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, fields, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": path} | settings | self._secrets,
                text=True,
                errors="replace",
            )
            self._started.append(process)
            return process

    def run(self, job: ChildJob, what: str, log: Path, update: Update) -> None:
        """If the job fails, its output is kept in `log`, and the error begins with `what`."""
        in_thread(lambda: self._follow(self._start(job), what, log, update))

    def _follow(
        self, process: "subprocess.Popen[str]", what: str, log: Path, update: Update
    ) -> None:
        """Blocks on the child's output, so it is no work for the main thread."""
        lines: deque[str] = deque(maxlen=2000)
        message, is_short = None, False
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                if line.startswith(_PROGRESS):
                    update(*json.loads(line.removeprefix(_PROGRESS)))
                elif line.startswith(_ERROR):
                    message, is_short = json.loads(line.removeprefix(_ERROR))
                else:
                    lines.append(line)
        status = process.wait()
        if status == 0:
            return
        if status == -signal.SIGKILL:
            message = (
                "it was killed, most often for lack of memory. Free some, or lower the limits."
            )
        elif status < 0:
            message = f"it crashed with {signal.Signals(-status).name}."
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch(0o600)
            log.chmod(0o600)  # it may quote prompts or calibration text
            log.write_text("".join(lines))
            kept = f"\nIts output is in {log}"
        except OSError:
            kept = ""
        kind = NoRoomError if is_short or status == -signal.SIGKILL else TrtqError
        raise kind(f"{what} failed: {message or f'it exited with {status}.'}{kept}")


def report(doing: str, done: int = 0, total: int = 0) -> None:
    print(f"\n{_PROGRESS}{json.dumps([doing, done, total])}", flush=True)


def die_with_parent(number: int) -> Callable[[], object]:
    """A call for a child to make, after which its parent's death sends it a signal."""
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(number))


def serve(kind: type[ChildJob]) -> NoReturn:
    """The child's side: run the job that it was given, and die if the parent does."""
    die_with_parent(signal.SIGKILL)()
    if os.getppid() != int(sys.argv[2]):
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _end_after(lambda: kind(**json.loads(sys.argv[1])).run())


def in_fork(work: Callable[[], None]) -> None:
    """In a child: do a part of its job, and keep nothing of it. A failure ends the whole child."""
    if (fork := os.fork()) == 0:
        die_with_parent(signal.SIGKILL)()
        _end_after(work)
    if (status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])) < 0:
        signal.raise_signal(-status)
    if status:
        os._exit(status)


def _end_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except Exception as error:
        traceback.print_exception(error)
        message = str(error).strip()[:1500]
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if is_full:
            message = "the disk is full. Make room, or set TRTQ_CACHE to a folder on another disk."
        elif not isinstance(error, TrtqError):
            message = f"{type(error).__name__}: {message}"
        fail(message, is_short=is_full or isinstance(error, NoRoomError | MemoryError))
    sys.stdout.flush()
    os._exit(0)  # unloading TensorRT or torch takes seconds, and can crash


def fail(message: str, *, is_short: bool = False) -> NoReturn:
    """End a child at once, from any thread. `is_short` says that it lacked memory or disk."""
    try:
        print(f"\n{_ERROR}{json.dumps([message, is_short])}", flush=True)
    finally:
        os._exit(1)

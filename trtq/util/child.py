"""Heavy work in a child process: its crash is an error message, and its memory comes back."""

import ctypes
import errno
import json
import os
import signal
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
from trtq.util.processes import Process, die_with_parent, run_in_fork, start_module
from trtq.util.progress import Update
from trtq.util.threads import in_thread

_PROGRESS, _ERROR = "@trtq-progress ", "@trtq-error "
_KILLED = "it was killed, most often for lack of memory. Free some, or lower the limits."
_QUERY_PERSONALITY, _ADDR_NO_RANDOMIZE = 0xFFFFFFFF, 0x0040000
# With malloc's caches off, an allocation that is soon freed leaves no trace in the heap's layout.
_REPEATABLE = {
    "PYTHONHASHSEED": "0",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


class ChildCrashed(TrtqError):
    """A signal ended the child, so it could not say why."""


class _Killed(ChildCrashed, NoRoomError):
    """The signal was SIGKILL."""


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
    """The child runs the module that defines its job, and gets the job's fields as JSON."""

    @abstractmethod
    def run(self) -> None: ...


class Children:
    """Any thread may run a child. Leaving the block kills those that are still running."""

    def __init__(self, *, repeatable: bool = True, secrets: Mapping[str, str] = {}) -> None:
        """A `repeatable` child has the same heap each time, which makes it slower.

        `secrets` go into its environment, since anyone can read a job in its command line.
        """
        self._repeatable, self._secrets = repeatable, dict(secrets)
        self._lock = threading.Lock()
        self._started: list[Process] | None = []

    def __enter__(self) -> Self:
        return self

    def kill(self, *_: object) -> None:
        with self._lock:
            for process in self._started or ():
                process.kill()
            self._started = None

    __exit__ = kill

    def _start(self, job: ChildJob) -> Process:
        arguments = type(job).__module__, json.dumps(asdict(job)), str(os.getpid())
        env = _REPEATABLE | self._secrets if self._repeatable else self._secrets
        with self._lock, _fixed_addresses() if self._repeatable else nullcontext():
            if self._started is None:
                raise TrtqError("The build was interrupted.")
            try:
                self._started.append(process := start_module(*arguments, env=env))
            except OSError as error:
                raise NoRoomError(
                    f"No process could be started: {error.strerror}. Free some memory, or raise "
                    "the limits on processes and open files."
                ) from None
            return process

    def run(self, job: ChildJob, what: str, log: Path, update: Update) -> None:
        """If the job fails, its output is kept in `log`, and the error begins with `what`."""
        in_thread(lambda: self._follow(self._start(job), what, log, update))

    def _follow(self, process: Process, what: str, log: Path, update: Update) -> None:
        """This blocks on the child's output, so it is no work for the main thread."""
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
        kind = NoRoomError if is_short else TrtqError
        if status == -signal.SIGKILL:
            kind, message = _Killed, _KILLED
        elif status < 0:
            kind, message = ChildCrashed, f"it crashed with {signal.Signals(-status).name}."
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch(0o600)
            log.chmod(0o600)  # it may quote prompts or calibration text
            log.write_text("".join(lines))
            kept = f"\nIts output is in {log}"
        except OSError:
            kept = ""
        raise kind(f"{what} failed: {message or f'it exited with {status}.'}{kept}")


def report(doing: str, done: int = 0, total: int = 0) -> None:
    print(f"\n{_PROGRESS}{json.dumps([doing, done, total])}", flush=True)


def serve(kind: type[ChildJob]) -> NoReturn:
    """Run the job that this child was given, and die if the parent does."""
    die_with_parent()
    if os.getppid() != int(sys.argv[2]):
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _end_after(lambda: kind(**json.loads(sys.argv[1])).run())


def in_fork(work: Callable[[], None]) -> None:
    """Do a part of a child's job, and keep none of its memory. A failure ends the whole child."""
    if (status := run_in_fork(lambda: _end_after(work))) < 0:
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

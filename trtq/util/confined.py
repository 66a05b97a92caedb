"""Calling a function in one of a few child processes, each held to limits of time and memory.

It is for work that a checkpoint or a client shapes, and that may loop or crash. The function's
module must call `answer` when it is run as a program. The children end when their parent does.
"""

import atexit
import json
import math
import queue
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE
from typing import Any, NoReturn

import psutil

from trtq.util.processes import Process, run_in_fork, start_module

SECONDS = 2  # of CPU time, so that a busy machine refuses nothing more
MEMORY = 2**30
MAX_SLOW = 4  # calls that run in a slow lane or wait for it
_TOO_SLOW = f"it ran for more than {SECONDS} s"
_TOO_LARGE = "it is too large or too deeply nested"
_MAX_CHILDREN = 4
_PATIENCE_SECONDS = 0.25  # with the busy children, before another is started


class Refused(Exception):
    """The call passed a limit, or the function raised this. The message is a clause."""


class TooSlow(Refused):
    """The call passed its limit of time."""


class Busy(Exception):
    """The call is slow, and so are too many others."""


class Confined:
    """Any thread may call it, with arguments that JSON can hold."""

    def __init__(
        self, module: str, seconds: float = SECONDS, children: int = _MAX_CHILDREN
    ) -> None:
        self._module, self._seconds, self._children = module, seconds, children
        self._idle: queue.SimpleQueue[Process] = queue.SimpleQueue()
        self._started: set[Process] = set()
        self._lock = threading.Lock()
        atexit.register(self._discard_idle)

    def __call__(self, *arguments: object) -> Any:
        question = json.dumps([self._seconds, arguments], default=dict)
        child, line = self._take(), ""
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError):
                print(question, file=child.stdin, flush=True)
                line = child.stdout.readline()
        finally:
            if is_whole := line.endswith("\n"):
                self._idle.put(child)
            else:
                self._discard(child)
        if is_whole:
            result, refusal = json.loads(line)
            if refusal is not None:
                raise (TooSlow if refusal == _TOO_SLOW else Refused)(refusal)
            return result
        if child.returncode == -signal.SIGXCPU:
            raise TooSlow(_TOO_SLOW)
        if -child.returncode in (signal.SIGSEGV, signal.SIGABRT):
            raise Refused(_TOO_LARGE)
        raise RuntimeError(f"The process for {self._module} ended with {child.returncode}.")

    def _take(self) -> Process:
        while True:
            with suppress(queue.Empty):
                child = self._idle.get(timeout=_PATIENCE_SECONDS if self._started else 0)
                if child.poll() is None:
                    return child
                self._discard(child)
            with self._lock:
                if len(self._started) < self._children:
                    self._started.add(child := self._start())
                    return child

    def _start(self) -> Process:
        # It outlives the thread that starts it, and ends with its input. Ctrl-C is for the parent.
        env = {"OPENBLAS_NUM_THREADS": "1"}
        return start_module(self._module, env=env, stdin=PIPE, stderr=DEVNULL, process_group=0)

    def _discard(self, child: Process) -> None:
        with suppress(BrokenPipeError), child:
            child.kill()
        self._started.discard(child)

    def _discard_idle(self) -> None:
        while not self._idle.empty():
            self._discard(self._idle.get())


class TwoLanes:
    """A call that is not quick starts again in the one child for slow calls."""

    def __init__(self, module: str, quick_seconds: float) -> None:
        self._quick, self._slow = Confined(module, quick_seconds), Confined(module, children=1)
        self._places = threading.Semaphore(MAX_SLOW)

    def __call__(self, *arguments: object) -> Any:
        with suppress(TooSlow):
            return self._quick(*arguments)
        if not self._places.acquire(blocking=False):
            raise Busy
        try:
            return self._slow(*arguments)
        finally:
            self._places.release()


class _OutOfTime(BaseException):
    """Libraries catch an Exception in places."""


def answer(function: Callable[..., object], *, forks: bool = False) -> None:
    """Make one call for each line of this child's input. Do slow imports first.

    Native code cannot be interrupted. If the child `forks` for each call, that fork is ended on
    time, and no new child has to start.
    """
    answers, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGPROF, signal.SIG_DFL if forks else _give_up)
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_AS, psutil.Process().memory_info().vms + MEMORY)

    def reply(outcome: tuple[object, str | None]) -> None:
        print(json.dumps(outcome), file=answers, flush=True)

    def call(line: str) -> None:
        reply(_outcome(function, *json.loads(line)))

    for line in sys.stdin:
        if not forks:
            call(line)
        elif status := run_in_fork(partial(call, line)):
            reply((None, _TOO_SLOW if status == -signal.SIGPROF else _TOO_LARGE))


def _outcome(
    function: Callable[..., object], seconds: float, arguments: list[Any]
) -> tuple[object, str | None]:
    # The timer cannot interrupt one long operation, such as a huge sum. Then the kernel ends us.
    _lower(resource.RLIMIT_CPU, math.ceil(time.process_time()) + math.ceil(seconds) + 1)
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            return function(*arguments), None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return None, _TOO_SLOW
    except MemoryError:
        return None, f"it took more than {MEMORY >> 30} GiB of memory"
    except Refused as refusal:
        return None, str(refusal)


def _give_up(*_: object) -> NoReturn:
    raise _OutOfTime


def _lower(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))

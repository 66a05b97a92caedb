"""Compiling a grammar in a child process first. Some schemas make llguidance loop or crash."""

import functools
import hashlib
import resource
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLTokenizer

from trtq.util.confined import Refused, TwoLanes, answer

QUICK_SECONDS = 0.1  # most schemas take a millisecond
_STACK = 2**20  # half of the least that a thread of the model has
_in_child = TwoLanes(__name__, QUICK_SECONDS)
_finding = threading.Lock()


class GrammarCost(NamedTuple):
    is_slow: bool
    memory: int  # bytes


@dataclass
class _Trial:
    """Requests with one grammar share it, whether they come together or later."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: GrammarCost | str | None = None  # text for a refusal


@functools.lru_cache(1024)
def _trial(digest: bytes) -> _Trial:
    return _Trial()


def survive(grammar: str) -> GrammarCost:
    """Raise `Refused` if the grammar is not safe to compile, or `Busy`. It may still be wrong."""
    with _finding:
        trial = _trial(hashlib.sha256(grammar.encode()).digest())
    with trial.lock:
        if trial.outcome is None:
            try:
                trial.outcome = GrammarCost(*_in_child(grammar))
            except Refused as refusal:
                trial.outcome = str(refusal)
    if isinstance(trial.outcome, str):
        raise Refused(trial.outcome)
    return trial.outcome


def _compile(tokens: LLTokenizer, grammar: str) -> GrammarCost:
    began, before = time.process_time(), psutil.Process().memory_info().vms
    matcher = LLMatcher(tokens, grammar, log_level=0)
    matcher.compute_bitmask()
    memory = max(0, psutil.Process().memory_info().vms - before)
    return GrammarCost(time.process_time() - began > QUICK_SECONDS, memory)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK, _STACK))
    answer(functools.partial(_compile, LLTokenizer("byte")), forks=True)

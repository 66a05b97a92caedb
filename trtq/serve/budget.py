"""Limits on what all open requests may hold together."""

import threading
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field

from trtq.serve.protocol import StatusError


@dataclass
class Budget:
    limit: int
    small: int  # what one request may hold even past the limit
    refusal: str
    used: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Share:
    """One request's part of a budget, which `closing` gives back. Any thread may use it."""

    def __init__(self, budget: Budget, closing: ExitStack | AsyncExitStack) -> None:
        self._budget, self._held = budget, 0
        closing.callback(self.release)

    def add(self, amount: int) -> None:
        budget = self._budget
        with budget.lock:
            is_large = self._held + amount > budget.small
            if amount and is_large and budget.used + amount > budget.limit:
                raise StatusError(429, budget.refusal)
            self._held += amount
            budget.used += amount

    def release(self, amount: int | None = None) -> None:
        with self._budget.lock:
            amount = self._held if amount is None else min(amount, self._held)
            self._held -= amount
            self._budget.used -= amount

"""Continuous batching: who is admitted, and whose tokens the next step takes. No tensors."""

from collections import deque
from dataclasses import dataclass, field

from trtq.errors import TrtqError
from trtq.runtime.allocator import Allocator, Lease


class QueueFull(TrtqError):
    pass


def require_room(allocator: Allocator, prompt: int, spare: int) -> None:
    if prompt + spare > allocator.longest:
        short = allocator.longest < allocator.contract.max_seq_len
        raise TrtqError(
            f"The prompt has {prompt:,} tokens, and there is room for "
            f"{allocator.longest - spare:,}. Shorten it, or "
            + ("free more memory for the caches." if short else "raise limits.max_seq_len.")
        )


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    lease: Lease | None = None
    tokens: list[int] = field(default_factory=list)  # generated so far

    @property
    def prompt_left(self) -> int:
        return max(0, len(self.prompt) - (self.lease.position if self.lease else 0))


class Scheduler:
    """Admits strictly in order of arrival, so a long request is never passed over."""

    def __init__(self, allocator: Allocator, max_queue: int) -> None:
        self._allocator, self._contract, self._max_queue = allocator, allocator.contract, max_queue
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._prefilled_last = False

    def add(self, job: Job) -> None:
        """A job that asks for more tokens than there is room for stops at the end of the room."""
        require_room(self._allocator, len(job.prompt), 1)
        job.max_tokens = min(job.max_tokens, self._allocator.longest - len(job.prompt))
        self.waiting.append(job)
        self._admit()
        if len(self.waiting) > self._max_queue:
            self.waiting.pop()
            raise QueueFull(
                f"The queue is full: {self._max_queue:,} requests are waiting. Try again later."
            )

    def remove(self, job: Job) -> None:
        """Finished or cancelled. Removing a job twice does nothing."""
        if job.lease:
            self._allocator.release(job.lease)
            self.running.remove(job)
            job.lease = None
        elif job in self.waiting:
            self.waiting.remove(job)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._contract.max_batch_size:
            job = self.waiting[0]
            tokens = len(job.prompt) + job.max_tokens - 1  # the last token is never fed
            if not self._allocator.has_room(tokens):
                return
            job.lease = self._allocator.reserve(tokens)
            self.running.append(self.waiting.popleft())

    def plan(self) -> list[tuple[Job, list[int]]]:
        """The next step's rows. Prompts and decoding take turns, so neither stalls the other."""
        self._admit()
        prompts = [job for job in self.running if job.prompt_left]
        can_decode = len(prompts) < len(self.running)
        self._prefilled_last = bool(prompts) and not (can_decode and self._prefilled_last)
        if not self._prefilled_last:
            return [(job, job.tokens[-1:]) for job in self.running if not job.prompt_left]

        rows: list[tuple[Job, list[int]]] = []
        for job in prompts:
            start = len(job.prompt) - job.prompt_left
            chunk = job.prompt[start : start + self._contract.max_chunk]
            lengths = [len(chunk), *(len(tokens) for _, tokens in rows)]
            # Rows are padded to the longest. One that would make most of the step padding waits.
            if len(lengths) * max(lengths) <= 2 * sum(lengths) + 64:
                rows.append((job, chunk))
            if len(rows) == self._contract.max_prefill_batch:
                break
        return rows

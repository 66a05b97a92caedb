"""Continuous batching: who is admitted, and whose tokens the next step takes. No tensors."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtq.errors import TrtqError
from trtq.runtime.allocator import NO_MATCH, Allocator, Lease
from trtq.runtime.prefixes import Match

# In the place of a token that has been sampled, and is still only on the device.
UNREAD = -1
ONLY_UNREAD = (UNREAD,)
# A chat template ends a prompt with a few tokens, such as <think>, that the next turn's lacks.
_TEMPLATE_TOKENS = 8
_STEP_TOKENS = 8192  # the most of a prefill step with several rows, since decoding waits for it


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
    salt: str = ""  # it shares prefixes only with jobs of the same salt
    lease: Lease | None = None
    scores_prompt: bool = False  # it wants the logits of all its prompt's tokens
    tokens: list[int] = field(default_factory=list)  # generated and read so far
    cached_tokens: int | None = None  # of its prompt; None until its first step
    is_over: bool = False
    stops: list[int] | None = None  # where it leaves snapshots; None until its lease's first step
    is_awaited: bool = False  # its next token is somewhere in a pipeline, so it must not be planned
    turn: int = 0  # in a pipeline, when it was last decoded

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def span(self, start: int, end: int) -> list[int]:
        """Of its prompt and output together."""
        before = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(0, start - before) : max(0, end - before)]


Plan = list[tuple[Job, Sequence[int]]]


class Scheduler:
    """Jobs run in order of arrival, and the newest gives way. So the oldest always advances.

    A step may be planned before the tokens of the one before it are read, but not earlier.
    """

    def __init__(self, allocator: Allocator, max_queue: int) -> None:
        self._allocator, self._contract, self._max_queue = allocator, allocator.contract, max_queue
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self._prefilled: list[Job] = []  # in the last step
        self._is_full = False  # until a job ends
        self._turn = 0

    def add(self, job: Job) -> None:
        """A job that asks for more tokens than there is room for stops at the end of the room."""
        require_room(self._allocator, len(job.prompt), 1)
        job.max_tokens = min(job.max_tokens, self._allocator.longest - len(job.prompt))
        self.waiting.append(job)
        self._admit()
        if len(self.waiting) > self._max_queue:
            self.waiting.pop()
            self._is_full &= bool(self.waiting)
            raise QueueFull(
                f"The queue is full: {self._max_queue:,} requests are waiting. Try again later."
            )

    def remove(self, job: Job, *, failed: bool = False) -> None:
        """Finished or cancelled. Removing a job twice does nothing.

        What a job that `failed` has computed or reused is not offered to any later one.
        """
        if job.lease:
            if failed and job.lease.shared and self._allocator.prefixes:
                self._allocator.prefixes.hide(job.lease.shared[0])
            self._release(job, remember=not failed)
            self.running.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        job.is_over, self._is_full = True, False

    def plan(self, batches: int = 1) -> Plan:
        """The next step's rows. Prompts and decoding take turns, so neither stalls the other.

        The running jobs are decoded in so many `batches`, for the stages of a pipeline.
        """
        was_prefill = bool(self._prefilled)
        for job in self._prefilled:
            if job.lease:
                self._remember(job, snapshot=job.lease.position in (job.stops or ()))
        self._prefilled = []
        self._grow()
        self._admit()

        decoding: Plan = []
        prompts = []
        for job in self.running:  # this loop is most of what a large batch costs the scheduler
            assert job.lease
            generated = len(job.tokens)
            left = len(job.prompt) + generated - job.lease.position
            if job.is_awaited:
                continue
            if left > 1 or job.stops is None:
                prompts.append(job)
            elif left:
                decoding.append((job, job.tokens[-1:] or job.prompt[-1:]))
            elif generated + 1 < job.max_tokens:
                decoding.append((job, ONLY_UNREAD))
        if not prompts or (decoding and was_prefill):
            return decoding if batches == 1 else self._take_turns(decoding, batches)
        return self._plan_prefill(prompts)

    def _take_turns(self, decoding: Plan, batches: int) -> Plan:
        chosen = sorted(decoding, key=lambda row: row[0].turn)[: -(-len(self.running) // batches)]
        self._turn += 1
        for job, _ in chosen:
            job.turn = self._turn
        return chosen

    def _plan_prefill(self, prompts: list[Job]) -> Plan:
        rows: Plan = []
        for job in prompts:
            if rows and (job.scores_prompt or rows[0][0].scores_prompt):
                break  # an engine gives the logits of only one whole chunk in a step
            stops = self._start(job) if job.stops is None else job.stops
            assert job.lease
            start = job.lease.position
            most = self._contract.max_scored if job.scores_prompt else self._contract.max_chunk
            ends = (end for end in (*stops, start + most) if end > start)
            chunk = job.span(start, min(ends))
            lengths = [len(chunk), *(len(tokens) for _, tokens in rows)]
            # Rows are padded to the longest. One that would make most of the step padding waits.
            if not rows or len(lengths) * max(lengths) <= min(2 * sum(lengths) + 64, _STEP_TOKENS):
                rows.append((job, chunk))
            if len(rows) == self._contract.max_prefill_batch:
                break
        self._prefilled = [job for job, _ in rows]
        return rows

    def _match(self, job: Job) -> Match:
        """The last token is always fed, for its logits."""
        prefixes = None if job.scores_prompt else self._allocator.prefixes
        return prefixes.match(job.salt, job.span(0, job.length - 1)) if prefixes else NO_MATCH

    def _admit(self) -> None:
        most = self._contract.max_batch_size
        while self.waiting and len(self.running) < most and not self._is_full:
            if (job := self.waiting[0]).is_awaited:  # it is about to be one token longer
                return
            match = self._match(job)
            self._is_full = not self._allocator.has_room(job.length, match)
            if not self._is_full:
                job.lease = self._allocator.reserve(job.length, match)
                self.running.append(self.waiting.popleft())

    def _start(self, job: Job) -> list[int]:
        """Before a lease's first step. Returns where the job is to leave snapshots."""
        assert job.lease
        allocator, size, match = self._allocator, self._contract.page_size, self._match(job)
        # Those that came with it may have computed more since. A match that keeps the pages that
        # it shares needs no more room than it has.
        shared = job.lease.shared
        if match.length > job.lease.position and list(match.nodes[: len(shared)]) == shared:
            allocator.release(job.lease)
            job.lease = allocator.reserve(job.length, match)
        if job.cached_tokens is None:
            job.cached_tokens = job.lease.position
            self.prompt_tokens += len(job.prompt)
            self.cached_tokens += job.cached_tokens
        job.stops = []
        if allocator.prefixes and allocator.prefixes.takes_snapshots:
            # Where it parts from an earlier sequence, and where its next turn may part from it.
            # Each costs a step, so it must save a page.
            for stop in (match.common, len(job.prompt) - _TEMPLATE_TOKENS):
                if stop >= max([job.lease.position, *job.stops]) + size:
                    job.stops.append(stop)
        return job.stops

    def _grow(self) -> None:
        """Give a page to each job that has filled its last.

        Changing the block tables costs about the same for one job as for many. So those that will
        soon need a page get theirs at the same time, if pages are plentiful.
        """
        full = [
            job for job in self.running if job.lease and job.lease.position == job.lease.capacity
        ]
        if not full:
            return
        for job in full:
            while job.lease and not self._extend(job, job.lease):
                self._preempt(self.running.pop())
        if self._allocator.has_pages(2 * len(self.running)):
            soon = self._contract.page_size // 2
            for job in self.running:
                if job.lease and job.lease.capacity - job.lease.position < soon:
                    self._extend(job, job.lease)

    def _extend(self, job: Job, lease: Lease) -> bool:
        """To the end of a page. False if it lacks one."""
        if lease.capacity + 1 >= len(job.prompt) + job.max_tokens:  # the last token is never fed
            return True
        size = self._contract.page_size
        tokens = min((lease.capacity // size + 1) * size, self._allocator.longest)
        return self._allocator.grow(lease, tokens)

    def _preempt(self, job: Job) -> None:
        """It keeps its tokens, and later computes again whatever the prefix cache has lost."""
        self._release(job, remember=True)
        self.waiting.appendleft(job)
        self.preemptions += 1
        self._is_full = True

    def _remember(self, job: Job, *, snapshot: bool) -> None:
        if self._allocator.prefixes and (lease := job.lease):
            tokens = job.span(len(lease.shared) * self._contract.page_size, lease.position)
            self._allocator.remember(lease, job.salt, tokens, snapshot=snapshot)

    def _release(self, job: Job, *, remember: bool) -> None:
        assert job.lease
        if remember and job.lease.position <= job.length:
            self._remember(job, snapshot=True)
        self._allocator.release(job.lease)
        job.lease = job.stops = None

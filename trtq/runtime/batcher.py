"""Many requests through one runner, with the device one step ahead of the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from trtq.errors import TrtqError
from trtq.runtime.allocator import Lease
from trtq.runtime.runner import Rows, Runner
from trtq.runtime.sampling import BatchSampler, Logprobs, Mask, Sampled, Sampler
from trtq.runtime.scheduler import ONLY_UNREAD, Job, Plan, Scheduler
from trtq.runtime.scoring import Chunk
from trtq.runtime.text_stream import TextStream

_NOT_FINITE = (
    "The model gave logits that are not finite. In float16 that is usually an overflow: "
    "set precision.dtype: bfloat16. Otherwise check the checkpoint."
)


@dataclass(eq=False, kw_only=True)
class Request(Job):
    sampler: Sampler
    text: TextStream | None  # None: only its tokens are wanted
    # From its output so far, what its next token may be, or None for any. It is called once for
    # each token: when the request is made, and then while the step for that token runs.
    constraint: Callable[[Sequence[int]], Mask | None] | None = None
    prompt_scores: dict[int, Logprobs] = field(default_factory=dict)  # whole by its first event

    def __post_init__(self) -> None:
        self.tokens, self.salt = self.sampler.tokens, self.sampler.settings.cache_salt
        self.constrain()

    def constrain(self) -> None:
        if self.constraint:
            mask = self.sampler.allowed = self.constraint(self.tokens)
            if mask is not None and not mask.any():
                raise TrtqError("The request's constraint allows no next token. Loosen it.")


@dataclass(slots=True)
class Event:
    """A request got one more token, or it failed."""

    request: Request
    text: str = ""
    finish: Literal["stop", "length"] | None = None
    error: Exception | None = None
    logprobs: Logprobs | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finish or self.error)


class Planned(NamedTuple):
    """The scheduler's plan for a step, as the runner and the sampler take it."""

    plan: Plan
    rows: Rows
    ready: list[Request]  # those that get a token from it
    seats: list[int]  # theirs
    scored: Chunk | None  # then it is the only row, and asks for all its logits

    @staticmethod
    def of(plan: Plan) -> "Planned":
        rows: list[tuple[Lease, Sequence[int], int]] = []
        ready, seats, scored = [], [], None
        for job, tokens in plan:
            lease = job.lease
            assert isinstance(job, Request) and lease
            is_ready = tokens is ONLY_UNREAD or lease.position + len(tokens) >= job.length
            if job.scores_prompt and lease.position + 1 < len(job.prompt):
                following = job.prompt[lease.position + 1 :][: len(tokens)]
                scored = Chunk(lease.position, following, job.sampler.logprobs, job.prompt_scores)
            rows.append((lease, tokens, len(tokens) if scored else is_ready))
            if is_ready:
                ready.append(job)
                seats.append(lease.seat)
        return Planned(plan, rows, ready, seats, scored)


class _Unread(NamedTuple):
    """A step that has been launched."""

    plan: Plan
    requests: list[Request]  # those that get a token from it
    sampled: Sampled | None
    wait: Callable[[], object]


class Batcher:
    """For one thread at a time."""

    def __init__(self, runner: Runner, max_queue: int) -> None:
        self._runner = runner
        self._sampler = BatchSampler(runner.contract.max_batch_size, runner.executor.device)
        self._unread: _Unread | None = None
        self.scheduler = Scheduler(runner.pools, max_queue)

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Event]:
        """Launch a step, and return the events of the one before it.

        The new step takes that one's tokens from the device. Its own sampling is queued once they
        are read, while it runs, so a mask or a least length can depend on them.
        """
        plan, rows, *_ = planned = Planned.of(self.scheduler.plan())
        try:
            logits = self._runner.step(rows, self._sampler.latest) if rows else None
        except BaseException as error:  # their caches are in doubt, and nobody else's
            return self._fail(plan, error) + self._read()
        events = self._read()
        if logits is not None:
            try:
                self._sample(planned, logits)
            except BaseException as error:
                events += self._fail(plan, error)
        return events

    def drain(self) -> None:
        """Finish any step that other ranks have begun, so that the runner can be used directly."""

    def require_device(self) -> None:
        """After some faults, such as an illegal address, a GPU fails all work until a restart."""
        self._runner.executor.mark()()

    def _sample(self, planned: Planned, logits: torch.Tensor) -> None:
        plan, _, ready, seats, scored = planned
        if scored:
            scored.score(logits)
            logits = logits[-1:]
        samplers = [request.sampler for request in ready]
        sampled = self._sampler.sample(logits, samplers, seats) if ready else None
        self._unread = _Unread(plan, ready, sampled, self._runner.executor.mark())

    def _read(self) -> list[Event]:
        if self._unread is None:
            return []
        (plan, requests, sampled, wait), self._unread = self._unread, None
        try:
            wait()
            if sampled is None:
                return []
            tokens, logprobs = sampled.tokens(), sampled.logprobs()
        except BaseException as error:
            return self._fail(plan, error)
        events = []
        for row, request in enumerate(requests):
            if not request.is_over:  # it may have ended while this step ran
                events.append(event := _record(request, tokens[row]))
                if logprobs:
                    event.logprobs = logprobs.get(row)
                if event.finish or event.error:
                    self.scheduler.remove(request, failed=tokens[row] < 0)
        return events

    def _fail(self, plan: Plan, error: BaseException) -> list[Event]:
        requests = [job for job, _ in plan if isinstance(job, Request) and not job.is_over]
        for request in requests:
            self.scheduler.remove(request, failed=True)
        if not isinstance(error, Exception):  # Ctrl-C
            raise error
        return [Event(request, error=error) for request in requests]


def _record(request: Request, token: int) -> Event:
    if token < 0:
        return Event(request, error=TrtqError(_NOT_FINITE))
    request.tokens.append(token)
    stream, ended = request.text, token in request.sampler.end_ids
    full = len(request.tokens) == request.max_tokens
    try:
        text = stream.add(None if ended else token, is_last=ended or full) if stream else ""
    except Exception as error:  # the tokenizers library raises nothing narrower
        return Event(request, error=TrtqError(f"Token {token} cannot be decoded: {error}"))
    stopped = ended or (stream is not None and stream.stopped)
    if stopped or full:
        return Event(request, text, "stop" if stopped else "length")
    if request.constraint:
        try:
            request.constrain()
        except Exception as error:  # it must fail no other request
            return Event(request, text, error=error)
    return Event(request, text)

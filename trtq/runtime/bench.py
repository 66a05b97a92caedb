"""Timing generation: so many clients at once, each sending its next request as one ends."""

import random
import statistics
import time
import uuid
from typing import NamedTuple

from trtq.errors import TrtqError
from trtq.runtime.request import Request
from trtq.runtime.sampling import Sampler, Sampling
from trtq.runtime.session import Session
from trtq.util.progress import Update


class Workload(NamedTuple):
    """Each turn's prompt is the last one, its output, and `prompt_tokens` new tokens."""

    prompt_tokens: int
    output_tokens: int
    turns: int


class Timing(NamedTuple):
    """The times of one level of concurrency, as medians."""

    concurrency: int
    requests: int
    time_to_first_token_ms: float
    time_per_token_ms: float
    tokens_per_second: float
    prefilled_tokens: int  # of all prompts: those that the prefix cache did not have


def require_room(session: Session, load: Workload) -> None:
    tokens = load.turns * (load.prompt_tokens + load.output_tokens)
    if tokens > (room := session.runner.allocator.longest):
        what, flag = (
            ("A conversation's turns", "--turns, ")
            if load.turns > 1
            else ("A prompt and its output", "")
        )
        raise TrtqError(
            f"{what} have {tokens:,} tokens, and there is room for {room:,}. "
            f"Lower {flag}--prompt-tokens or --output-tokens."
        )


def bench(session: Session, clients: int, load: Workload, update: Update) -> Timing:
    """Prompts are random, and outputs greedy and never ended. One round of four only warms up."""
    generator, core, output_tokens = random.Random(0), session.engine_core, load.output_tokens
    times: dict[Request, list[float]] = {}  # its start, and then each token's
    whole = load.turns * (load.prompt_tokens + output_tokens)

    def send(before: list[int], salt: str) -> None:
        vocab = range(session.runner.contract.vocab_size)
        prompt = before + generator.choices(vocab, k=load.prompt_tokens)
        sampler = Sampler(Sampling(cache_salt=salt), prompt, ())
        request = Request(prompt, output_tokens, sampler=sampler, text=None)
        times[request] = [time.perf_counter()]
        core.scheduler.add(request)

    for label, conversations in (("warming up", clients), ("timing", 3 * clients)):
        times.clear()
        salt = uuid.uuid4().hex  # another round's prompts are the same, and must not be found
        start, done, unstarted = time.perf_counter(), 0, conversations - clients
        for _ in range(clients):
            send([], salt)
        while not core.is_idle:
            for event in core.step():
                if event.error:
                    raise event.error
                times[request := event.request].append(time.perf_counter())
                if event.is_last:
                    done += 1
                    update(label, done, conversations * load.turns)
                    if request.length < whole:
                        send(request.prompt + request.tokens, salt)
                    elif unstarted:
                        unstarted -= 1
                        send([], salt)
    seconds = time.perf_counter() - start
    firsts = [moments[1] - moments[0] for moments in times.values()]
    gaps = [(moments[-1] - moments[1]) / (output_tokens - 1) for moments in times.values()]
    return Timing(
        concurrency=clients,
        requests=len(times),
        time_to_first_token_ms=1e3 * statistics.median(firsts),
        time_per_token_ms=1e3 * statistics.median(gaps),
        tokens_per_second=len(times) * output_tokens / seconds,
        prefilled_tokens=sum(len(r.prompt) - (r.num_cached_tokens or 0) for r in times),
    )

"""Timing generation: so many clients at once, each sending its next request as one ends."""

import random
import statistics
import time
from typing import NamedTuple

from trtq.errors import TrtqError
from trtq.runtime.batcher import Request
from trtq.runtime.sampling import Sampler, Sampling
from trtq.runtime.session import Session
from trtq.util.progress import Update


class Timing(NamedTuple):
    """Of one level of concurrency. The times are medians."""

    concurrency: int
    requests: int
    time_to_first_token_ms: float
    time_per_token_ms: float
    tokens_per_second: float


def bench(
    session: Session, clients: int, prompt_tokens: int, output_tokens: int, update: Update
) -> Timing:
    """Random prompts, greedy, and no end token. A first round warms up, and three are timed."""
    if prompt_tokens + output_tokens > (room := session.runner.pools.longest):
        raise TrtqError(
            f"A prompt and its output have {prompt_tokens + output_tokens:,} tokens, and there is "
            f"room for {room:,}. Lower --prompt-tokens or --output-tokens."
        )
    generator, batcher = random.Random(0), session.batcher
    times: dict[Request, list[float]] = {}  # its start, and then each token's

    def send() -> None:
        prompt = generator.choices(range(session.runner.contract.vocab_size), k=prompt_tokens)
        request = Request(prompt, output_tokens, sampler=Sampler(Sampling(), prompt, ()), text=None)
        times[request] = [time.perf_counter()]
        batcher.scheduler.add(request)

    for label, count in (("warming up", clients), ("timing", 3 * clients)):
        times.clear()
        start, done = time.perf_counter(), 0
        for _ in range(clients):
            send()
        while not batcher.is_idle:
            for event in batcher.step():
                if event.error:
                    raise event.error
                times[event.request].append(time.perf_counter())
                if event.is_last:
                    done += 1
                    update(label, done, count)
                    if len(times) < count:
                        send()
    seconds = time.perf_counter() - start
    firsts = [moments[1] - moments[0] for moments in times.values()]
    gaps = [(moments[-1] - moments[1]) / (output_tokens - 1) for moments in times.values()]
    return Timing(
        concurrency=clients,
        requests=len(times),
        time_to_first_token_ms=1e3 * statistics.median(firsts),
        time_per_token_ms=1e3 * statistics.median(gaps),
        tokens_per_second=len(times) * output_tokens / seconds,
    )

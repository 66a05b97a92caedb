"""The checks of scripts/gpu_check.py that need two GPUs.

In a rehearsal, the ranks are real processes with the reference executor.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from devtools.gpu.cases import ModelCase
from devtools.gpu.isolated import Result
from devtools.gpu.models import build_case, check_bundle
from devtools.idle_runtime import request
from devtools.kernels.checks import Device
from trtq.bundle.store import Bundle
from trtq.errors import TrtqError
from trtq.runtime.session import Session
from trtq.util.messages import human_bytes


def check_split(
    device: Device, case: ModelCase, folder: Path, backend: str, split: dict[str, int]
) -> Iterator[Result]:
    if not device.is_rehearsal and torch.cuda.device_count() < 2:
        yield Result("", "not run", "it needs two GPUs")
        return
    bundle = build_case(device, case, folder, backend, "build", split)
    if isinstance(bundle, Result):
        yield bundle
        return
    yield from check_bundle(device, bundle.folder)
    yield from _check_serving(bundle, "reference" if device.is_rehearsal else "engine")


def _check_serving(bundle: Bundle, executor: str) -> Iterator[Result]:
    others = set(psutil.Process().children())
    session = Session(bundle, executor, batched=True)
    (rank,) = set(psutil.Process().children()) - others
    before = torch.cuda.mem_get_info()[0] if executor == "engine" else 0
    session.warm_up()
    if before:  # each context may get NCCL buffers of its own, for which the pools leave a tenth
        taken = before - torch.cuda.mem_get_info()[0]
        detail = f"it took {human_bytes(max(taken, 0))} of the {human_bytes(before)} that were free"
        yield Result("warming up", "measured", detail)

    # In 16 bits a near tie may go either way, so each token need only be one of the best.
    generator, core = random.Random(0), session.engine_core
    prefix = generator.choices(range(1000), k=70)
    requests = [request(prefix + generator.choices(range(1000), k=n), 8) for n in range(1, 13)]
    for each in requests:
        core.scheduler.add(each)
    while not core.is_idle:
        if errors := [event.error for event in core.step() if event.error]:
            raise errors[0]
        if requests[1].tokens:
            core.scheduler.remove(requests[1])
    places = []
    for each in requests:
        alone = session.logits(each.prompt + each.tokens, None)[len(each.prompt) - 1 : -1]
        places += [
            int((row > row[token]).sum()) for row, token in zip(alone, each.tokens, strict=True)
        ]
    best = sum(place < 3 for place in places)
    is_right = best >= 0.9 * len(places) and bool(requests[-1].num_cached_tokens)
    detail = f"{best} of {len(places)} tokens of a batch are among the best three of a lone prompt"
    yield Result("a batch", "passed" if is_right else "failed", detail, executor == "engine")

    rank.kill()
    try:
        session.logits(prefix, None)
    except TrtqError as error:
        yield Result("a killed rank", "passed", str(error))
    else:
        yield Result("a killed rank", "failed", "a step went on without it")

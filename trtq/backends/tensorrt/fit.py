"""Whether a plan fits its GPUs with trtq's own engines, and the smallest split that would."""

import functools
from dataclasses import replace

from trtq.backends.tensorrt.scratch import estimated_scratch
from trtq.core.findings import Findings
from trtq.core.gpus import Gpu
from trtq.core.target import Parallel, Target
from trtq.planning.backend import ProvisionalPlan
from trtq.planning.fit import judge_room
from trtq.planning.memory import Memory
from trtq.planning.room import KVCacheCapacity, room_beside
from trtq.planning.sharding import Sharding, room_on


@functools.lru_cache(1)  # it is asked for again for every card
def _sharding(draft: ProvisionalPlan) -> Sharding:
    return Sharding(draft, functools.partial(estimated_scratch, draft))


def room_for_plan(memory: Memory, draft: ProvisionalPlan, gpu: Gpu) -> KVCacheCapacity | None:
    parallel = draft.target.parallel
    if memory.ranks:
        return room_on(memory.ranks, _sharding(draft).pools(parallel), gpu)
    if parallel.gpus > 1 or memory.weights_bytes is None:
        return None
    return room_beside([memory.weights_bytes + (memory.scratch_bytes or 0)], draft.pools, gpu)


def fit(
    memory: Memory, target: Target, draft: ProvisionalPlan | None, findings: Findings
) -> Memory:
    if draft is None:
        return judge_room(memory, None, target, findings)
    if (parallel := target.parallel).gpus > 1:
        sharding = _sharding(draft)
        if obstacle := sharding.obstacle(parallel):
            message = f"{parallel} does not work: {obstacle}. {sharding.alternatives(parallel)}"
            findings.add("split-invalid", message)
            return memory
        memory = replace(memory, ranks=sharding.ranks(parallel))

    memory = replace(memory, scratch_bytes=_sharding(draft).scratch(parallel.tensor))
    room = room_for_plan(memory, draft, target.gpu)

    def smallest() -> Parallel | None:
        if findings.failed:
            return None
        split = _sharding(draft).smallest(target.gpu, whole=True)
        if split or (room and room.tokens):
            return split
        return _sharding(draft).smallest(target.gpu, whole=False)

    return judge_room(memory, room, target, findings, smallest)

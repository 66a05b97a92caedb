"""Whether a plan fits its GPUs, and the smallest split under TensorRT-LLM that would."""

import functools
from dataclasses import replace

from trtq.backends.tensorrt_llm.architectures import ARCHITECTURES
from trtq.backends.tensorrt_llm.splitting import Splitter, stages
from trtq.bundle.store import Bundle
from trtq.bundle.stored_plan import stored_plan
from trtq.core.contract import PAGE_SIZE
from trtq.core.dtypes import byte_size
from trtq.core.findings import Findings
from trtq.core.gpus import Gpu, gpu_named
from trtq.core.target import Parallel, Target
from trtq.planning.backend import ProvisionalPlan
from trtq.planning.fit import judge_room
from trtq.planning.memory import Memory, card_for
from trtq.planning.room import CACHE_SHARE, KVCacheCapacity


def fit_ranks(
    memory: Memory, target: Target, draft: ProvisionalPlan | None, findings: Findings
) -> Memory:
    if draft is None:
        return judge_room(memory, None, target, findings)
    splitter, parallel = Splitter(draft), target.parallel
    if obstacle := splitter.obstacle(parallel):
        findings.add(
            "split-invalid",
            f"{parallel} does not work: {obstacle}. {splitter.alternatives(parallel)}",
        )
        return memory
    memory = replace(memory, ranks=splitter.ranks(parallel))
    room = room_on_ranks(memory, draft, target.gpu)
    smallest = functools.partial(_smallest_split, draft, findings)
    return judge_room(memory, room, target, findings, smallest, f"backend: {target.backend}, ")


def room_on_ranks(memory: Memory, draft: ProvisionalPlan, gpu: Gpu) -> KVCacheCapacity | None:
    """TensorRT-LLM keeps state for a full batch, and gives the KV cache a share of what is left."""
    if not memory.ranks:
        return None
    batch, longest, parallel = memory.max_batch_size, memory.max_seq_len, draft.target.parallel
    tokens = batch * longest
    layers = stages(draft.inventory.layers, parallel.pipeline)
    for stage, rank in zip(layers, memory.ranks[:: parallel.tensor], strict=True):
        shapes = (state.shape for state in draft.inventory.states if state.layer in stage)
        state = batch * sum(byte_size("float32", shape) // parallel.tensor for shape in shapes)
        budget = int(CACHE_SHARE * ((card_for(gpu).memory or 0) - rank.weights_bytes - state))
        if budget < 0:
            tokens = 0
        elif budget < (paged := rank.cache_bytes - state):
            tokens = min(tokens, batch * longest * budget // paged // PAGE_SIZE * PAGE_SIZE)
    return KVCacheCapacity(tokens, batch, batch, longest)


def room_of_export(bundle: Bundle) -> KVCacheCapacity | None:
    """The manifest has only the fullest rank, so the figure for a tight fit is the plan's."""
    manifest = bundle.manifest
    batch, longest = manifest.contract.max_batch_size, manifest.contract.max_seq_len
    card = card_for(gpu_named(manifest.target.gpu)).memory or 0
    if manifest.memory.total <= CACHE_SHARE * card:
        return KVCacheCapacity(batch * longest, batch, batch, longest)
    tokens = stored_plan(bundle).memory.cache_tokens
    return None if tokens is None else KVCacheCapacity(tokens, batch, batch, longest)


def _smallest_split(draft: ProvisionalPlan, findings: Findings) -> Parallel | None:
    if draft.family not in ARCHITECTURES or findings.failed:
        return None
    return Splitter(draft).smallest(card_for(draft.target.gpu).memory or 0)

"""Splitting a model over GPUs as TensorRT-LLM does: which splits work, and what each rank holds."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trtq.core.dtypes import UNQUANTIZED, byte_size
from trtq.core.target import Parallel
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.planning.backend import ProvisionalPlan
from trtq.planning.memory import Rank, sequence_bytes
from trtq.planning.plan import ModulePlan

_MAX_GPUS = 64
_USABLE = 0.9  # of a card, in a suggestion; the rest is for scratch and communication
_HEADS = ("num_attention_heads", "mamba_num_heads", "linear_num_key_heads")


class _Cut(NamedTuple):
    """A length that the ranks share out."""

    label: str
    length: int
    block: int = 1  # what each rank's part must be a multiple of
    of_expert: bool = False  # cut only among the ranks that hold the same experts
    repeats: bool = False  # ranks past its length hold copies


def stages(layers: int, count: int) -> list[range]:
    """The layers of each pipeline stage. The first stages take any that are left over."""
    size, rest = divmod(layers, count)
    edges = [stage * size + min(stage, rest) for stage in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


class Splitter:
    def __init__(self, draft: ProvisionalPlan) -> None:
        config, inventory, modules = draft.model_config, draft.inventory, draft.modules
        self._inventory, self._limits = inventory, draft.config.limits
        self._kv_dtype = draft.kv_cache.dtype
        self._is_nemotron = config.get("model_type") == "nemotron_h"
        keys = (*_HEADS, "n_groups") if self._is_nemotron else _HEADS
        text = config.get("text_config") or config
        cuts = [_Cut(f"`{k}`", text[k]) for k in keys if type(text.get(k)) is int]
        cuts += [_Cut("the KV heads", c.key[0], repeats=True) for c in inventory.caches]
        self._experts = 0
        # By layer, and by the most parts that they split into: 0 for any number.
        self._bytes: dict[int, Counter[int]] = defaultdict(Counter)
        inputs: dict[tuple[str, int, int, bool], None] = {}  # thousands of experts have one entry
        for name, declared in inventory.modules.items():
            kind, shape, layer, role, split = declared[:5]
            if kind == "expert" and declared.expert is None:
                self._experts = shape[0]
            elif declared.expert is not None and declared.expert >= self._experts:
                self._experts = declared.expert + 1
            if (module := modules.get(name)) is None:
                continue
            if layer is None:
                layer = 0 if kind == "embedding" else inventory.layers - 1
            is_cut = split.along and kind != "norm"
            self._bytes[layer][(split.heads or 0) if is_cut else 1] += module.size
            if split.along == "inputs":
                inputs[role, shape[-1], _block(module), kind == "expert"] = None
        for role, length, block, is_expert in inputs:
            label = "an expert's width" if is_expert else f"the input of {role.rpartition('.')[2]}"
            cuts.append(_Cut(label, length, block, is_expert))
        if all(module.kind != "head" for module in modules.values()):  # a tied one is a copy
            tied = sum(m.size for m in modules.values() if m.kind == "embedding" and not m.left_out)
            self._bytes[inventory.layers - 1][0] += tied
        self._cuts = list(dict.fromkeys(cuts))

    def obstacle(self, parallel: Parallel) -> str | None:
        tensor, expert, pipeline = parallel
        if pipeline > self._inventory.layers:
            return f"the model has only {self._inventory.layers} layers"
        if expert > 1 and not self._experts:
            return "the model has no experts"
        if tensor % expert:
            return "expert_parallel must divide tensor_parallel, whose GPUs it uses"
        if self._experts % expert:
            return f"{self._experts} experts do not divide by {expert}"
        if self._is_nemotron and tensor not in (1, 2, 4, 8):
            return "TensorRT-LLM splits Nemotron-H only 1, 2, 4 or 8 ways"
        for cut in self._cuts:
            parts = tensor // expert if cut.of_expert else tensor
            if parts == 1 or (cut.repeats and parts % cut.length == 0):
                continue
            if cut.length % parts:
                return f"{cut.label}, {cut.length:,}, does not divide by {parts}"
            if cut.length // parts % cut.block:
                return (
                    f"{cut.label}, {cut.length:,}, split {parts} ways is {cut.length // parts:,}, "
                    f"which cuts a block of {cut.block} values"
                )
        return None

    def _working(self, gpus: int) -> Iterator[Parallel]:
        """Tensor parallelism up to a node's 8 GPUs first, and whole experts before cut ones."""
        divisors = [n for n in range(gpus, 0, -1) if gpus % n == 0]
        for tensor in sorted(divisors, key=lambda n: n > 8):
            for expert in divisors:
                if not self.obstacle(parallel := Parallel(tensor, expert, gpus // tensor)):
                    yield parallel

    def alternatives(self, parallel: Parallel) -> str:
        sizes = [
            str(n)
            for n in range(1, _MAX_GPUS + 1)
            if not self.obstacle(Parallel(n, math.gcd(n, parallel.expert), 1))
        ]
        same = next(self._working(parallel.gpus), None)
        return f"tensor_parallel can be {', '.join(sizes)}." + (
            f" On {parallel.gpus} GPUs, {same} works." if same and parallel.gpus > 1 else ""
        )

    def smallest(self, card_bytes: int) -> Parallel | None:
        for gpus in (n for n in range(2, _MAX_GPUS + 1) if n in (2, 4) or n % 8 == 0):
            for parallel in self._working(gpus):
                if max(rank.total_bytes for rank in self.ranks(parallel)) <= _USABLE * card_bytes:
                    return parallel
        return None

    def ranks(self, parallel: Parallel) -> list[Rank]:
        inventory, limits, tensor = self._inventory, self._limits, parallel.tensor
        each: Counter[int | None] = Counter()  # by layer: a sequence's caches on one rank
        for cache in inventory.caches:
            whole = sequence_bytes(cache, self._kv_dtype, limits.max_seq_len)
            each[cache.layer] += whole // min(tensor, cache.key[0])
        for state in inventory.states:
            each[state.layer] += byte_size("float32", state.shape) // tensor

        ranks: list[Rank] = []
        for stage in stages(inventory.layers, parallel.pipeline):
            weights = sum(
                size // min(tensor, parts or tensor)
                for layer in stage
                for parts, size in self._bytes[layer].items()
            )
            caches = limits.max_batch_size * sum(each[layer] for layer in stage)
            ranks += [
                Rank(len(ranks) + n, weights, caches, weights + caches) for n in range(tensor)
            ]
        return ranks


def _block(module: ModulePlan) -> int:
    """FP8 GEMMs, too, need rows of a multiple of 16 values."""
    stored = module.stored
    if module.weights == "fp8" and stored and stored.block and stored.block[0] > 1:
        return stored.block[1]
    return 1 if module.weights in UNQUANTIZED else NVFP4_BLOCK

"""Calibrating the routed experts that the router gives few tokens, or none."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtq.util import child

_ENOUGH_TOKENS = 128  # of its own, for an expert to need no others
_MAX_KEPT = 512  # of a layer's inputs, from all over the samples


class FusedExperts:
    """A layer's routed experts. They share their input scales, which must cover every one."""

    def __init__(self, module: Any, stride: int) -> None:
        self.module, self._stride = module, stride
        self._routed, self._kept, self._seen = Counter[int](), list[torch.Tensor](), 0
        self._takes_indices = True
        self.hook = module.register_forward_pre_hook(lambda _, given: self._record(*given))

    def _record(self, x: torch.Tensor, chosen: torch.Tensor | None = None, *_: Any) -> None:
        if chosen is None:  # Llama 4 gives every expert every token, as zeros if it was not chosen
            self._takes_indices, is_given = False, x.any(-1)
            chosen, x = is_given.view(self.module.num_experts, -1).nonzero()[:, 0], x[is_given]
        self._routed.update(chosen.flatten().tolist())
        self._kept.append(x[-self._seen % self._stride :: self._stride].clone())
        self._seen += len(x)

    def with_fewer_than(self, tokens: int) -> list[int]:
        return [e for e in range(self.module.num_experts) if self._routed[e] < tokens]

    def run_rare_experts(self) -> None:
        x, rare = torch.cat(self._kept), self.with_fewer_than(_ENOUGH_TOKENS)
        if self._takes_indices:
            for expert in rare:
                chosen = torch.full((len(x), 1), expert, device=x.device)
                self.module(x, chosen, x.new_ones(len(x), 1))
        elif rare:
            rows = x.new_zeros(self.module.num_experts, *x.shape)
            rows[rare] = x
            self.module(rows.flatten(0, 1))


@contextmanager
def reaching_every_expert(
    model: Any, names: dict[str, str], tokens: int
) -> Iterator[dict[str, FusedExperts]]:
    """Wrap a pass over so many `tokens`. At its end, rare experts run on the others' inputs."""
    stride = max(1, -(-tokens // _MAX_KEPT))
    banks = {
        unit: FusedExperts(model.get_submodule(name), stride)
        for unit, name in names.items()
        if name.endswith(".experts")
    }
    try:
        yield banks
    finally:
        for bank in banks.values():
            bank.hook.remove()
    for done, bank in enumerate(banks.values()):
        child.report("calibrating rare experts", done, len(banks))
        bank.run_rare_experts()

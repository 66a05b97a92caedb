"""Faults to plant in a checkpoint's tensors, as a broken export or builder would make them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

Tensors = dict[str, torch.Tensor]
_WEIGHT_LEAVES = ("weight", "weight_scale", "weight_scale_2")


def scale(tensors: Tensors, module: str, factor: float) -> None:
    name = next(n for leaf in reversed(_WEIGHT_LEAVES) if (n := f"{module}.{leaf}") in tensors)
    tensors[name] = tensors[name] * factor


def spoil_result(tensors: Tensors, module: str, has_norm_after: bool) -> None:
    """`module` is a block's last, or holds its banks. A norm would undo a wrong scale."""
    if module.endswith(".experts"):
        for name in {f"{module}.down_proj_weight_scale"} & tensors.keys():
            tensors[name] = tensors[name] * 1.5
    elif has_norm_after:
        shift_rows(tensors, module)
    else:
        scale(tensors, module, 1.5)


def drop(tensors: Tensors, module: str) -> None:
    tensors[f"{module}.weight"] = torch.zeros_like(tensors[f"{module}.weight"])


def swap(tensors: Tensors, one: str, other: str) -> None:
    for a, b in ((f"{one}.{leaf}", f"{other}.{leaf}") for leaf in _WEIGHT_LEAVES):
        if a in tensors:
            tensors[a], tensors[b] = tensors[b], tensors[a]


def shift_rows(tensors: Tensors, module: str) -> None:
    for name in (f"{module}.{leaf}" for leaf in _WEIGHT_LEAVES):
        if name in tensors and tensors[name].dim():
            tensors[name] = torch.cat([tensors[name][1:], tensors[name][:1]])


def shrink_k_scale(tensors: Tensors, attention: str) -> None:
    tensors[f"{attention}.k_proj.k_scale"] = tensors[f"{attention}.k_proj.k_scale"] / 16


class Fault(NamedTuple):
    block: str  # within a layer of Llama
    plant: Callable[[Tensors, str], None]  # given the block's whole name


LLAMA_FAULTS = {
    "down_proj's scale doubled": Fault("mlp", lambda t, at: scale(t, f"{at}.down_proj", 2)),
    "down_proj's scale halved": Fault("mlp", lambda t, at: scale(t, f"{at}.down_proj", 0.5)),
    "down_proj's scale times 1.5": Fault("mlp", lambda t, at: scale(t, f"{at}.down_proj", 1.5)),
    "the MLP dropped": Fault("mlp", lambda t, at: drop(t, f"{at}.down_proj")),
    "gate and up swapped": Fault("mlp", lambda t, at: swap(t, f"{at}.gate_proj", f"{at}.up_proj")),
    "attention dropped": Fault("self_attn", lambda t, at: drop(t, f"{at}.o_proj")),
    "q_proj's scale doubled": Fault("self_attn", lambda t, at: scale(t, f"{at}.q_proj", 2)),
    "q_proj's scale times 1.5": Fault("self_attn", lambda t, at: scale(t, f"{at}.q_proj", 1.5)),
    "the K cache's scale 16 times too small": Fault("self_attn", shrink_k_scale),
    "k_proj off by a row": Fault("self_attn", lambda t, at: shift_rows(t, f"{at}.k_proj")),
}

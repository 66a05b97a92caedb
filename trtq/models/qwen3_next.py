"""Qwen3-Next: Qwen3.5 with experts, whose delta rule has its projections grouped by key head."""

from typing import Any

from trtq.core.declarations import Run, in_runs
from trtq.core.schema import Count
from trtq.graph.tensor import Layer, Tensor, concat
from trtq.models import qwen3_5
from trtq.models.config import Index
from trtq.models.keys import words
from trtq.models.layers.basic import GatedMLP, Projections
from trtq.models.layers.decoder import Decoder
from trtq.models.layers.scope import Scope


class Qwen3NextConfig(qwen3_5.MoeConfig):
    intermediate_size: Count
    norm_topk_prob: bool | None = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] | None = None

    harmless = words("use_sliding_window")

    def normalizes(self) -> bool:
        return bool(self.norm_topk_prob)


class GroupedInputs:
    """Each key head's rows hold its q and k, and then the v and z of its value heads."""

    def __init__(self, at: Scope, config: qwen3_5.Qwen35Config) -> None:
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        share = config.linear_num_value_heads // heads
        value = share * config.linear_value_head_dim
        self.widths = {"in_proj_qkvz": (key, key, value, value), "in_proj_ba": (share, share)}
        runs = {name: Run(heads, sum(w), "linear key heads") for name, w in self.widths.items()}
        self.projections = Projections(
            at,
            config.hidden_size,
            {name: heads * run.width for name, run in runs.items()},
            {name: in_runs(run) for name, run in runs.items()},
        )

    def __call__(self, x: Tensor) -> list[Tensor]:
        q, k, v, z, b, a = (
            part.flatten()
            for y, widths in zip(self.projections(x), self.widths.values(), strict=True)
            for part in y.heads(sum(widths)).split(*widths)
        )
        return [concat([q, k, v], -1), z, b, a]


def qwen3_next(document: dict[str, Any], top: Scope) -> Decoder:
    config = Qwen3NextConfig.checked(document, top)

    def mlp(at: Scope) -> Layer:
        index = at.layer or 0
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return GatedMLP(at, config.hidden_size, config.intermediate_size, config.hidden_act)
        return qwen3_5.Qwen35MoE(at, config)

    return qwen3_5.decoder(config, top.decoder(), mlp, GroupedInputs)

"""Laguna: gated attention whose heads differ by layer, and sigmoid-routed experts."""

from collections.abc import Iterator
from typing import Any, ClassVar

from trtq.core.declarations import Cache, Run, in_runs
from trtq.core.findings import Finding
from trtq.core.schema import Count, Positive
from trtq.graph.tensor import Layer, Tensor
from trtq.models.config import Index, Layers, check, one_of, per_layer
from trtq.models.keys import Document, Values, settled
from trtq.models.layers.attention import Attention
from trtq.models.layers.basic import GatedMLP, Linear, RMSNorm, gate_of, soft_cap
from trtq.models.layers.decoder import Block, Decoder, transformer_layer
from trtq.models.layers.experts import BiasedRouter, Experts, Routing
from trtq.models.layers.rope import Rope, parameters_for
from trtq.models.layers.scope import Scope
from trtq.models.rope_keys import ATTENTION_KINDS, NonNegative, RopeByKind


class LagunaConfig(RopeByKind, Routing):
    num_hidden_layers: Layers
    intermediate_size: Count
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"

    num_attention_heads: Count
    num_attention_heads_per_layer: list[Count] | None = None
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    attention_bias: bool = False
    gating: bool | str = True
    gating_types: list[str] | None = None
    layer_types: list[str] | None = None
    sliding_window: Count = 512

    mlp_layer_types: list[str] | None = None
    mlp_only_layers: list[Index] | None = None
    shared_expert_intermediate_size: Count
    moe_routed_scaling_factor: Positive = 1.0
    moe_router_logit_softcapping: NonNegative = 0.0

    usual_ropes: ClassVar[Document] = {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    }
    supported: ClassVar[Values] = {
        "moe_apply_router_weight_on_input": (False,),
        "use_bidirectional_attention": (False, None),
        "swa_attention_sink_enabled": (False, None),
    }
    ignored: ClassVar[Values] = {"scoring_func": ("sigmoid",), "decoder_sparse_step": (1,)}

    def gain(self) -> float:
        return self.moe_routed_scaling_factor

    def gates_each_head(self) -> bool:
        return one_of("`gating`", self.gating, (True, "per-head", "per-element")) != "per-element"

    def sparse(self) -> list[bool]:
        kinds = self.mlp_layer_types or ["dense", *["sparse"] * (self.num_hidden_layers - 1)]
        kinds = per_layer("mlp_layer_types", kinds, self.num_hidden_layers, ("dense", "sparse"))
        return [kind == "sparse" for kind in kinds]

    def disputes(self, document: Document, path: str) -> Iterator[Finding]:
        yield from super().disputes(document, path)
        dense = [index for index, sparse in enumerate(self.sparse()) if not sparse]
        if self.mlp_only_layers not in (None, dense):
            reading = "trtq follows `mlp_layer_types`, as transformers does."
            yield settled("mlp_only_layers", self.mlp_only_layers, reading)
        if set(self.gating_types or ()) - {"per_head" if self.gates_each_head() else "per_element"}:
            reading = "trtq follows `gating`, as transformers does."
            yield settled("gating_types", self.gating_types, reading)


class LagunaAttention:
    def __init__(self, at: Scope, config: LagunaConfig, kind: str, heads: int) -> None:
        width, head, bias = config.hidden_size, config.head_dim, config.attention_bias
        kv, rope = (config.num_key_value_heads, head), Rope(parameters_for(config, kind), head)
        self.attention = Attention(
            at,
            width,
            heads,
            Cache(at.name, kv, kv, config.sliding_window if kind == "sliding_attention" else None),
            on_q=[RMSNorm(at / "q_norm", head, config.rms_norm_eps), rope],
            on_k=[RMSNorm(at / "k_norm", head, config.rms_norm_eps), rope],
            bias=bias,
            output_bias=bias,
        )
        self.gates = 1 if config.gates_each_head() else head
        by_head = in_runs(Run(heads, self.gates, "attention heads"))
        self.g_proj = Linear(at / "g_proj", width, heads * self.gates, by_head)

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = self.attention.project(x)
        gate = self.g_proj(x).float().softplus().to(x.dtype).heads(self.gates)
        return self.attention.o_proj(
            (self.attention.attend(q, k, v).heads(v.width()) * gate).flatten()
        )


class CappedRouter(BiasedRouter):
    config: LagunaConfig

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return super().choose(soft_cap(logits, self.config.moe_router_logit_softcapping))


def _moe(at: Scope, config: LagunaConfig) -> Layer:
    """transformers 5 can also save the bias and the shared expert under its own names."""
    width, inner = config.hidden_size, config.shared_expert_intermediate_size
    is_beside_gate = (at / "gate.e_score_correction_bias").is_stored()
    router = CappedRouter(
        at / "gate", width, config, at / ("gate" if is_beside_gate else "experts")
    )
    experts = Experts(at / "experts", width, config, gate_of(config.hidden_act), gated=True)
    is_plural = (at / "shared_experts.down_proj").is_stored()
    shared = GatedMLP(
        at / ("shared_experts" if is_plural else "shared_expert"), width, inner, config.hidden_act
    )
    return lambda x: experts(x, *router(x)) + shared(x)


def laguna(document: dict[str, Any], top: Scope) -> Decoder:
    config = LagunaConfig.checked(document, top)
    root, width, count = top.decoder(), config.hidden_size, config.num_hidden_layers
    kinds = per_layer(
        "layer_types", config.layer_types or ["full_attention"] * count, count, ATTENTION_KINDS
    )
    heads = config.num_attention_heads_per_layer or [config.num_attention_heads] * count
    check(len(heads) == count, "`num_attention_heads_per_layer` does not have `num_hidden_layers`")

    def norm(at: Scope) -> RMSNorm:
        return RMSNorm(at, width, config.rms_norm_eps)

    def layer(index: int, sparse: bool) -> list[Block]:
        at = root / "layers" / index
        attention = LagunaAttention(at / "self_attn", config, kinds[index], heads[index])
        mlp: Layer = (
            _moe(at / "mlp", config)
            if sparse
            else GatedMLP(at / "mlp", width, config.intermediate_size, config.hidden_act)
        )
        return transformer_layer(at, norm, attention, mlp)

    layers = (layer(index, sparse) for index, sparse in enumerate(config.sparse()))
    return Decoder(root, config, layers, norm(root / "norm"))

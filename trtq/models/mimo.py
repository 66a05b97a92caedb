"""MiMo-V2: sliding and full attention with sinks and narrow values, and sigmoid-routed experts.

transformers and Xiaomi's own code spell the config differently, and both are read.
"""

from typing import Any

from trtq.core.declarations import Cache
from trtq.core.findings import Finding
from trtq.core.schema import Count, Positive
from trtq.graph.step import Step
from trtq.graph.tensor import Layer, Tensor
from trtq.models.config import Layers, ModelConfig, check, one_of, per_layer
from trtq.models.layers.attention import Attention
from trtq.models.layers.basic import GatedMLP, RMSNorm
from trtq.models.layers.decoder import Block, Decoder, transformer_layer
from trtq.models.layers.experts import Routing, SigmoidRouter, SparseMLP
from trtq.models.layers.rope import Rope, read_parameters
from trtq.models.layers.scope import Parameter, Scope

_ATTENTION_TYPES = ("full_attention", "sliding_attention")


class Config(ModelConfig, Routing):
    """With the defaults of Xiaomi's code for `mimo_v2`."""

    num_hidden_layers: Layers
    intermediate_size: Count
    hidden_act: str = "silu"
    n_shared_experts: int | None = None
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    v_head_dim: Count | None = None
    attention_bias: bool = False
    attention_value_scale: Positive | None = None
    sliding_window: Count | None = None
    sliding_window_size: Count | None = None

    # transformers
    rms_norm_eps: Positive = 1e-5
    layer_types: list[str] | None = None
    mlp_layer_types: list[str] | None = None

    # Xiaomi
    layernorm_epsilon: Positive | None = None
    hybrid_layer_pattern: list[int] | None = None
    moe_layer_freq: list[int] | None = None
    swa_num_attention_heads: Count | None = None
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None
    swa_rope_theta: Positive | None = None
    add_swa_attention_sink_bias: bool = False
    add_full_attention_sink_bias: bool = False

    def window(self) -> int | None:
        return self.sliding_window or self.sliding_window_size

    def sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or self.num_key_value_heads

    def flags(self, key: str, other_key: str, kinds: tuple[str, str]) -> list[bool]:
        """For each layer, whether it is the second of `kinds`, from either spelling."""
        names, numbers, layers = (
            getattr(self, key),
            getattr(self, other_key),
            self.num_hidden_layers,
        )
        check(names or numbers, f"`{key}` or `{other_key}` is missing")
        if numbers:
            return [bool(n) for n in per_layer(other_key, numbers, layers, (0, 1))]
        return [name == kinds[1] for name in per_layer(key, names, layers, kinds)]

    def rope(self, sliding: bool, head_width: int) -> Rope:
        stated = self.rope_scaling or self.rope_parameters or {}
        own = stated.get(_ATTENTION_TYPES[sliding])
        if isinstance(own, dict):
            stated = own
        elif sliding and self.swa_rope_theta:
            stated = stated | {"rope_theta": self.swa_rope_theta}
        return Rope(read_parameters(self, stated), head_width)


class FlashConfig(Config):
    """With transformers' defaults for `mimo_v2_flash`."""

    partial_rotary_factor: Positive | None = 0.334
    attention_value_scale: Positive | None = 0.707
    add_swa_attention_sink_bias: bool = True

    def window(self) -> int | None:
        # transformers reads `sliding_window_size` as not counting the query itself.
        return self.sliding_window_size + 1 if self.sliding_window_size else self.sliding_window

    def sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or 2 * self.num_key_value_heads


class SinkAttention:
    def __init__(self, at: Scope, config: Config, sliding: bool) -> None:
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        key, value = config.head_dim, config.v_head_dim or config.head_dim
        if sliding:
            check(config.window(), "`sliding_window` is missing")
            heads, kv_heads = config.swa_num_attention_heads or heads, config.sliding_kv_heads()
            key, value = config.swa_head_dim or key, config.swa_v_head_dim or value
        cache = Cache(
            at.name, (kv_heads, key), (kv_heads, value), config.window() if sliding else None
        )
        rope = [config.rope(sliding, key)]
        self.attention = Attention(
            at, config.hidden_size, heads, cache, on_q=rope, on_k=rope, bias=config.attention_bias
        )
        self.value_scale = config.attention_value_scale or 1.0
        self.sinks = None
        if config.add_swa_attention_sink_bias if sliding else config.add_full_attention_sink_bias:
            self.sinks = Parameter(at / at.stored_as("attention_sink_bias", "sinks"), heads)
        if self.attention.qkv.is_fused and config.num_key_value_heads > 1:
            at.inventory.findings.append(_row_order(at / "qkv_proj"))

    def __call__(self, x: Tensor) -> Tensor:
        step, attention = Step.of(x), self.attention
        q, k, v = attention.project(x)
        sinks = step.floats(self.sinks.values(step)) if self.sinks else None
        v = (v.float() * self.value_scale).to(v.dtype)
        return attention.o_proj(attention.attend(q, k, v, sinks))


def _row_order(fused: Scope) -> Finding:
    """Two row orders are published under one name and shape, so the headers cannot tell."""
    if (fused / "weight_scale_inv").is_stored():
        return Finding(
            "option-unsupported",
            "qkv_proj is in block FP8, as in Xiaomi's own releases, whose rows are interleaved by "
            "tensor-parallel rank. trtq reads all of q, then k, then v, or three separate modules.",
        )
    return Finding(
        "fused-row-order",
        "qkv_proj is read as all of q, then k, then v, as Xiaomi's model code reads it. A "
        "checkpoint that kept the rank-interleaved rows of Xiaomi's FP8 release looks the same, "
        "and would generate nonsense.",
    )


def _decoder(config: Config, top: Scope) -> Decoder:
    root, width = top.decoder(), config.hidden_size
    one_of("n_shared_experts", config.n_shared_experts or None, (None,))

    def norm(at: Scope) -> RMSNorm:
        return RMSNorm(at, width, config.layernorm_epsilon or config.rms_norm_eps)

    def layer(at: Scope, sliding: bool, sparse: bool) -> list[Block]:
        attention = SinkAttention(at / "self_attn", config, sliding)
        mlp: Layer = (
            SparseMLP(at / "mlp", width, config, config.hidden_act, SigmoidRouter)
            if sparse
            else GatedMLP(at / "mlp", width, config.intermediate_size, config.hidden_act)
        )
        return transformer_layer(at, norm, attention, mlp)

    kinds = zip(
        config.flags("layer_types", "hybrid_layer_pattern", _ATTENTION_TYPES),
        config.flags("mlp_layer_types", "moe_layer_freq", ("dense", "sparse")),
        strict=True,
    )
    layers = (layer(root / "layers" / index, *kind) for index, kind in enumerate(kinds))
    return Decoder(root, config, layers, norm(root / "norm"))


def mimo_v2(config: dict[str, Any], top: Scope) -> Decoder:
    return _decoder(Config.read(config), top)


def mimo_v2_flash(config: dict[str, Any], top: Scope) -> Decoder:
    return _decoder(FlashConfig.read(config), top)

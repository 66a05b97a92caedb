"""Llama, and the families that differ from it only in biases, head norms and windows."""

from collections.abc import Callable
from typing import Any

from trtq.core.declarations import Cache
from trtq.core.schema import Count, Positive
from trtq.graph.tensor import Layer
from trtq.models.config import Index, Layers, ModelConfig, check, per_layer
from trtq.models.layers.attention import Attention
from trtq.models.layers.basic import GatedMLP, RMSNorm
from trtq.models.layers.decoder import Block, Decoder, transformer_layer
from trtq.models.layers.rope import Rope, read_parameters
from trtq.models.layers.scope import Scope


class LlamaConfig(ModelConfig):
    num_hidden_layers: Layers
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * self.num_hidden_layers


class MistralConfig(LlamaConfig):
    sliding_window: Count | None = 4096
    layer_types: list[str] | None = None

    def windows(self) -> list[int | None]:
        layers = self.num_hidden_layers
        kinds = self.layer_types or ["sliding_attention"] * layers
        kinds = per_layer("layer_types", kinds, layers, ("full_attention", "sliding_attention"))
        return [self.sliding_window if kind == "sliding_attention" else None for kind in kinds]


class Qwen2Config(MistralConfig):
    use_sliding_window: bool = False
    max_window_layers: Index | None = 28  # despite its name, how many layers come before the first

    def windows(self) -> list[int | None]:
        first = 0 if self.layer_types else self.max_window_layers or 0
        return [
            window if self.use_sliding_window and index >= first else None
            for index, window in enumerate(super().windows())
        ]


class Qwen3Config(Qwen2Config):
    head_dim: Count | None = 128


def decoder(
    top: Scope,
    config: LlamaConfig,
    *,
    qkv_bias: bool = False,
    head_norms: bool = False,
    experts: Callable[[Scope, int], Layer | None] = lambda at, index: None,
) -> Decoder:
    """`experts` may put another layer in the place of a layer's MLP."""
    root, width, heads = top.decoder(), config.hidden_size, config.num_attention_heads
    head_width = config.head_dim or width // heads
    kv = (config.num_key_value_heads or heads, head_width)
    rope = Rope(read_parameters(config), head_width)
    check(rope.width == head_width, "this architecture has no `partial_rotary_factor`")

    def norm(at: Scope, size: int = width) -> RMSNorm:
        return RMSNorm(at, size, config.rms_norm_eps)

    def attention(at: Scope, window: int | None) -> Attention:
        return Attention(
            at,
            width,
            heads,
            Cache(at.name, kv, kv, window),
            on_q=[norm(at / "q_norm", head_width), rope] if head_norms else [rope],
            on_k=[norm(at / "k_norm", head_width), rope] if head_norms else [rope],
            bias=qkv_bias or config.attention_bias,
            output_bias=config.attention_bias and not qkv_bias,
        )

    def layer(index: int, window: int | None) -> list[Block]:
        at = root / "layers" / index
        mixer = attention(at / "self_attn", window)
        mlp = experts(at / "mlp", index) or GatedMLP(
            at / "mlp", width, config.intermediate_size, config.hidden_act, config.mlp_bias
        )
        return transformer_layer(at, norm, mixer, mlp)

    layers = (layer(index, window) for index, window in enumerate(config.windows()))
    return Decoder(root, config, layers, norm(root / "norm"))


def llama(config: dict[str, Any], top: Scope) -> Decoder:
    return decoder(top, LlamaConfig.read(config))


def mistral(config: dict[str, Any], top: Scope) -> Decoder:
    return decoder(top, MistralConfig.read(config))


def qwen2(config: dict[str, Any], top: Scope) -> Decoder:
    return decoder(top, Qwen2Config.read(config), qkv_bias=True)


def qwen3(config: dict[str, Any], top: Scope) -> Decoder:
    return decoder(top, Qwen3Config.read(config), head_norms=True)

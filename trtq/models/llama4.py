"""Llama 4, text only: chunked attention with RoPE, full attention without, and top-1 experts."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from trtq.core.declarations import WHOLE, Cache
from trtq.core.schema import Count, Positive
from trtq.graph.tensor import Layer, Tensor
from trtq.models import wrappers
from trtq.models.config import Index, Layers, check, one_of, per_layer
from trtq.models.keys import spelled, words
from trtq.models.layers.attention import Attention, Temperature
from trtq.models.layers.basic import GatedMLP, Linear, RMSNorm, gate_of, normalize
from trtq.models.layers.decoder import Block, Decoder, transformer_layer
from trtq.models.layers.experts import Experts, Routing
from trtq.models.layers.rope import Rope, read_parameters
from trtq.models.layers.scope import Scope
from trtq.models.rope_keys import NonNegative, RotaryConfig


class Llama4Wrapper(wrappers.Wrapper):
    harmless = words("boi_token_index eoi_token_index image_token_index boi_token_id eoi_token_id")


class Llama4Config(RotaryConfig, Routing):
    num_hidden_layers: Layers
    rms_norm_eps: Positive = 1e-5
    hidden_act: str = "silu"
    intermediate_size_mlp: Count
    moe_intermediate_size: Annotated[Count, spelled("intermediate_size")]
    moe_layers: list[Index] | None = None
    interleave_moe_layer_step: Count = 1

    num_attention_heads: Count
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    attention_bias: bool = False
    use_qk_norm: bool = True
    rope_theta: Positive = 5e5
    no_rope_layers: list[Index] | None = None  # despite its name, 1 for a layer that has RoPE
    no_rope_layer_interval: Count = 4
    layer_types: list[str] | None = None
    attention_chunk_size: Count | None = 8192
    attn_temperature_tuning: bool | int = True
    floor_scale: Count = 8192
    attn_scale: NonNegative = 0.1

    harmless = words("for_llm_compressor router_jitter_noise cache_implementation")
    repeats: ClassVar[Mapping[str, str]] = {"nope_layer_interval": "no_rope_layer_interval"}

    def has_rope(self) -> list[bool]:
        count = self.num_hidden_layers
        usual = [(index + 1) % self.no_rope_layer_interval > 0 for index in range(count)]
        return per_layer("no_rope_layers", self.no_rope_layers or usual, count, (False, True))

    def chunked(self) -> list[bool]:
        if self.layer_types is None:
            return self.has_rope()
        supported = ("chunked_attention", "full_attention")
        kinds = per_layer("layer_types", self.layer_types, self.num_hidden_layers, supported)
        return [kind == "chunked_attention" for kind in kinds]

    def is_sparse(self, index: int) -> bool:
        if self.moe_layers is None:
            return (index + 1) % self.interleave_moe_layer_step == 0
        return index in self.moe_layers


def _attention(at: Scope, config: Llama4Config, has_rope: bool, chunked: bool) -> Attention:
    heads, bias = config.num_attention_heads, config.attention_bias
    kv = (config.num_key_value_heads or heads, config.head_dim or config.hidden_size // heads)
    on_q: list[Layer] = []
    on_k: list[Layer] = []
    if has_rope:
        rope = Rope(read_parameters(config), kv[1], interleaved=True)
        check(rope.width == kv[1], "this architecture has no `partial_rotary_factor`")
        on_q = on_k = [rope]
        if config.use_qk_norm:
            on_q.append(lambda x: normalize(x, config.rms_norm_eps).to(x.dtype))
    elif config.attn_temperature_tuning:
        on_q = [Temperature(config.attn_scale, config.floor_scale, first=1)]
    chunk = config.attention_chunk_size if chunked else None
    cache = Cache(at.name, kv, kv, chunk, chunked=chunk is not None)
    return Attention(
        at, config.hidden_size, heads, cache, on_q=on_q, on_k=on_k, bias=bias, output_bias=bias
    )


class Llama4MoE:
    """The router's score scales the expert's input, and not its result."""

    def __init__(self, at: Scope, config: Llama4Config) -> None:
        one_of("`num_experts_per_tok`", config.num_experts_per_tok, [1])
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.router = Linear(at / "router", width, config.experts, WHOLE, kind="router")
        self.experts = Experts(
            at / "experts", width, config, gate_of(config.hidden_act), gated=True, transposed=True
        )
        self.shared = GatedMLP(at / "shared_expert", width, inner, config.hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        logit, chosen = self.router(x).float().top(1)
        score = logit.sigmoid()
        return self.experts(x * score.to(x.dtype), chosen, score.at_least(1)) + self.shared(x)


def llama4(document: dict[str, Any], top: Scope) -> Decoder:
    config = wrappers.text_config(Llama4Config, document, top, Llama4Wrapper)
    root, width = wrappers.decoder_root(document, top, "language_model.model"), config.hidden_size

    def norm(at: Scope) -> RMSNorm:
        return RMSNorm(at, width, config.rms_norm_eps)

    def layer(index: int, has_rope: bool, chunked: bool) -> list[Block]:
        at = root / "layers" / index
        attention = _attention(at / "self_attn", config, has_rope, chunked)
        mlp: Layer = (
            Llama4MoE(at / "feed_forward", config)
            if config.is_sparse(index)
            else GatedMLP(
                at / "feed_forward", width, config.intermediate_size_mlp, config.hidden_act
            )
        )
        return transformer_layer(at, norm, attention, mlp, mlp_name="feed_forward")

    kinds = zip(config.has_rope(), config.chunked(), strict=True)
    layers = (layer(index, *kind) for index, kind in enumerate(kinds))
    return Decoder(root, config, layers, norm(root / "norm"))

"""Gemma 4, text only: a norm after each block, wide global heads, and experts beside the MLP."""

from typing import Any

from trtq.core.declarations import Cache
from trtq.graph.step import Step
from trtq.graph.tensor import Layer, Tensor
from trtq.models import wrappers
from trtq.models.config import check
from trtq.models.gemma4_config import Gemma4Config, Gemma4Wrapper
from trtq.models.layers.attention import Attention
from trtq.models.layers.basic import GatedMLP, RMSNorm, gate_of, normalize
from trtq.models.layers.decoder import Block, Decoder
from trtq.models.layers.experts import Experts, Router, Routing
from trtq.models.layers.rope import Rope, parameters_for
from trtq.models.layers.scope import Parameter, Scope

_GELU = ("gelu_pytorch_tanh",)


def _norm(at: Scope, config: Gemma4Config, width: int | None = None) -> RMSNorm:
    return RMSNorm(at, width or config.hidden_size, config.rms_norm_eps)


def _attention(at: Scope, config: Gemma4Config, kind: str) -> Attention:
    own, is_sliding = config.heads(at.layer or 0, kind), kind == "sliding_attention"
    kv = own.num_key_value_heads, own.head_dim
    rope = Rope(parameters_for(config, kind), own.head_dim)
    check(rope.width == own.head_dim, "`partial_rotary_factor` needs the `rope_type` proportional")
    return Attention(
        at,
        config.hidden_size,
        config.num_attention_heads,
        Cache(at.name, kv, kv, config.sliding_window if is_sliding else None),
        on_q=[_norm(at / "q_norm", config, own.head_dim), rope],
        on_k=[_norm(at / "k_norm", config, own.head_dim), rope],
        on_v=[lambda v: normalize(v, config.rms_norm_eps).to(v.dtype)],
        bias=config.attention_bias,
        output_bias=config.attention_bias,
        scale=1.0,
        keys_are_values=config.attention_k_eq_v and not is_sliding,
    )


class Routed:
    """The router and the experts each normalize the stream in their own way."""

    def __init__(self, at: Scope, config: Gemma4Config, routing: Routing) -> None:
        width, self.epsilon = config.hidden_size, config.rms_norm_eps
        self.router = Router(at / "router" / "proj", width, routing)
        self.scale = Parameter(at / "router" / "scale", width)
        self.gains = Parameter(at / "router" / "per_expert_scale", routing.experts)
        self.before = _norm(at / "pre_feedforward_layernorm_2", config)
        activation = gate_of(config.hidden_activation, _GELU)
        self.experts = Experts(at / "experts", width, routing, activation, gated=True)
        self.after = _norm(at / "post_feedforward_layernorm_2", config)

    def __call__(self, x: Tensor) -> Tensor:
        step, root = Step.of(x), x.width() ** -0.5
        scaled = normalize(x, self.epsilon) * self.scale.floats(step, lambda scale: scale * root)
        chosen, shares = self.router(scaled.to(x.dtype))
        shares *= self.gains.floats(step).take(chosen)
        return self.after(self.experts(self.before(x), chosen, shares))


def _feed_forward(at: Scope, config: Gemma4Config) -> Layer:
    """It reads the stream itself."""
    before = _norm(at / "pre_feedforward_layernorm", config)
    sizes = config.hidden_size, config.intermediate_size
    mlp = GatedMLP(at / "mlp", *sizes, config.hidden_activation, supported=_GELU)
    after = _norm(at / "post_feedforward_layernorm", config)
    if (routing := config.routing()) is None:
        return lambda x: after(mlp(before(x)))
    dense, routed = _norm(at / "post_feedforward_layernorm_1", config), Routed(at, config, routing)
    return lambda x: after(dense(mlp(before(x))) + routed(x))


def gemma4(document: dict[str, Any], top: Scope) -> Decoder:
    config = wrappers.text_config(Gemma4Config, document, top, Gemma4Wrapper)
    root = wrappers.decoder_root(document, top, "model.language_model")

    def layer(at: Scope, kind: str) -> list[Block]:
        before = _norm(at / "input_layernorm", config)
        attention = _attention(at / "self_attn", config, kind)
        after = _norm(at / "post_attention_layernorm", config)
        return [
            Block((at / "self_attn").name, before, lambda x: after(attention(x))),
            Block(
                (at / "mlp").name,
                lambda x: x,
                _feed_forward(at, config),
                gain=Parameter(at / "layer_scalar", 1),
                beside=((at / "router").name, (at / "experts").name),
            ),
        ]

    return Decoder(
        root,
        config,
        (layer(root / "layers" / index, kind) for index, kind in enumerate(config.kinds())),
        _norm(root / "norm", config),
        embedding_gain=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )

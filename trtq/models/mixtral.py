"""Mixtral, and MiniMax-M2, which adds norms over all heads and a sigmoid router to it."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from trtq.core.declarations import Cache, in_runs
from trtq.core.findings import Finding
from trtq.core.schema import Count, Positive
from trtq.graph.step import Step
from trtq.graph.tensor import Layer, Tensor, concat
from trtq.models import llama
from trtq.models.keys import Document, Values, disputed, spelled, words
from trtq.models.layers.attention import Attention
from trtq.models.layers.basic import RMSNorm, gate_of
from trtq.models.layers.decoder import Block, Decoder, transformer_layer
from trtq.models.layers.experts import BiasedRouter, Experts, Router, Routing
from trtq.models.layers.rope import Rope, read_parameters
from trtq.models.layers.scope import Scope


class MixtralLikeConfig(llama.LlamaLikeConfig, Routing):
    moe_intermediate_size: Annotated[Count, spelled("intermediate_size")]
    num_key_value_heads: Count | None = 8

    harmless = words("router_jitter_noise")  # only in training


class MixtralConfig(MixtralLikeConfig):
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


class MiniMaxConfig(MixtralLikeConfig):
    rope_theta: Positive = 5e6
    head_dim: Count = 128
    rotary_dim: Count | None = None

    harmless = words("use_mtp num_mtp_modules mtp_transformer_layers mlp_intermediate_size")
    supported: ClassVar[Values] = {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0, None),
    }
    ignored: ClassVar[Values] = {"attn_type_list": (1,)}

    def rope(self) -> Rope:
        part = self.partial_rotary_factor or (self.rotary_dim or self.head_dim) / self.head_dim
        parameters = read_parameters(self.model_copy(update={"partial_rotary_factor": part}))
        return Rope(parameters, self.head_dim)

    def disputes(self, document: Document, path: str) -> Iterator[Finding]:
        yield from super().disputes(document, path)
        if self.rotary_dim not in (None, width := self.rope().width):
            reading = f"`partial_rotary_factor` rotates {width} values, and trtq follows that."
            yield disputed("rotary_dim", self.rotary_dim, reading)


def _moe_name(top: Scope) -> str:
    """transformers 5 can also save these models under its own names."""
    return "mlp" if (top.decoder() / "layers" / 0 / "mlp.gate").is_stored() else "block_sparse_moe"


def _routed(at: Scope, config: MixtralLikeConfig, router: Router) -> Layer:
    renamed = (at / "experts.0.up_proj").is_stored()
    names = ("gate_proj", "up_proj", "down_proj") if renamed else ("w1", "w3", "w2")
    activation = gate_of(config.hidden_act)
    experts = Experts(
        at / "experts", config.hidden_size, config, activation, gated=True, names=names
    )
    return lambda x: experts(x, *router(x))


def mixtral(document: dict[str, Any], top: Scope) -> Decoder:
    config = MixtralConfig.checked(document, top)

    def experts(at: Scope, index: int) -> Layer:
        return _routed(at, config, Router(at / "gate", config.hidden_size, config))

    return llama.decoder(top, config, experts=experts, mlp_name=_moe_name(top))


class WideNormAttention:
    """The queries of all heads are normalized as one vector, and so are the keys."""

    def __init__(self, at: Scope, config: MiniMaxConfig) -> None:
        heads, rope = config.num_attention_heads, [config.rope()]
        kv = (config.num_key_value_heads or heads, config.head_dim)
        self.attention = Attention(
            at, config.hidden_size, heads, Cache(at.name, kv, kv), on_q=rope, on_k=rope
        )
        self.epsilon, runs = config.rms_norm_eps, self.attention.runs
        self.norms = [
            RMSNorm(at / f"{part}_norm", run.count * run.width, self.epsilon, in_runs(run))
            for part, run in (("q", runs["q_proj"]), ("k", runs["k_proj"]))
        ]

    def __call__(self, x: Tensor) -> Tensor:
        step, (*both, v) = Step.of(x), self.attention.project(x)
        wide = [y.flatten().float() for y in both]
        squares = step.mean_over_ranks(concat([(y * y).mean(-1, keep=True) for y in wide], -1))
        q, k = (
            (y / size * norm.weight(step)).to(x.dtype).heads(v.width())
            for y, size, norm in zip(
                wide, (squares + self.epsilon).sqrt().split(1, 1), self.norms, strict=True
            )
        )
        return self.attention.o_proj(self.attention.attend(q, k, v))


def minimax_m2(document: dict[str, Any], top: Scope) -> Decoder:
    config = MiniMaxConfig.checked(document, top)
    root, width, moe = top.decoder(), config.hidden_size, _moe_name(top)

    def norm(at: Scope) -> RMSNorm:
        return RMSNorm(at, width, config.rms_norm_eps)

    def layer(at: Scope) -> list[Block]:
        attention = WideNormAttention(at / "self_attn", config)
        router = BiasedRouter(at / moe / "gate", width, config, at / moe)
        return transformer_layer(
            at, norm, attention, _routed(at / moe, config, router), mlp_name=moe
        )

    layers = (layer(root / "layers" / index) for index in range(config.num_hidden_layers))
    return Decoder(root, config, layers, norm(root / "norm"))

"""Mistral 3 and 4, text only: Mistral, Ministral or DeepSeek-V3, with queries that grow far in."""

from collections.abc import Iterator
from typing import Any, ClassVar

from trtq.core.findings import Finding
from trtq.core.schema import Count, Positive, parse
from trtq.graph.tensor import Layer
from trtq.models import deepseek, llama
from trtq.models.config import DraftLayers, Index, check
from trtq.models.keys import Document, Section, Values, settled, words
from trtq.models.layers.attention import Temperature
from trtq.models.layers.decoder import Decoder
from trtq.models.layers.experts import Router
from trtq.models.layers.rope import read_parameters
from trtq.models.layers.scope import Scope
from trtq.models.rope_keys import NonNegative, Parameters, RotaryConfig
from trtq.models.wrappers import TiedWrapper, text_config, text_type

_BETA = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}


class Mistral3Wrapper(TiedWrapper):
    harmless = words("""
        image_token_index multimodal_projector_bias projector_hidden_act spatial_merge_size
        vision_feature_layer
    """)


class _Scaling(Section):
    llama_4_scaling_beta: NonNegative
    original_max_position_embeddings: Count


class TemperedConfig(RotaryConfig):
    """Its RoPE parameters also say how the queries grow."""

    usual_rope: ClassVar[dict[str, Any]]

    def _stated(self) -> dict[str, Any]:
        return super().stated_rope() or self.usual_rope

    def stated_rope(self) -> dict[str, Any]:
        own = (_BETA, "max_position_embeddings")
        return {key: value for key, value in self._stated().items() if key not in own}

    def temperature(self) -> Temperature:
        period = read_parameters(self).original_max_position_embeddings
        stated = self._stated() | {"original_max_position_embeddings": period}
        scaling = parse(_Scaling, stated, "config.json's `rope_parameters` or `rope_scaling`")
        return Temperature(scaling.llama_4_scaling_beta, scaling.original_max_position_embeddings)


class MinistralConfig(TemperedConfig, llama.LlamaLikeConfig):
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    usual_rope = _YARN | {
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
    }

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


class Mistral4Config(TemperedConfig, deepseek.DeepseekConfig):
    num_nextn_predict_layers: DraftLayers = None
    first_k_dense_replace: Index = 0
    routed_scaling_factor: Positive | None = 1.0
    n_group: Count | None = 1
    topk_group: Count | None = 1

    usual_rope = _YARN | {
        "rope_theta": 1e4,
        "factor": 128,
        "original_max_position_embeddings": 8192,
    }
    harmless = words("head_dim")  # transformers sets it to the width of a whole query
    supported: ClassVar[Values] = {"scoring_func": ("softmax", None), "topk_method": (None,)}
    ignored: ClassVar[Values] = {"mlp_bias": (False,)}

    def latent_rope(self) -> Parameters:
        """Here `partial_rotary_factor` is the rotary part's share of a whole query."""
        rope, rotary = read_parameters(self), self.qk_rope_head_dim
        stated = self.stated_rope().get("partial_rotary_factor")
        check(
            stated is None or int((self.qk_nope_head_dim + rotary) * stated) == rotary,
            "`partial_rotary_factor` should be `qk_rope_head_dim` over its sum with "
            "`qk_nope_head_dim`",
        )
        return rope.model_copy(update={"partial_rotary_factor": 1.0})

    def score_gain(self) -> float:
        """Mistral sets `mscale_all_dim` only so that it cancels `mscale`."""
        return 1.0

    def disputes(self, document: Document, path: str) -> Iterator[Finding]:
        yield from super().disputes(document, path)
        if (theirs := super().score_gain()) != 1:
            (where,) = self.rope_sets()
            yield settled(
                f"{path}{where}mscale_all_dim",
                self.latent_rope().mscale_all_dim,
                f"transformers multiplies the attention scores by {theirs:.3g} for it. trtq leaves "
                "them as they are, like the loaders of Mistral's own format.",
            )

    def router(self, at: Scope, width: int) -> Router:
        check(
            (self.n_group or 1) == (self.topk_group or 1),
            "trtq routes this architecture among all experts, so `topk_group` must be `n_group`",
        )
        return Router(at, width, self)


def _ministral(config: MinistralConfig, top: Scope, root: str = "model") -> Decoder:
    return llama.decoder(top, config, on_q=[config.temperature()], root=root)


def _mistral4(config: Mistral4Config, root: Scope) -> Decoder:
    def attention(at: Scope) -> Layer:
        latent = deepseek.LatentAttention(at, config)
        latent.on_q.append(config.temperature())
        return latent

    return deepseek.decoder(config, root, attention)


def ministral3(document: dict[str, Any], top: Scope) -> Decoder:
    return _ministral(MinistralConfig.checked(document, top), top)


def mistral4(document: dict[str, Any], top: Scope) -> Decoder:
    return _mistral4(Mistral4Config.checked(document, top), top.decoder())


def mistral3(document: dict[str, Any], top: Scope) -> Decoder:
    kind, root = text_type(document, "mistral", "ministral3", "mistral4"), "language_model.model"
    check("model_type" in document["text_config"], "`text_config.model_type` is missing")
    if kind == "mistral4":
        return _mistral4(
            text_config(Mistral4Config, document, top, Mistral3Wrapper), top.decoder(root)
        )
    if kind == "ministral3":
        return _ministral(text_config(MinistralConfig, document, top, Mistral3Wrapper), top, root)
    return llama.decoder(
        top, text_config(llama.MistralConfig, document, top, Mistral3Wrapper), root=root
    )

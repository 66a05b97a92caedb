"""The keys of Gemma 4's config.json."""

from typing import Annotated, Any, ClassVar

from trtq.core.schema import Count, Positive, parse
from trtq.models.config import Layers, check, one_of, per_layer
from trtq.models.keys import Document, Section, Values, spelled, words
from trtq.models.layers.experts import Routing
from trtq.models.rope_keys import ATTENTION_KINDS, RopeByKind
from trtq.models.wrappers import TiedWrapper

_GLOBAL_EVERY = 6  # layers, if `layer_types` does not say


class Gemma4Wrapper(TiedWrapper):
    harmless = words("""
        boa_token_id boi_token_id eoa_token_id eoa_token_index eoi_token_id
        vision_soft_tokens_per_image
    """)


class Heads(Section):
    """An entry of `per_layer_config`."""

    head_dim: Count
    num_key_value_heads: Count


class GemmaRouting(Routing):
    num_experts_per_tok: Annotated[Count, spelled("top_k_experts")]


class Gemma4Config(RopeByKind):
    tie_word_embeddings: bool = True
    num_hidden_layers: Layers
    intermediate_size: Count
    rms_norm_eps: Positive = 1e-6
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None
    hidden_size_per_layer_input: int = 256

    num_attention_heads: Count
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    layer_types: list[str] | None = None
    sliding_window: Count = 512
    # The heads of the global layers, as Google's configs and as transformers' own give them.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, dict[str, Any]] | None = None

    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    usual_ropes: ClassVar[Document] = {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    }
    # Only layers that share a cache or have inputs of their own use these.
    harmless = words("use_double_wide_mlp vocab_size_per_layer_input")
    supported: ClassVar[Values] = {
        "num_kv_shared_layers": (0,),
        "use_bidirectional_attention": (None, "vision"),
    }

    def kinds(self) -> list[str]:
        count = self.num_hidden_layers
        one_of("`hidden_size_per_layer_input`", self.hidden_size_per_layer_input, [0])
        usual = [ATTENTION_KINDS[(index + 1) % _GLOBAL_EVERY > 0] for index in range(count - 1)]
        kinds = self.layer_types or [*usual, "full_attention"]
        check(kinds[-1] == "full_attention", "the last of `layer_types` must be full_attention")
        return per_layer("layer_types", kinds, count, ATTENTION_KINDS)

    def heads(self, index: int, kind: str) -> Heads:
        own: dict[str, Any] = {}
        if "per_layer_config" in self.model_fields_set:
            entries = self.per_layer_config or {}
            check(all(map(str.isdecimal, entries)), "`per_layer_config` should be by layer number")
            own = next((own for key, own in entries.items() if int(key[:9]) == index), {})
        elif kind == "full_attention":
            own = {"head_dim": self.global_head_dim}
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                own["num_key_value_heads"] = self.num_global_key_value_heads
        for key in own:
            one_of("key in `per_layer_config`", key, list(Heads.model_fields))
        usual = {"head_dim": self.head_dim, "num_key_value_heads": self.num_key_value_heads}
        return parse(Heads, usual | own, "config.json's `per_layer_config`")

    def routing(self) -> Routing | None:
        if not self.enable_moe_block:
            return None
        sizes = self.model_dump(include={"num_experts", "top_k_experts", "moe_intermediate_size"})
        return parse(GemmaRouting, sizes, "config.json, with `enable_moe_block`")

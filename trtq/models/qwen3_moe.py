"""Qwen3-MoE: Qwen3 with softmax-routed experts."""

from typing import Any, ClassVar

from trtq.core.schema import Count
from trtq.graph.tensor import Layer
from trtq.models import llama
from trtq.models.config import Index
from trtq.models.keys import Values, words
from trtq.models.layers.decoder import Decoder
from trtq.models.layers.experts import Routing, SparseMLP
from trtq.models.layers.scope import Scope


class Qwen3MoeConfig(llama.LlamaLikeConfig, Routing):
    num_key_value_heads: Count | None = 4
    attention_bias: bool = False
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] | None = None
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096

    harmless = words("max_window_layers")  # unlike in Qwen3, every layer slides or none
    ignored: ClassVar[Values] = {
        "shared_expert_intermediate_size": (0,),
        "qkv_bias": (False,),
        "use_qk_norm": (True,),
    }

    def normalizes(self) -> bool:
        return bool(self.norm_topk_prob)

    def windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers


def qwen3_moe(document: dict[str, Any], top: Scope) -> Decoder:
    config = Qwen3MoeConfig.checked(document, top)

    def experts(at: Scope, index: int) -> Layer | None:
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return None
        return SparseMLP(at, config.hidden_size, config, config.hidden_act)

    bias = config.attention_bias
    return llama.decoder(
        top, config, qkv_bias=bias, output_bias=bias, head_norms=True, experts=experts
    )

"""The small models that scripts/gpu_check.py builds: one for each kind of layer and format."""

from dataclasses import dataclass
from typing import Any

BASE = {
    **{"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64},
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_DENSE = ("llama", "mistral", "qwen3_5")
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 20},
    "qwen3_moe": {},
    "nemotron_h": {
        **{"hybrid_override_pattern": "ME*-", "moe_latent_size": 128, "n_groups": 2},
        "moe_shared_expert_intermediate_size": 256,
        **{"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 64},
    },
    "glm4_moe_lite": {
        **{"q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 64},
        **{"qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
    },
    "mimo_v2_flash": {
        **{"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window": 20},
        **{"head_dim": 192, "v_head_dim": 128},
    },
    "glm_moe_dsa": {
        **{"q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 64, "first_k_dense_replace": 1},
        **{"qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
        **{"index_topk": 24, "indexer_types": ["full", "shared"]},
    },
    "gemma4_text": {
        **{"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20},
        **{"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
        **{"enable_moe_block": True, "top_k_experts": 2, "num_experts_per_tok": None},
    },
    "qwen3_5": {
        **{"full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 16},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    },
}


@dataclass(frozen=True)
class ModelCase:
    family: str
    algorithm: str = "FP8"  # as ModelOpt names it
    weight_only: bool = False
    kv_scales: bool = True

    @property
    def name(self) -> str:
        notes = {"weight-only": self.weight_only, "without KV scales": not self.kv_scales}
        return " ".join([self.family, self.algorithm, *(note for note in notes if notes[note])])

    @property
    def _has_fp8_cache(self) -> bool:
        return not self.weight_only and self.algorithm != "NONE"

    def config(self) -> dict[str, Any]:
        """Its config.json."""
        quantization = {
            "quant_algo": self.algorithm,
            "kv_cache_quant_algo": "FP8" if self._has_fp8_cache and self.kv_scales else None,
            "ignore": ["lm_head"],
        }
        own = {"model_type": self.family, "quantization_config": quantization}
        return BASE | ({} if self.family in _DENSE else _EXPERTS) | FAMILIES[self.family] | own

    def precision(self) -> dict[str, str]:
        return {
            "activations": "unquantized" if self.weight_only else "auto",
            "kv_cache": "fp8" if self._has_fp8_cache else "auto",
        }


# What users build by default, for each family.
MAIN_CASES = [ModelCase(family) for family in FAMILIES]
OTHER_CASES = [
    # Unquantized activations leave little rounding noise, so these are the sharpest.
    *(ModelCase(family, weight_only=True) for family in FAMILIES),
    *(ModelCase("llama", algorithm) for algorithm in ("NVFP4", "W4A16_NVFP4", "NONE")),
    ModelCase("mistral", kv_scales=False),  # a plugin gets one constant as two inputs
    *(ModelCase(family, "NVFP4") for family in ("mimo_v2_flash", "qwen3_5")),
]

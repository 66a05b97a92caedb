"""Tiny models by name. tests/models/test_dense_parity.py has the variants of Llama itself."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from devtools import producers

_NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
    "num_hidden_layers": ...,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 3,
    "chunk_size": 16,
    # transformers clamps time steps to this. NVIDIA's code, and trtq, clamp to `time_step_limit`.
    "time_step_min": 1e-12,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
_MIMO = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    "num_attention_heads": 8,
    "head_dim": 48,
    "v_head_dim": 32,
    "sliding_window": 11,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_TEMPERED = _YARN | {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 24}
_LLAMA4 = {
    "num_hidden_layers": 3,
    "num_local_experts": 4,
    "intermediate_size_mlp": 128,
    "moe_layers": [0, 2],
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 20,
    "floor_scale": 9,
    "attn_scale": 0.3,
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 11,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_LAGUNA = {
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [4, 8],
    "sliding_window": 11,
    "shared_expert_intermediate_size": 48,
    "moe_routed_scaling_factor": 2.5,
    "moe_router_logit_softcapping": 2.0,
    "rope_parameters": {
        "full_attention": _YARN | {"partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
# With fewer heads, many keys would tie at a score of zero.
_INDEXED = _LATENT | {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 32}
# The text models that are published inside a multimodal one.
WRAPPERS = {"kimi": "kimi_k25", "mistral4": "mistral3", "gemma4-moe": "gemma4", "llama4": "llama4"}

FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "nemotron": ("nemotron_h", _NEMOTRON),
    "nemotron-latent": (
        "nemotron_h",
        _NEMOTRON
        | {"moe_latent_size": 32, "n_groups": 1, "conv_kernel": 3, "use_conv_bias": False}
        | {
            "use_bias": True,
            "mlp_bias": True,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    "glm": ("glm4_moe_lite", _LATENT | {"n_shared_experts": 2, "attention_bias": True}),
    "deepseek": (
        "deepseek_v3",
        _LATENT
        | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "rope_parameters": _YARN},
    ),
    "deepseek-plain-q": (
        "deepseek_v3",
        _LATENT
        | {
            "first_k_dense_replace": 0,
            "n_group": 4,
            "topk_group": 3,
            "q_lora_rank": None,
            "rope_interleave": False,
        },
    ),
    "mimo": ("mimo_v2_flash", _MIMO),
    "mimo-wide-window": (
        "mimo_v2_flash",
        _MIMO | {"sliding_window": 45, "num_key_value_heads": 1, "attention_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5
        | _EXPERTS
        | {
            "shared_expert_intermediate_size": 48,
            "linear_num_key_heads": 6,
            "linear_conv_kernel_dim": 2,
        },
    ),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "kimi": ("deepseek_v3", _LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}),
    "mixtral": ("mixtral", _MIXTRAL | {"sliding_window": 40}),
    "minimax": ("minimax_m2", _MIXTRAL | {"rotary_dim": 16}),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
    "qwen3_next": (
        "qwen3_next",
        _QWEN3_5
        | _EXPERTS
        | {"shared_expert_intermediate_size": 48, "mlp_only_layers": [1], "rope_parameters": ...},
    ),
    "ministral3": ("ministral3", {"rope_parameters": _TEMPERED}),
    "mistral4": ("mistral4", _LATENT | {"rope_parameters": _TEMPERED | {"mscale_all_dim": 0.0}}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "llama4": ("llama4_text", _LLAMA4),
    "laguna": ("laguna", _EXPERTS | _LAGUNA),
    "deepseek_v32": (
        "deepseek_v32",
        _INDEXED
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rope_parameters": _YARN},
    ),
    "glm_dsa": (
        "glm_moe_dsa",
        _INDEXED
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
        | {"indexer_types": ["full", "shared", "full"]},
    ),
    "gpt_oss": ("gpt_oss", _MIXTRAL | {"sliding_window": 11, "swiglu_limit": 1.5}),
}


ASKED = os.environ.get("TRTQ_FAMILIES")
# Between them they have most kinds of block. Each other family gets only the quick tests.
USUAL = ["nemotron-latent", "glm", "mimo", "qwen3_5_moe"]


def chosen(usual: Collection[str] = USUAL, every: Iterable[str] = FAMILIES) -> list[str]:
    """For a slow test of each family. `TRTQ_FAMILIES` may list others, or say `all`."""
    wanted = ASKED.split(",") if ASKED else usual
    return [name for name in every if ASKED == "all" or name in wanted]


def with_formats(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each in one of ModelOpt's two formats, in turn; or in both if `TRTQ_FAMILIES` is set."""
    both = ("FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG")
    if ASKED:
        return [(name, recipe) for name in chosen(every=names) for recipe in both]
    return [(name, both[index % 2]) for index, name in enumerate(names)]


def has_kv_scales(name: str) -> bool:
    """transformers' latent attention has no k_proj to hang one on."""
    return "kv_lora_rank" not in FAMILIES[name][1]


def model(name: str, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> producers.Model:
    model_type, options = FAMILIES[name]
    made = producers.random_model(model_type, dtype, WRAPPERS.get(name), **options | changes)
    for key, value in made.state_dict().items():
        # Llama 4's router scales the experts' input down, so the shared one would drown them.
        if name == "llama4" and key.endswith("experts.down_proj"):
            value *= 6
    return made

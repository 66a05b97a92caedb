"""Tiny models by name. tests/models/test_dense_parity.py has the variants of Llama itself."""

import os

import torch

from support import producers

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

FAMILIES = {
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
}


# Between them they have every kind of block. Each other family gets only the quick tests.
USUAL = ["nemotron-latent", "glm", "mimo", "qwen3_5_moe"]


def chosen(usual=USUAL, every=FAMILIES):
    """For a slow test of each family. `TRTQ_FAMILIES` may list others, or say `all`."""
    asked = os.environ.get("TRTQ_FAMILIES")
    return [
        name for name in every if asked == "all" or name in (asked.split(",") if asked else usual)
    ]


def with_formats(names):
    """Each in one of ModelOpt's two formats, in turn; or in both if `TRTQ_FAMILIES` is set."""
    both = ("FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG")
    if os.environ.get("TRTQ_FAMILIES"):
        return [(name, recipe) for name in chosen(every=names) for recipe in both]
    return [(name, both[index % 2]) for index, name in enumerate(names)]


def has_kv_scales(name):
    """transformers' latent attention has no k_proj to hang one on."""
    return "kv_lora_rank" not in FAMILIES[name][1]


def model(name, dtype=torch.bfloat16, **changes):
    model_type, options = FAMILIES[name]
    return producers.random_model(model_type, dtype, **options | changes)

"""Targets, configs and checkpoints for the tests of the tensorrt-llm backend."""

import torch

from devtools import producers
from devtools.helpers import editing_json, editing_tensors

NANO = {
    **{"model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688},
    **{"hybrid_override_pattern": "ME*E" * 13, "intermediate_size": 1856, "n_groups": 8},
    **{"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128},
    **{"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128},
    **{"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
    "moe_shared_expert_intermediate_size": 3712,
}


def target(**settings):
    return {"gpu": "b200", "backend": "tensorrt-llm"} | settings


def block_fp8(model, folder):
    """In DeepSeek's layout, with scales that are no powers of two."""
    producers.save(model, folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "_proj" in name]:
            grid = [-(-length // 128) for length in tensors[name].shape]
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (torch.rand(grid) / 100 + 0.01).bfloat16()
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return folder

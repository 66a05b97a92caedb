"""The model families that TensorRT-LLM runs, and what it assumes of each."""

from trtq.backends.tensorrt_llm import releases

ENGINE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# model_type: its class, and the first release that runs it.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "1.0"),
    "mistral": ("MistralForCausalLM", "1.0"),
    "qwen2": ("Qwen2ForCausalLM", "1.0"),
    "qwen3": ("Qwen3ForCausalLM", "1.0"),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "1.0"),
    "deepseek_v3": ("DeepseekV3ForCausalLM", "1.0"),
    "nemotron_h": ("NemotronHForCausalLM", "1.2"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", releases.QWEN3_5),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", releases.QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", releases.QWEN3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", releases.QWEN3_5),
}
# Where a checkpoint may keep its decoder, beside `model.`.
OTHER_ROOTS = {"nemotron_h": "backbone."} | {
    family: "model.language_model." for family in ARCHITECTURES if family.startswith("qwen3_5")
}
# What it runs as one module. An engine keeps gate and up apart.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "kv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# Keys of config.json that the PyTorch runtime does not read: their default, and what it assumes.
ASSUMED: dict[str, dict[str, tuple[object, object]]] = {
    "nemotron_h": {"norm_topk_prob": (True, True)},
    "qwen3_moe": {
        "norm_topk_prob": (False, True),
        "mlp_only_layers": (False, False),
        "decoder_sparse_step": (1, 1),
    },
    "deepseek_v3": {
        "norm_topk_prob": (True, True),
        "rope_interleave": (True, True),
        "attention_bias": (False, False),
    },
}

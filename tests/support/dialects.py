"""One choice of exclusions, as each dialect of quantization config spells it."""

FP8_GROUP = {"num_bits": 8, "type": "float"}
ROUTER_AND_LAYERS_7_AND_16 = {
    "modelopt": {
        "quant_algo": "FP8",
        "exclude_modules": ["*.mlp.gate", "model.layers.7.*", "model.layers.16*", "lm_head"],
    },
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": FP8_GROUP}},
        "ignore": [
            r"re:.*mlp\.gate$",
            r"re:model\.layers\.(7|16)\.",
            "lm_head",
            "model.layers.2",
            r"re:layers\.3\.",
        ],
    },
    "autoround": {
        "quant_method": "auto-round",
        "bits": 8,
        "data_type": "fp",
        "block_name_to_quantize": "model.layers",
        "extra_config": {
            key: {"bits": 16} for key in ("mlp.gate", "model.layers.7", r"layers\.16\.")
        },
    },
    "transformers-fp8": {
        "quant_method": "fp8",
        "modules_to_not_convert": ["gate", "model.layers.7", "model.layers.1[6]"],
    },
}

"""Reads checkpoints as TensorRT-LLM's source does, with torch and with nothing of trtq's."""

import fnmatch
import json
import re

import torch
from safetensors.torch import load_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def unpack(codes, block_scales):
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    return values * block_scales.double().repeat_interleave(16, 1)


def hugging_face(folder):
    """Every tensor in float64, with weights dequantized and without their scales."""
    files = list(folder.glob("model*.safetensors"))
    stored = {name: value for file in files for name, value in load_file(file).items()}
    plain = {}
    for name, value in stored.items():
        module, _, leaf = name.rpartition(".")
        scale = stored.get(f"{module}.weight_scale")
        if leaf == "weight_packed":
            plain[f"{module}.weight"] = (
                unpack(value, scale) / stored[f"{module}.weight_global_scale"]
            )
        elif leaf == "weight" and value.dtype == torch.uint8:
            plain[name] = unpack(value, scale) * stored[f"{module}.weight_scale_2"]
        elif leaf == "weight" and scale is not None:
            plain[name] = value.double() * scale.double().reshape(-1, 1)
        elif leaf == "weight" and f"{name}_scale_inv" in stored:
            blocks = torch.kron(stored[f"{name}_scale_inv"].double(), torch.ones(128, 128))
            plain[name] = value.double() * blocks[: len(value), : value.shape[1]]
        elif "_scale" not in leaf:
            plain[name] = value.double()
    return plain


def _algorithm(folder, config, name):
    quantization = config["quantization"]
    if quantization["quant_algo"] == "MIXED_PRECISION":
        layers = json.loads((folder / "quant_cfg.json").read_text())["quantized_layers"]
        return next((v["quant_algo"] for k, v in layers.items() if fnmatch.fnmatch(name, k)), None)
    patterns = quantization.get("exclude_modules") or ()
    return (
        None if any(fnmatch.fnmatchcase(name, p) for p in patterns) else quantization["quant_algo"]
    )


def _linear(tensors, name, algorithm):
    """Takes the tensors that the config makes the loader look for, so a wrong config fails."""
    weight = tensors.pop(f"{name}.weight")
    if algorithm is None:
        assert weight.dtype == torch.bfloat16
        return weight.double()
    assert tensors.pop(f"{name}.activation_scaling_factor").shape == (1,)
    scale = tensors.pop(f"{name}.weights_scaling_factor")
    if algorithm == "NVFP4":
        return unpack(weight, scale) * tensors.pop(f"{name}.weights_scaling_factor_2")
    assert (algorithm, weight.dtype, scale.shape) == ("FP8", torch.float8_e4m3fn, (1,))
    return weight.double() * scale


def engine_checkpoint(folder):
    """The ranks joined, under Hugging Face's names; and each layer's KV scale."""
    config = json.loads((folder / "config.json").read_text())
    tp, pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    assert config["mapping"]["world_size"] == tp * pp == len(list(folder.glob("rank*")))
    size, kv_heads = config["head_size"], config["num_key_value_heads"]
    qkv = [config["num_attention_heads"] // tp * size, *[-(-kv_heads // tp) * size] * 2]
    plain, kv_scales = {}, {}

    def same(name):
        first, *others = (rank.pop(name) for rank in ranks)
        assert all(torch.equal(first, other) for other in others)
        return first.double()

    def linear(name):
        return [_linear(rank, name, _algorithm(folder, config, name)) for rank in ranks]

    def biases(name):
        return [rank.pop(f"{name}.bias").double() for rank in ranks]

    layers = torch.arange(config["num_hidden_layers"]).tensor_split(pp)
    for stage in range(pp):
        ranks = [load_file(folder / f"rank{stage * tp + n}.safetensors") for n in range(tp)]
        if stage == 0:
            plain["model.embed_tokens.weight"] = same("transformer.vocab_embedding.weight")
        for number, layer in enumerate(layers[stage].tolist()):
            at, to = f"transformer.layers.{number}", f"model.layers.{layer}"
            norms = {
                "input_layernorm": "input_layernorm",
                "post_layernorm": "post_attention_layernorm",
            }
            if config.get("qwen_type") == "qwen3":
                norms |= {f"attention.{x}_layernorm": f"self_attn.{x}_norm" for x in "qk"}
            for name, source in norms.items():
                plain[f"{to}.{source}.weight"] = same(f"{at}.{name}.weight")
            stacks = {"weight": linear(f"{at}.attention.qkv")}
            if config["attn_bias"]:
                stacks["bias"] = biases(f"{at}.attention.qkv")
                if "qwen_type" not in config:
                    plain[f"{to}.self_attn.o_proj.bias"] = same(f"{at}.attention.dense.bias")
            for leaf, stack in stacks.items():
                for x, parts in zip(
                    "qkv", zip(*(s.split(qkv) for s in stack), strict=True), strict=True
                ):
                    copies = 1 if x == "q" else max(1, tp // kv_heads)
                    assert all(torch.equal(p, parts[n - n % copies]) for n, p in enumerate(parts))
                    plain[f"{to}.self_attn.{x}_proj.{leaf}"] = torch.cat(parts[::copies])
            plain[f"{to}.self_attn.o_proj.weight"] = torch.cat(linear(f"{at}.attention.dense"), 1)
            plain[f"{to}.mlp.down_proj.weight"] = torch.cat(linear(f"{at}.mlp.proj"), 1)
            for name, source in (("fc", "gate_proj"), ("gate", "up_proj")):
                plain[f"{to}.mlp.{source}.weight"] = torch.cat(linear(f"{at}.mlp.{name}"))
                if config["mlp_bias"]:
                    plain[f"{to}.mlp.{source}.bias"] = torch.cat(biases(f"{at}.mlp.{name}"))
            if config["mlp_bias"]:
                plain[f"{to}.mlp.down_proj.bias"] = same(f"{at}.mlp.proj.bias")
            if config["quantization"]["kv_cache_quant_algo"]:
                kv_scales[layer] = same(f"{at}.attention.kv_cache_scaling_factor").item()
        if stage == pp - 1:
            plain["model.norm.weight"] = same("transformer.ln_f.weight")
            head = torch.cat(linear("lm_head"))
            assert len(head) % tp == 0 and not head[config["vocab_size"] :].any()
            plain["lm_head.weight"] = head[: config["vocab_size"]]
        assert not any(ranks)
    return plain, kv_scales


_FUSED = {
    r"[qkv]_proj": "qkv_proj",
    r"(gate|up)_proj": "gate_up_proj",
    r"in_proj_(qkv|z)": "in_proj_qkvz",
    r"in_proj_[ab]": "in_proj_ba",
    r"q_a_proj": "kv_a_proj_with_mqa",
}


def runtime_formats(folder):
    """For each stored matrix or convolution: what the PyTorch runtime expects, and what is there.

    By the strictest of its rules, in which a pattern must match the runtime's module by itself.
    """
    config = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    family = json.loads((folder / "config.json").read_text())["model_type"]
    stored = {
        k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()
    }
    for name, weight in stored.items():
        module, _, leaf = name.rpartition(".")
        if leaf != "weight" or weight.dim() < 2 or re.search("embed|visual", name):
            continue
        own = re.sub(r"^(backbone|model\.language_model)\.", "model.", module)
        runtime = re.sub(r"(?<=\.experts)\..*", "", own)
        for pattern, fused in _FUSED.items():
            runtime = re.sub(rf"\.{pattern}$", f".{fused}", runtime)
        if "qwen3_5" in family and "moe" not in family:
            runtime = runtime.replace(".mlp.", ".mlp.mlp.")
        expected = config["quant_algo"]
        if expected == "MIXED_PRECISION":
            key = own if ".experts." in own else runtime
            expected = config["quantized_layers"].get(key, {}).get("quant_algo")
        if any(fnmatch.fnmatchcase(runtime, pattern) for pattern in config["exclude_modules"]):
            expected = None
        scales = {
            leaf: stored[f"{module}.{leaf}"].dim()
            for leaf in ("weight_scale", "weight_scale_2", "weight_scale_inv", "input_scale")
            if f"{module}.{leaf}" in stored
        }
        layouts = {
            None: {},
            "FP8": {"weight_scale": 0, "input_scale": 0},
            "FP8_PER_CHANNEL_PER_TOKEN": {"weight_scale": 1},
            "FP8_BLOCK_SCALES": {"weight_scale_inv": 2},
            "NVFP4": {"weight_scale": 2, "weight_scale_2": 0, "input_scale": 0},
            "W4A16_NVFP4": {"weight_scale": 2, "weight_scale_2": 0},
        }
        yield runtime, expected, next(key for key, layout in layouts.items() if layout == scales)

"""Each stored format gives the weights that its producer meant, and builds as planned."""

import json

import numpy as np
import pytest
import torch
import transformers
from modelopt.torch.quantization.tensor_quant import fp8_eager

import trtq
from devtools import families, producers
from devtools.helpers import (
    assert_parity,
    build,
    cli_json,
    editing_json,
    editing_tensors,
    formats,
    on_cpu,
)
from devtools.producers import TOKENS

pytestmark = pytest.mark.usefixtures("engines_only")

NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
FP4_GROUP = {"num_bits": 4, "type": "float", "group_size": 16}
CONFIGS = {
    "autoround": {
        "quant_method": "auto-round",
        "bits": 4,
        "act_bits": 4,
        "data_type": "nv_fp",
        "block_name_to_quantize": "model.layers",
    },
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "g": {"targets": ["Linear"], "weights": FP4_GROUP, "input_activations": FP4_GROUP}
        },
        "ignore": ["lm_head"],
    },
}


def set_config(folder, quantization):
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = quantization


def built(folder, tmp_path, **sections):
    audit = cli_json("inspect", build(folder, tmp_path / "engines", **sections))["audit"]
    return {row["name"]: (row["stored"], row["built"]) for row in audit}


@pytest.mark.parametrize("dialect", CONFIGS)
def test_reciprocal_global_scales_give_modelopts_weights(dialect, nvfp4_llama, copy_of, tmp_path):
    folder = copy_of(nvfp4_llama)
    with editing_tensors(folder) as tensors:
        for module in [n.removesuffix(".weight_scale_2") for n in tensors if n.endswith("scale_2")]:
            tensors[f"{module}.weight_packed"] = tensors.pop(f"{module}.weight")
            tensors[f"{module}.weight_global_scale"] = 1 / tensors.pop(
                f"{module}.weight_scale_2"
            ).reshape(1)
            tensors[f"{module}.input_global_scale"] = 1 / tensors.pop(
                f"{module}.input_scale"
            ).reshape(1)
    set_config(folder, CONFIGS[dialect])
    plan = trtq.plan(folder)
    assert (plan["quantization"]["dialect"], plan["findings"]) == (dialect, [])
    expected = producers.logits(producers.dequantized_model(nvfp4_llama))
    assert_parity(on_cpu(folder, tmp_path / "exact"), TOKENS, expected, [7])
    simulated = producers.simulated_logits(nvfp4_llama, TOKENS[:2])
    actual = on_cpu(folder, tmp_path / "rounded", {"dtype": "float32"}).logits(TOKENS[:2])
    np.testing.assert_allclose(actual, simulated, rtol=0, atol=1e-3)

    with editing_tensors(folder) as tensors:
        tensors[f"{module}.weight_global_scale"] *= 0
    with pytest.raises(trtq.TrtqError, match=f"{module}.weight_global_scale is 0"):
        build(folder, tmp_path / "broken")


def test_per_channel_weights_with_per_token_activations(tmp_path):
    model = producers.random_model("llama")
    folder = producers.quantize(
        model, tmp_path / "model", "FP8_PER_CHANNEL_PER_TOKEN_CFG", kv_cache=False
    )
    reference = producers.dequantized_model(folder)
    assert_parity(on_cpu(folder, tmp_path / "exact"), TOKENS, producers.logits(reference), (1, 7))
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x: fp8_eager(x[0], x[0].abs().amax(-1, keepdim=True))
            )
    actual = on_cpu(folder, tmp_path / "rounded", {"dtype": "float32"}).logits(TOKENS[:2])
    np.testing.assert_allclose(actual, producers.logits(reference, TOKENS[:2]), rtol=0, atol=1e-3)
    assert set(built(folder, tmp_path).values()) == {("fp8", "fp8"), ("bfloat16", "bfloat16")}


def test_mixed_precision_with_weight_only_nvfp4_and_a_quantized_head(tmp_path):
    rules = [
        {"quantizer_name": "*mlp.*weight_quantizer*", "cfg": NVFP4},
        {"quantizer_name": "*mlp.*input_quantizer*", "enable": False},
        {"quantizer_name": "*mlp.gate.*", "enable": False},
        {"quantizer_name": "lm_head.weight_quantizer", "cfg": NVFP4},
        {"quantizer_name": "lm_head.input_quantizer", "cfg": NVFP4},
    ]
    folder = producers.quantize(families.model("qwen3_moe"), tmp_path / "model", rules=rules)
    assert (
        json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["quant_algo"]
        == "MIXED_PRECISION"
    )
    plan = trtq.plan(folder)
    assert plan["quantization"]["weights"] == "mixed"
    assert [finding["code"] for finding in plan["findings"]] == [
        "unquantized-math",
    ]
    expected = producers.logits(producers.dequantized_model(folder))
    assert_parity(on_cpu(folder, tmp_path / "exact"), TOKENS, expected, (1, 7))
    results = built(folder, tmp_path)
    assert results["lm_head"] == ("nvfp4", "nvfp4")
    assert results["model.layers.0.self_attn.q_proj"] == ("fp8", "fp8")
    assert results["model.layers.1.mlp.up_proj"] == ("nvfp4", "bfloat16")
    assert results["model.layers.2.mlp.experts.4.up_proj"] == ("nvfp4", "bfloat16")

    (folder / "model.safetensors").unlink()
    assert formats(trtq.plan(folder)) == formats(plan)


def test_block_fp8_with_partial_blocks(tmp_path):
    """Blocks of 32 leave a partial one in the latent projections, as 128 does in DeepSeek's."""
    folder = producers.save(families.model("deepseek", torch.float32), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        names = [name for name in tensors if "proj" in name]
        for name in names:
            rows, columns = tensors[name].shape
            scales = torch.rand(-(-rows // 32), -(-columns // 32)) / 100 + 0.01
            spread = torch.kron(scales, torch.ones(32, 32))[:rows, :columns]
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[name] = (codes.double() * spread).float()
            tensors[f"{name}_scale_inv"], tensors[f"{name}_codes"] = scales, codes
    expected = producers.logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    with editing_tensors(folder) as tensors:
        tensors.update({name: tensors.pop(f"{name}_codes") for name in names})
    set_config(
        folder,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    )
    assert trtq.plan(folder)["quantization"]["weights"] == "fp8"
    assert_parity(
        on_cpu(folder, tmp_path / "exact", {"activations": "unquantized"}), TOKENS, expected, (1, 7)
    )
    results = built(folder, tmp_path, precision={"dtype": "bfloat16"})
    # The weight that expands the latent is absorbed, so its input is not rounded.
    assert {results[n.removesuffix(".weight")] for n in names} == {
        ("fp8", "fp8"),
        ("fp8", "bfloat16"),
    }


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_every_expert_keeps_its_own_scales(recipe, tmp_path):
    folder = producers.quantize(families.model("qwen3_moe"), tmp_path / "model", recipe)
    leaf = "weight_scale" if "FP8" in recipe else "weight_scale_2"
    with editing_tensors(folder) as tensors:
        for name in tensors:
            if ".experts." in name and name.endswith(leaf):
                tensors[name] *= 0.5 + torch.rand(())
    expected = producers.logits(producers.dequantized_model(folder))
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, expected, (1, 7))

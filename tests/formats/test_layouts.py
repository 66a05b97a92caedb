"""Layouts that are near FP8 and NVFP4: each matches its formula, or is refused by its own name."""

import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trtq
from devtools import families, producers
from devtools.helpers import (
    EXACT,
    assert_parity,
    build,
    cli_json,
    editing_json,
    editing_tensors,
    findings,
    on_cpu,
)
from devtools.producers import TOKENS
from trtq.checkpoint.folder import read_folder
from trtq.checkpoint.stored import read_modules
from trtq.checkpoint.values import read_values, whole_view
from trtq.core.findings import Findings

pytestmark = pytest.mark.usefixtures("engines_only")

DOWN = "model.layers.0.mlp.down_proj"
TENSORRT_LLM = {"gpu": "b200", "backend": "tensorrt-llm", "version": "1.3.0"}


def problems(source, **sections):
    plan = trtq.plan({"model": source, **sections})
    return findings(plan, "error") | findings(plan, "warning")


def relabel(folder, **changes):
    """Leaves hf_quant_config.json as the only quantization config."""
    with editing_json(folder / "config.json") as config:
        del config["quantization_config"]
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"] |= changes


def assert_values(folder, name, expected):
    """Of the whole weight, and of a transposed part that starts inside a block."""
    tensors = read_folder(folder).tensors
    stored = read_modules(tensors, (128, 128), Findings())[name]
    part = whole_view(stored)._replace(rows=range(5, 40), columns=range(16, 48), transposed=True)
    for view, wanted in ((whole_view(stored), expected), (part, expected[5:40, 16:48].T)):
        np.testing.assert_allclose(read_values(stored, tensors, view), wanted, rtol=1e-6)


def with_exponents(model, folder, dtype):
    """Block FP8 with E8M0 scales. Returns transformers' model, with weights from the formula."""
    producers.save(model, folder)
    with editing_tensors(folder) as tensors:
        packed = {}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            exponents = torch.randint(118, 123, (-(-rows // 128), -(-columns // 128)))
            steps = torch.kron(2.0 ** (exponents.double() - 127), torch.ones(128, 128))
            codes = (tensors[name] / steps[:rows, :columns]).to(torch.float8_e4m3fn)
            tensors[name] = (codes.double() * steps[:rows, :columns]).bfloat16()  # exactly
            packed |= {name: codes, f"{name}_scale_inv": exponents.byte().view(dtype)}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with editing_tensors(folder) as tensors:
        tensors |= packed
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
            "scale_fmt": "ue8m0",
        }
    return reference


@pytest.fixture(scope="module", params=[torch.float8_e8m0fnu, torch.uint8], ids=["e8m0", "bytes"])
def exponents(request, tmp_path_factory):
    """q, k and v lie within one block, and the MLP ends in a partial one."""
    folder = tmp_path_factory.mktemp("exponents") / "model"
    model = producers.random_model("llama", intermediate_size=288, num_hidden_layers=1)
    return folder, with_exponents(model, folder, request.param)


def test_e8m0_scales_match_their_formula(exponents, tmp_path):
    folder, reference = exponents
    assert (trtq.plan(folder)["quantization"]["weights"], problems(folder)) == ("fp8", {})
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, producers.logits(reference), (1, 7))
    assert_values(folder, DOWN, reference.get_submodule(DOWN).weight.detach().numpy())


def test_experts_with_e8m0_scales_match_their_formula_and_build(tmp_path):
    model = producers.random_model(
        "qwen3_moe",
        num_hidden_layers=1,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
    )
    reference = with_exponents(model, tmp_path / "model", torch.float8_e8m0fnu)
    on_reference = on_cpu(tmp_path / "model", tmp_path / "bundle")
    assert_parity(on_reference, TOKENS, producers.logits(reference), (1, 7))
    engines = cli_json("inspect", build(tmp_path / "model", tmp_path / "engines"))
    assert engines["audit_status"] == "passed"


def test_an_e8m0_nan_stops_the_build(exponents, copy_of, tmp_path):
    folder = copy_of(exponents[0])
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale_inv"].view(torch.uint8)[0, 1] = 255
    with pytest.raises(trtq.TrtqError, match=rf"{DOWN}.weight_scale_inv holds nan at \[0, 1\]"):
        build(folder, tmp_path / "bundle")


def test_only_a_scale_to_every_32_values_is_called_mxfp8(exponents, copy_of):
    folder, name = copy_of(exponents[0]), f"{DOWN}.weight_scale_inv"
    for shape, code, words in (
        ((64, 9), "format-unsupported", "mxfp8"),
        ((2, 3), "scale-shape", "[1, 3]"),
    ):
        with editing_tensors(folder) as tensors:
            tensors[name] = torch.full(shape, 120, dtype=torch.uint8).view(tensors[name].dtype)
        assert words in findings(trtq.plan(folder), "error")[code]


@pytest.mark.filterwarnings("ignore:arithmetic-changed")
def test_tensorrt_llm_gets_e8m0_scales_as_floats(tmp_path):
    model = producers.random_model("llama", hidden_size=256, intermediate_size=256, head_dim=64)
    with_exponents(model, tmp_path / "model", torch.uint8)
    bundle = build(tmp_path / "model", tmp_path / "bundle", "lower", target=TENSORRT_LLM)
    (shard,) = bundle.glob("tensorrt_llm/**/model.safetensors")
    name = f"{DOWN}.weight_scale_inv"
    stored = producers.read_tensors(tmp_path / "model")[name]
    assert torch.equal(load_file(shard)[name], 2.0 ** (stored.float() - 127))


def with_factors(folder, chosen):
    """Give the `chosen` modules a pre_quant_scale. Returns transformers' model, which applies it.

    It multiplies the input, as ModelOpt's quantizer does. q and k have the same, and v its own.
    """
    reference = producers.dequantized_model(folder)
    with editing_tensors(folder) as tensors:
        for name, module in reference.named_modules():
            if f"{name}.weight_scale" in tensors and chosen(name):
                seed = torch.Generator().manual_seed(sum(name.replace("k_", "q_").encode()))
                factors = (0.5 + torch.rand(module.in_features, generator=seed)).bfloat16()
                tensors[f"{name}.pre_quant_scale"] = factors
                module.register_forward_pre_hook(lambda _, x, by=factors: x[0] * by)
    return reference


@pytest.fixture
def awq(nvfp4_llama, copy_of):
    folder = copy_of(nvfp4_llama)
    reference = with_factors(folder, lambda name: "up_proj" not in name)
    relabel(folder, quant_algo="NVFP4_AWQ", has_zero_point=False, pre_quant_scale=True)
    return folder, reference


def test_a_pre_quant_scale_matches_its_formula(awq, tmp_path):
    folder, reference = awq
    assert (trtq.plan(folder)["quantization"]["weights"], problems(folder)) == ("nvfp4", {})
    expected, tensors = producers.logits(reference), producers.read_tensors(folder)
    assert_parity(on_cpu(folder, tmp_path / "exact"), TOKENS, expected, (1, 7))
    converted = EXACT | {"overrides": {"*.self_attn.*_proj": "unquantized"}}
    assert_parity(on_cpu(folder, tmp_path / "converted", converted), TOKENS, expected, [7])
    weight = reference.get_submodule(DOWN).weight.detach().double()
    assert_values(folder, DOWN, (weight * tensors[f"{DOWN}.pre_quant_scale"]).numpy())


def test_a_pre_quant_scale_comes_before_the_rounding(awq, tmp_path):
    folder, reference = awq
    tensors = producers.read_tensors(folder)
    for name, module in reference.named_modules():
        if (scale := tensors.get(f"{name}.input_scale")) is not None:
            module.register_forward_pre_hook(
                lambda _, x, s=scale: producers.round_to_nvfp4(x[0], s)
            )
    model = on_cpu(folder, tmp_path / "bundle", {"dtype": "float32", "kv_cache": "unquantized"})
    expected = producers.logits(reference, TOKENS[:2])
    np.testing.assert_allclose(model.logits(TOKENS[:2]), expected, rtol=0, atol=1e-3)


def test_with_a_pre_quant_scale_the_engines_keep_their_fp4_gemms(awq, tmp_path):
    document = cli_json("inspect", build(awq[0], tmp_path / "bundle"))
    assert document["audit_status"] == "passed"
    assert {row["built"] for row in document["audit"] if "_proj" in row["name"]} == {"nvfp4"}


def test_latent_attention_in_fp8_applies_a_pre_quant_scale(tmp_path):
    folder = producers.quantize(families.model("deepseek"), tmp_path / "model", kv_cache=False)
    reference = with_factors(folder, lambda name: ".self_attn." in name)
    assert any("kv_b_proj.pre_quant_scale" in name for name in producers.read_tensors(folder))
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, producers.logits(reference), (1, 7))


def test_awq_is_weight_only_if_no_module_has_an_input_scale(awq):
    folder = awq[0]
    with editing_tensors(folder) as tensors:
        del tensors[f"{DOWN}.input_scale"]
    assert f"{DOWN}.input_scale" in problems(folder)["scale-missing"]
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]
    assert problems(folder) == {}
    assert {module["activations"] for module in trtq.plan(folder)["modules"]} == {"bfloat16"}


def test_modelopts_group_size_is_the_side_of_an_fp8_block(fp8_llama, copy_of):
    folder = copy_of(fp8_llama)
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale"] = torch.ones(2, 1, 3, 1)
    relabel(folder, quant_algo="FP8_PB_WO", group_size=32)
    assert problems(folder) == {}


def test_an_awq_export_without_its_pre_quant_scales_is_refused(awq):
    with editing_tensors(awq[0]) as tensors:
        for name in [name for name in tensors if name.endswith("pre_quant_scale")]:
            del tensors[name]
    assert "`pre_quant_scale: true`" in findings(trtq.plan(awq[0]), "error")["key-untrusted"]
    assert findings(trtq.plan({"model": awq[0], "trust_keys": ["pre_quant_scale"]}), "error") == {}


def test_a_bad_pre_quant_scale_is_named(awq, tmp_path):
    folder, name = awq[0], f"{DOWN}.pre_quant_scale"
    with editing_tensors(folder) as tensors:
        tensors[name][3] = float("inf")
    with pytest.raises(trtq.TrtqError, match=rf"{name} holds inf at \[3\]"):
        build(folder, tmp_path / "bundle")
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.ones(48)
    assert f"{name} is float32 [48], but 96" in problems(folder)["scale-shape"]


def test_tensorrt_llm_refuses_a_pre_quant_scale(awq):
    assert "pre_quant_scale" in problems(awq[0], target=TENSORRT_LLM)["option-unsupported"]


def test_a_pre_quant_scale_on_a_routed_expert_is_refused(tmp_path):
    folder = producers.quantize(families.model("qwen3_moe"), tmp_path / "model")
    name = "model.layers.2.mlp.experts.4.up_proj.pre_quant_scale"
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.ones(64)
    found = problems(folder)
    assert list(found) == ["option-unsupported"] and name in found["option-unsupported"]


def test_w4a8_is_refused_by_its_name(tmp_path):
    model = producers.random_model("llama")
    found = problems(producers.quantize(model, tmp_path / "model", "W4A8_NVFP4_FP8_CFG"))
    assert list(found) == ["format-unsupported"]
    assert "w4a8_nvfp4_fp8" in found["format-unsupported"].lower()
    assert "precision." not in found["format-unsupported"]


def test_w4a8_in_blocks_of_16_builds_with_the_setting_that_is_named(nvfp4_llama, copy_of, tmp_path):
    folder = copy_of(nvfp4_llama)
    relabel(folder, quant_algo="W4A8_NVFP4_FP8")
    (message,) = problems(folder).values()
    assert "W4A8_NVFP4_FP8" in message and "precision.activations: unquantized" in message
    expected = producers.logits(producers.dequantized_model(folder))
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, expected, [7])


def test_svdquant_is_refused_by_its_name(nvfp4_llama, copy_of):
    folder = copy_of(nvfp4_llama)
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.svdquant_lora_a"] = torch.ones(4, 96)
        tensors[f"{DOWN}.svdquant_lora_b"] = torch.ones(64, 4)
    assert findings(trtq.plan(folder), "error") == {
        "format-unsupported": f"{DOWN} is stored as nvfp4_svd.\n"
    }


def test_an_affine_kv_cache_builds_only_with_the_setting_that_is_named(tmp_path):
    model, rules = producers.random_model("llama"), mtq.FP8_AFFINE_KV_CFG["quant_cfg"]
    folder = producers.quantize(model, tmp_path / "model", kv_cache=False, rules=rules)
    for wanted in ("auto", "fp8"):
        (message,) = problems(folder, precision={"kv_cache": wanted}).values()
        assert "k_bias is the offset of an affine KV cache" in message
        assert "precision.kv_cache: unquantized" in message
    expected = producers.logits(producers.dequantized_model(folder))
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, expected, [7])


def test_kv_scales_for_each_head_build_with_the_setting_that_is_named(fp8_llama, copy_of):
    folder, name = copy_of(fp8_llama), "model.layers.1.self_attn.v_proj.v_scale"
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.ones(2, 1, 1)
    (message,) = problems(folder).values()
    assert f"{name} has a scale for each head" in message
    assert problems(folder, precision={"kv_cache": "unquantized"}) == {}


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        ("weight_zero_point", "a zero point"),
        ("weight_g_idx", "actorder"),
        ("output_scale", "quantized output"),
        ("lora_A.default.weight", "adapter"),
        ("spinquant_r4_matrix", "rotation"),
    ],
)
def test_a_tensor_of_another_method_is_refused_as_what_it_is(fp8_llama, copy_of, leaf, words):
    folder = copy_of(fp8_llama)
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.{leaf}"] = torch.ones(4, 4)
    errors = findings(trtq.plan(folder), "error")
    assert list(errors) == ["option-unsupported"]
    assert (
        f"{DOWN}.{leaf}" in errors["option-unsupported"] and words in errors["option-unsupported"]
    )

"""Scales under which TensorRT-LLM would lose values. TensorRT-LLM itself is not involved."""

import pytest
import torch
import yaml
from support import trtllm_reader as reader
from support.trtllm_inputs import target

import trtq
from devtools import families, producers
from devtools.helpers import build, editing_json, editing_tensors, findings
from trtq.backends.tensorrt_llm.changes import _MAX_RATIO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture
def scaled(copy_of):
    def scaled(folder, name, factor):
        with editing_tensors(model := copy_of(folder)) as tensors:
            tensors[name] = tensors[name] * factor
        return model

    return scaled


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    model = families.model("qwen3_moe", norm_topk_prob=True, mlp_only_layers=[])
    return producers.quantize(model, tmp_path_factory.mktemp("experts") / "model")


def plan(model, precision=None, **settings):
    return trtq.plan({"model": model, "target": target(**settings), "precision": precision})


def refusal(model, precision=None, **settings):
    return findings(plan(model, precision, **settings), "error").get("option-unsupported", "")


@pytest.mark.parametrize(("factor", "loss"), [(2**10, "clip to 448"), (2**-14, "would vanish")])
def test_a_cache_that_scale_1_cannot_hold_is_refused(fp8_llama, scaled, tmp_path, factor, loss):
    model = scaled(fp8_llama, f"{ATTENTION}.v_proj.v_scale", factor)
    said = refusal(model, version="1.3.0")
    assert loss in said and ATTENTION in said and "set precision.kv_cache: unquantized" in said
    settings = {"target": target(version="1.3.0"), "precision": {"kv_cache": "unquantized"}}
    export = build(model, tmp_path / "bundle", "lower", **settings) / "tensorrt_llm"
    assert (
        yaml.safe_load((export / "llm_api.yaml").read_text())["kv_cache_config"]["dtype"] == "auto"
    )
    assert '"kv_cache_quant_algo": null' in (export / "checkpoint/hf_quant_config.json").read_text()


@pytest.mark.parametrize(("factor", "is_refused"), [(2**10, False), (2**15, True)])
def test_an_engine_takes_large_kv_scales_unless_k_and_v_are_far_apart(
    fp8_llama, scaled, factor, is_refused
):
    assert bool(refusal(scaled(fp8_llama, f"{ATTENTION}.k_proj.k_scale", factor))) == is_refused


def test_a_latent_that_its_norm_makes_tiny_is_refused(tmp_path, scaled):
    model, fp8 = producers.save(families.model("deepseek"), tmp_path / "m"), {"kv_cache": "fp8"}
    assert not refusal(model, fp8)
    assert "would vanish" in refusal(scaled(model, f"{ATTENTION}.kv_a_layernorm.weight", 1e-3), fp8)


def test_the_largest_ratio_that_is_taken_about_doubles_the_error():
    x = torch.randn(2**20, generator=torch.Generator().manual_seed(0))

    def error(scale):
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale - x).norm()

    own = x.abs().max() / 448
    assert error(own * _MAX_RATIO) / error(own) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0"])
def test_fused_parts_whose_scales_are_far_apart_keep_their_weights(
    fp8_llama, scaled, tmp_path, version
):
    model = scaled(fp8_llama, f"{ATTENTION}.k_proj.weight_scale", 3e-6)
    bundle = build(model, tmp_path / "bundle", "lower", target=target(version=version))
    folder, name = bundle / "tensorrt_llm/checkpoint", f"{ATTENTION}.k_proj.weight"
    if version == "1.3.0":  # whose loader would round FP8 parts again
        assert producers.read_tensors(folder)[name].dtype == torch.float32
        written = reader.hugging_face(folder)
    else:
        written = reader.engine_checkpoint(folder)[0]
    torch.testing.assert_close(written[name], reader.hugging_face(model)[name], rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("scale", "loss"), [("down_proj.input_scale", "inputs"), ("up_proj.weight_scale", "weights")]
)
def test_an_expert_that_a_shared_scale_would_erase_is_refused(experts, scaled, scale, loss):
    assert not refusal(experts)
    name = f"model.layers.0.mlp.experts.2.{scale}"
    said = refusal(scaled(experts, name, 1e-5))
    assert f"{name.rpartition('.')[0]}, whose {loss} would vanish" in said


def test_what_only_an_engine_gets_wrong_goes_to_the_pytorch_runtime(fp8_llama, scaled, tmp_path):
    model = scaled(fp8_llama, f"{ATTENTION}.o_proj.input_scale", 1e-5)
    assert plan(model)["target"]["route"] == "engines"
    assert (
        "round to float16" in findings(plan(model, {"dtype": "float16"}), "note")["no-engine-file"]
    )
    qwen3 = producers.save(producers.random_model("qwen3"), tmp_path / "qwen3")
    assert plan(qwen3)["target"]["route"] == "engines"
    with editing_json(qwen3 / "config.json") as config:
        config["rms_norm_eps"] = 1e-3
    assert "rms_norm_eps 0.001" in findings(plan(qwen3), "note")["no-engine-file"]

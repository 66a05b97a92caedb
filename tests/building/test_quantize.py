"""The `quantize` stage, with the real ModelOpt."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import families, producers
from support.helpers import (
    build,
    cli,
    cli_json,
    editing_tensors,
    findings,
    formats,
    write_yaml,
)
from support.pages import Page

import trtq
from trtq.building.quantizing import loading, recipes, simulation

pytestmark = pytest.mark.usefixtures("engines_only")


@pytest.mark.parametrize(
    ("kind", "kv_cache", "limit"), [("fp8", "fp8", 0.15), ("nvfp4", "unquantized", 0.45)]
)
def test_an_unquantized_model_is_quantized_once(
    plain_llama, tmp_path, kind, kv_cache, limit, request
):
    if kind == "fp8":  # the other case has the real children
        request.getfixturevalue("modelopt_in_this_process")
    (tmp_path / "prompts.txt").write_text("The first prompt, 12345.\nAnd a second one? Yes!\n")
    section = {
        "format": kind,
        "kv_cache": kv_cache,
        "exclude": ["*.0.self_attn.k_proj", "model.layers.1.mlp"],
    }
    section |= {"calibration": "prompts.txt"} if kind == "nvfp4" else {}
    config = write_yaml(tmp_path, model=plain_llama, quantize=section)
    assert "against the original  KL 0.0" in cli("build", config, "--until", "lower").stdout
    again = cli_json("build", config, "--until", "lower")
    assert again["stages"][1]["status"] == "reused"
    measured = cli_json("eval", tmp_path / "bundle", "--against", plain_llama)
    assert again["accuracy"] == pytest.approx({key: measured[key] for key in again["accuracy"]})
    assert f"{measured['kl']:.3g} ±" in Page(tmp_path / "bundle" / "report.html").text

    plan = trtq.plan(tmp_path / "bundle")
    assert plan["kv_cache"]["dtype"] == {"unquantized": "bfloat16"}.get(kv_cache, kv_cache)
    assert formats(plan) == formats(trtq.plan(config))
    assert sum(weights == kind for weights in formats(plan).values()) == 10
    assert formats(plan)["model.layers.0.self_attn.k_proj"] == "bfloat16"
    expected = producers.logits(producers.dequantized_model(plain_llama))
    actual = trtq.load(tmp_path / "bundle", "reference").logits(producers.TOKENS)
    assert 0.02 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < limit


def test_a_quantized_model_is_not_quantized_again(fp8_llama, tmp_path):
    with pytest.raises(trtq.TrtqError, match="is quantized already"):
        build(fp8_llama, tmp_path / "bundle", quantize={"format": "nvfp4"})


def test_an_exclusion_that_matches_nothing_is_refused(plain_llama, tmp_path):
    with pytest.raises(trtq.TrtqError, match=r"'\*.kproj' in quantize.exclude matches no module"):
        build(plain_llama, tmp_path / "bundle", quantize={"exclude": ["*.kproj"]})


def test_a_format_that_the_target_lacks_is_refused_before_calibrating(
    plain_llama, tmp_path, empty_cache
):
    with pytest.raises(trtq.TrtqError, match="cannot build NVFP4 for sm_89"):
        build(
            plain_llama,
            tmp_path / "bundle",
            quantize={"format": "nvfp4"},
            target={"gpu": "l4", "kernels": "portable"},
        )
    assert not list(empty_cache.glob("quantize/*"))


def manifest(bundle):
    return json.loads((bundle / "manifest.json").read_text())


@pytest.fixture
def quantized(tmp_path, modelopt_in_this_process):
    (tmp_path / "short.txt").write_text(
        "The quick brown fox, 1234567890 times!\n" * 3 + "Why? " * 40
    )
    usual = {"calibration": tmp_path / "short.txt", "eval_tokens": 128}
    return lambda model, **own: build(model, tmp_path / "bundle", "lower", quantize=usual | own)


def test_weight_only_nvfp4_and_each_calibration_cost_less_than_plain_nvfp4(plain_llama, quantized):
    plain = manifest(quantized(plain_llama, format="nvfp4"))["accuracy"]["kl"]
    costs = {}
    for algorithm in ("max", "mse", "local_hessian", "gptq"):
        bundle = quantized(plain_llama, format="w4a16_nvfp4", algorithm=algorithm)
        costs[algorithm] = manifest(bundle)["accuracy"]["kl"]
        modules = trtq.plan(bundle)["modules"]
        assert {m["activations"] for m in modules if m["weights"] == "nvfp4"} == {"bfloat16"}
    assert max(costs.values()) < plain
    assert len(set(costs.values())) == len(costs)
    assert costs["gptq"] < costs["max"]
    smoothed = quantized(plain_llama, format="nvfp4", algorithm="awq")
    assert manifest(smoothed)["accuracy"]["kl"] != plain
    assert any("pre_quant" in name for name in producers.read_tensors(smoothed / "checkpoint"))


def test_awq_is_refused_where_it_would_be_skipped(plain_llama, tmp_path):
    experts = producers.save(families.model("qwen3_moe"), tmp_path / "experts")
    for model, kind in ((plain_llama, "fp8"), (plain_llama, "w4a16_nvfp4"), (experts, "nvfp4")):
        plan = trtq.plan({"model": model, "quantize": {"format": kind, "algorithm": "awq"}})
        assert "AWQ is for `nvfp4` alone" in findings(plan, "error")["option-unsupported"]


@given(st.integers(0, 2**32), st.floats(1e-3, 1e3))
def test_the_cpu_rounds_to_nvfp4_as_modelopt_does(seed, size):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed)) * size
    x[0, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * x.abs().max() / 6
    x[1, :16] = 0
    blocks, largest = x.reshape(-1, 16), x.abs().max()
    actual = simulation.round_blocks(blocks, blocks.abs().amax(-1), largest).view_as(x)
    torch.testing.assert_close(actual, producers.round_to_nvfp4(x, largest / 2688))


def test_a_rebuild_keeps_the_accuracy_only_while_it_holds(plain_llama, quantized):
    bundle = quantized(plain_llama)
    before = manifest(bundle)
    cli("build", bundle, "--until", "lower", "--set", "limits.max_batch_size=2")
    assert manifest(bundle)["accuracy"] == before["accuracy"] is not None
    cli("build", bundle, "--until", "lower", "--set", "precision.activations=unquantized")
    assert (manifest(bundle)["accuracy"], manifest(bundle)["quantized"]) == (
        None,
        before["quantized"],
    )


def test_chats_go_through_the_template(plain_llama, copy_of):
    chat = [{"role": "user", "content": "Hi"}]
    tokenizer = producers.transformers.AutoTokenizer.from_pretrained(plain_llama)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert loading.tokenize(plain_llama, [chat, "Hi"]) == [expected, tokenizer.encode("Hi")]
    (bare := copy_of(plain_llama)).joinpath("chat_template.jinja").unlink()
    with pytest.raises(trtq.TrtqError, match=r"sample 2: .*no chat template"):
        loading.tokenize(bare, ["Hi", chat])


def test_experts_that_no_sample_reaches_are_named(tmp_path, quantized):
    model = families.model("glm")
    model.model.layers[1].mlp.gate.e_score_correction_bias[5] = -100
    folder = producers.save(model, tmp_path / "model")
    with pytest.warns(
        UserWarning, match=r"reached 1 of the routed experts, such as 5 in model.layers.1"
    ):
        bundle = quantized(folder, kv_cache="unquantized", eval_tokens=0)
    assert "experts-unreached" in Page(bundle / "report.html").text


def test_an_export_that_differs_from_the_plan_is_refused(
    plain_llama, quantized, monkeypatch, empty_cache
):
    settings = recipes.settings
    monkeypatch.setattr(
        recipes, "settings", lambda f, *rest: settings(dict([*f.items()][1:]), *rest)
    )
    with pytest.raises(
        trtq.TrtqError, match=r"stored model.layers.0.*as bfloat16, and was asked for fp8"
    ):
        quantized(plain_llama)


def test_weights_that_transformers_would_make_up_are_refused(plain_llama, copy_of, quantized):
    with editing_tensors(fused := copy_of(plain_llama)) as tensors:
        parts = [tensors.pop(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up")]
        tensors["model.layers.0.mlp.gate_up_proj.weight"] = torch.cat(parts)
    with pytest.raises(trtq.TrtqError, match=r"transformers expects model.layers.0.mlp.gate_proj"):
        quantized(fused)

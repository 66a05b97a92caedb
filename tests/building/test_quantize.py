"""The `quantize` stage, with the real ModelOpt."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.pages import Page

import trtq
from devtools import families, producers
from devtools.helpers import (
    build,
    cli,
    cli_json,
    editing_tensors,
    findings,
    formats,
    write_yaml,
)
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


def notes(bundle):
    return Page(bundle / "report.html").text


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


def _unreached_in_glm():
    model = families.model("glm")
    mlp = model.model.layers[1].mlp
    mlp.gate.e_score_correction_bias.zero_()[3] = -100
    return model, mlp.experts, mlp.experts.gate_up_proj.data[3]


def _unreached_in_llama4():
    model = families.model("llama4")
    mlp = model.language_model.model.layers[0].feed_forward
    mlp.router.weight.data[3] = mlp.router.weight[:3].mean(0)  # so it never scores highest
    return model, mlp.experts, mlp.experts.gate_up_proj.data[3].T


def _rare_in_glm():
    """Three tokens reach it."""
    model, bank, weight = _unreached_in_glm()
    router = model.model.layers[1].mlp.gate
    router.weight.data[3] = router.weight[6]
    router.e_score_correction_bias[[3, 6]] = torch.tensor([0.0, -100.0]).to(
        router.e_score_correction_bias
    )
    return model, bank, weight


@pytest.mark.filterwarnings("ignore:experts-unreached")
@pytest.mark.parametrize(
    ("make", "kind", "top"),
    [
        (_unreached_in_glm, "nvfp4", 2688),
        (_unreached_in_llama4, "fp8", 448),
        (_rare_in_glm, "fp8", 448),
    ],
)
def test_the_scales_cover_an_expert_that_few_tokens_reach(make, kind, top, tmp_path, quantized):
    model, bank, weight = make()
    weight *= 8
    folder = producers.save(model, tmp_path / "model")
    bundle = quantized(folder, format=kind, kv_cache="unquantized", eval_tokens=0)
    is_named = "of the routed experts, such as 3" in notes(bundle)
    assert is_named == (make is not _rare_in_glm)

    inputs, ids = [], loading.tokenize(folder, (tmp_path / "short.txt").read_text().split("\n"))
    with torch.no_grad(), bank.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        for sample in ids:
            model(torch.tensor([sample]))
    gate, up = (torch.cat(inputs).float() @ weight.float().T).chunk(2, -1)
    largest = (torch.nn.functional.silu(gate) * up).abs().max().item()
    scales = [
        scale.item()
        for name, scale in producers.read_tensors(bundle / "checkpoint").items()
        if re.search(r"layers\.[01]\..*\.experts\.(3\.)?down_proj.input_scale", name)
    ]
    assert [scale * top for scale in scales] == [pytest.approx(largest, rel=0.3)]


@pytest.fixture(scope="module")
def biased_values(tmp_path_factory):
    """V has a large bias, which o_proj takes out again. An FP8 cache keeps little else of it."""
    model = producers.random_model("llama", torch.float32, attention_bias=True)
    attention = model.model.layers[0].self_attn
    attention.v_proj.bias.data += 30
    attention.o_proj.bias.data -= 30 * attention.o_proj.weight.data.sum(1)
    return producers.save(model, tmp_path_factory.mktemp("biased") / "model")


def test_an_fp8_cache_that_doubles_the_kl_is_left_out(biased_values, quantized):
    settings = {"exclude": ["*.o_proj"]}
    asked = manifest(bundle := quantized(biased_values, kv_cache="fp8", **settings))["accuracy"]
    assert trtq.plan(bundle)["kv_cache"]["dtype"] == "fp8"
    assert "kv-cache-chosen" not in notes(bundle)
    chosen = manifest(bundle := quantized(biased_values, **settings))["accuracy"]
    assert asked["kl"] > 3 * chosen["kl"]
    said = re.search(
        r"is unquantized, since the KL is (\S+) with .* and (\S+) without", notes(bundle)
    )
    assert list(map(float, said.groups())) == pytest.approx([asked["kl"], chosen["kl"]], rel=0.4)

    bundle = quantized(biased_values, format="nvfp4", eval_tokens=0, exclude=["*.self_attn"])
    # Other servers read the checkpoint too, so nothing in it may ask for an FP8 cache.
    written = trtq.plan(bundle / "checkpoint")
    assert (written["quantization"]["kv_cache"], written["kv_cache"]["dtype"]) == (None, "float32")


def test_an_fp8_cache_is_judged_beside_what_the_build_rounds(plain_llama, tmp_path, quantized):
    def kls(**precision):
        section = {"calibration": tmp_path / "short.txt", "format": "nvfp4", "eval_tokens": 0}
        bundle = build(plain_llama, tmp_path / "b", "lower", quantize=section, precision=precision)
        assert len(trtq.plan(bundle)["kv_cache"]["scales"]) == 2
        return re.findall(r"is fp8, since the KL is .* and (\S+) without", notes(bundle))

    assert float(*kls(activations="unquantized")) < 0.75 * float(*kls())
    assert kls(kv_cache="fp8") == []  # there is nothing to choose
    assert "kv-cache-chosen" in findings(trtq.plan({"model": plain_llama, "quantize": {}}), "note")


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

"""The `transformers` check, which sees a fault in a family's own maths."""

import pytest
import torch
from support.published import shared

from devtools import families, producers
from devtools.helpers import cli_json, editing_json, editing_tensors, findings
from devtools.verifying import source_of
from trtq.models.layers import basic, experts, rope
from trtq.util.progress import Progress
from trtq.verify import layers


def checked(bundle):
    return layers.check_layers(bundle, source_of(bundle), Progress())


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.xdist_group(f"verify {n}")) for n in families.chosen()],
)
@pytest.mark.each_family
def test_each_family_passes_and_fails_without_rope(name, tiny, lowered, monkeypatch):
    bundle = lowered(tiny(name))
    assert (check := checked(bundle)).status == "passed", check.detail
    if name.startswith("nemotron"):  # it has no RoPE, so its convolution goes
        monkeypatch.setattr(basic.CausalConv1d, "__call__", lambda self, x: x.silu())
    monkeypatch.setattr(rope.Rope, "__call__", lambda self, x: x)
    check = checked(bundle)
    assert check.status == "failed" and check.detail.split()[0].endswith(("self_attn", "0.mixer"))


def test_only_this_check_sees_a_family_without_rope(fp8_llama, lowered, empty_cache, monkeypatch):
    monkeypatch.setattr(rope.Rope, "__call__", lambda self, x: x)
    document = cli_json("verify", lowered(fp8_llama).folder, status=1)
    failed = [check for check in document["checks"] if check["status"] == "failed"]
    assert [check["name"] for check in failed] == ["transformers"]
    assert failed[0]["detail"].startswith("model.layers.0.self_attn is off by")


def test_a_wrong_router_in_a_later_kind_of_layer_is_named(tiny, lowered, monkeypatch):
    bundle = lowered(tiny("deepseek"))
    monkeypatch.setattr(experts.SigmoidRouter, "choose", experts.Router.choose)
    assert checked(bundle).detail.startswith("model.layers.1.mlp is off by")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folder", shared("checkpoints/*"))
def test_published_layouts_pass(folder, lowered):
    assert (check := checked(lowered(folder))).status == "passed", check.detail


def test_fused_projections_and_whole_banks_are_read(tmp_path, lowered):
    model = families.model("qwen3_moe", torch.float32, attention_bias=True)
    folder = producers.save(model, tmp_path / "model", save_original_format=False)
    with editing_tensors(folder) as tensors:
        for at in (f"model.layers.{n}.self_attn" for n in range(3)):
            for leaf in ("weight", "bias"):
                parts = [tensors.pop(f"{at}.{p}_proj.{leaf}") for p in "qkv"]
                tensors[f"{at}.qkv_proj.{leaf}"] = torch.cat(parts)
    assert (check := checked(lowered(folder))).status == "passed", check.detail


def test_nemotrons_clamp_is_named_and_not_tolerated(tmp_path, lowered, monkeypatch):
    from trtq.verify.transformers_model import TransformersModel

    model = families.model("nemotron", time_step_min=0.05)
    bundle = lowered(producers.save(model, tmp_path / "model"))
    check = checked(bundle)
    assert check.status == "passed" and "clamps Mamba's time step to (0.05, inf)" in check.detail
    monkeypatch.setattr(TransformersModel, "_lift_nemotrons_clamp", lambda self: None)
    assert checked(bundle).status == "failed"


def test_mistral_4_has_no_gain_on_its_scores_and_says_so(tmp_path, lowered, monkeypatch):
    from trtq.verify.transformers_model import TransformersModel

    rope = families.FAMILIES["mistral4"][1]["rope_parameters"] | {"mscale_all_dim": 1.0}
    model = families.model("mistral4", num_hidden_layers=1, rope_parameters=rope)
    folder = producers.save(model, tmp_path / "model")
    note = findings(cli_json("plan", folder), "note")["key-disputed"]
    assert "mscale_all_dim" in note and "by 1.3" in note
    bundle = lowered(folder)
    check = checked(bundle)
    assert check.status == "passed" and "attention scores by 1.3," in check.detail
    monkeypatch.setattr(TransformersModel, "_lift_mistrals_gain", lambda self: None)
    assert checked(bundle).status == "failed"


def test_a_key_that_transformers_reads_otherwise_is_named(fp8_llama, copy_of, lowered):
    with editing_json((folder := copy_of(fp8_llama)) / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 500.0
        config["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    check = checked(lowered(folder))
    assert check.status == "failed" and "rope_scaling" in check.detail


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_says_why_it_was_not_run(tiny, lowered, copy_of, monkeypatch):
    with editing_json((folder := copy_of(tiny("mimo"))) / "config.json") as config:
        config |= {"model_type": "mimo_v2", "add_swa_attention_sink_bias": True}
        config["swa_num_key_value_heads"] = 2 * config["num_key_value_heads"]
    check = checked(lowered(folder))
    assert check.status == "not run" and "has no class for mimo_v2" in check.detail
    monkeypatch.setattr(layers, "installed", lambda name: False)
    assert "transformers is not installed" in checked(lowered(tiny("mimo"))).detail

"""`trtq diff`, and `trtq plan --fail-on`: the commands whose exit status a CI job reads."""

import json
import re

import pytest

from devtools import producers
from devtools.helpers import build, cli, cli_json, editing_json, editing_tensors, write_yaml

MOE = producers.SIZES | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
FP8 = {"weights": "fp8", "activations": "fp8"}
QUANTIZATION = "hf_quant_config.json"
BF16 = {"weights": "bfloat16", "activations": "bfloat16"}


@pytest.fixture
def configs(tmp_path):
    def configs(name, algorithm="FP8", exclude=(), kv=None, **sizes):
        folder = tmp_path / name
        folder.mkdir()
        quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": kv}
        quantization["exclude_modules"] = ["lm_head", *exclude]
        (folder / "config.json").write_text(json.dumps(MOE | sizes))
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
        return folder

    return configs


def test_a_checkpoint_does_not_differ_from_its_configs_or_its_bundle(fp8_llama, copy_of, tmp_path):
    bare = copy_of(fp8_llama)
    (bare / "model.safetensors").unlink()
    for other in (bare, build(fp8_llama, tmp_path / "bundle", "lower")):
        document = cli_json("diff", fp8_llama, other)
        assert (document["same"], document["modules"], document["kv_cache"]) == (True, [], None)
    assert "no difference" in cli("diff", bare, fp8_llama).stdout


def test_one_module_that_differs_is_named(configs):
    name = "model.layers.1.self_attn.k_proj"
    a, b = configs("a"), configs("b", exclude=[name])
    assert cli_json("diff", a, b, status=1)["modules"] == [{"name": name, "a": FP8, "b": BF16}]
    text = cli("diff", a, b, status=1).stdout
    assert re.search(rf"{name} +fp8 +fp8 +bfloat16 +bfloat16 +1 +1", text)


def test_activations_alone_are_a_difference(configs, tmp_path):
    model = configs("a")
    weight_only = write_yaml(tmp_path, model=model, precision={"activations": "unquantized"})
    found = cli_json("diff", model, weight_only, status=1)["modules"]
    assert len(found) == 2 * (4 + 3 * 4)  # in each layer, attention's and the experts'
    assert all((m["a"], m["b"]) == (FP8, FP8 | {"activations": "bfloat16"}) for m in found)
    cli("diff", model, weight_only, "--set", "precision.activations=unquantized")


def test_what_an_fp8_scale_covers_is_a_difference(configs):
    static, dynamic = configs("a"), configs("b", "FP8_PER_CHANNEL_PER_TOKEN")
    by_token = FP8 | {"weight_scales": "per-channel", "input_scales": "per-token"}
    for a, b in ((static, dynamic), (static / QUANTIZATION, dynamic / QUANTIZATION)):
        first = cli_json("diff", a, b, status=1)["modules"][0]
        assert (first["a"], first["b"]) == (FP8, by_token)
    assert "fp8 per-channel  fp8 per-token" in cli("diff", static, dynamic, status=1).stdout
    with editing_json((small := configs("c", "FP8_PB_WO")) / QUANTIZATION) as document:
        document["quantization"]["group_size"] = 32
    first = cli_json("diff", small, configs("d", "FP8_PB_WO", hidden_size=256), status=1)[
        "modules"
    ][0]
    assert [first[side]["weight_scales"] for side in "ab"] == ["per-32x32", "per-128x128"]


def test_a_bundles_scales_are_those_of_its_tensors(fp8_llama, copy_of, tmp_path):
    name = "model.layers.1.mlp.down_proj"
    with editing_tensors(by_row := copy_of(fp8_llama)) as tensors:
        tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].repeat(64, 1)
    bundle = build(by_row, tmp_path / "bundle", "lower")
    cli("diff", bundle, by_row)
    found = cli_json("diff", bundle, fp8_llama, status=1)["modules"]
    assert found == [{"name": name, "a": FP8 | {"weight_scales": "per-channel"}, "b": FP8}]


def test_what_a_plan_cannot_know_is_never_the_same(configs, plain_llama, tmp_path):
    search = write_yaml(tmp_path, model=plain_llama, quantize={"format": "auto", "bits": 6})
    assert "give the bundle" in cli_json("diff", search, search, status=2)["error"]
    numbers = {"num_bits": 8, "type": "float"}
    group = {"weights": numbers | {"strategy": "channel"}, "input_activations": numbers}
    section = {"quant_method": "compressed-tensors", "config_groups": {"g": group}}
    by_row = configs("a", quantization_config=section | {"ignore": ["lm_head"]})
    (by_row / QUANTIZATION).unlink()
    assert "only the tensors" in cli_json("diff", by_row, configs("b"), status=2)["error"]
    cli("diff", by_row, configs("c", "NVFP4"), status=1)


def test_the_kv_cache_alone_is_a_difference(configs):
    a, b = configs("a", kv="FP8"), configs("b")
    document = cli_json("diff", a, b, status=1)
    assert (document["modules"], document["kv_cache"]) == ([], {"a": "fp8", "b": "bfloat16"})
    assert "fp8 in A, bfloat16 in B" in cli("diff", a, b, status=1).stdout


def test_a_module_on_one_side_only_is_a_difference(configs):
    a, b = configs("a"), configs("b", num_hidden_layers=3)
    found = cli_json("diff", a, b, status=1)["modules"]
    assert {(m["name"].split(".")[2], m["a"]) for m in found} == {("2", None)}
    assert "absent" in cli("diff", a, b, status=1).stdout


def test_another_prefix_for_the_decoder_is_no_difference(plain_llama, copy_of):
    renamed = copy_of(plain_llama)
    with editing_json(renamed / "config.json") as config:
        config["model_type"] = "a-family-that-trtq-lacks"
    with editing_tensors(renamed) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.", "backbone.")] = tensors.pop(name)
    assert cli_json("diff", plain_llama, renamed)["same"]


def test_thousands_of_experts_fold_into_a_few_lines(configs):
    sizes = {"num_hidden_layers": 24, "num_experts": 128}
    text = cli("diff", configs("a", **sizes), configs("b", "NVFP4", **sizes), status=1).stdout
    assert len(text.splitlines()) <= 16
    assert re.search(r"mlp\.experts\.\*\.up_proj +fp8 +\w+ +nvfp4 +\w+ +3,072 +0-23", text)
    assert f"{24 * (3 * 128 + 4):,} different" in text


def test_a_bundle_counts_as_it_was_built(fp8_llama, tmp_path):
    overrides = {"overrides": {"*.0.mlp.up_proj": "unquantized"}}
    bundle = build(fp8_llama, tmp_path / "bundle", "lower", precision=overrides)
    with editing_json(bundle / "manifest.json") as manifest:  # planning it again would now differ
        del manifest["config"]["precision"]
    document = cli_json("diff", fp8_llama, bundle, status=1)
    assert document["modules"] == [{"name": "model.layers.0.mlp.up_proj", "a": FP8, "b": BF16}]
    assert (document["a"]["basis"], document["b"]["basis"]) == ("tensors", "bundle")
    assert "as it was built" in cli("diff", bundle, bundle, "--gpu", "h100", status=2).stderr
    (bundle / "plan.json").write_text("{}")
    assert "plan.json" in cli_json("diff", fp8_llama, bundle, status=2)["error"]


def test_quantization_configs_on_their_own_are_compared_by_entry(configs):
    a, b = configs("a"), configs("b", exclude=["model.layers.1.mlp*"])
    lone_a, lone_b = a / "hf_quant_config.json", b / "hf_quant_config.json"
    cli("diff", lone_a, lone_a)
    found = cli_json("diff", lone_a, lone_b, status=1)["modules"]
    assert [(m["name"], m["a"], m["b"]["weights"]) for m in found] == [
        ("model.layers.1.mlp*", None, "unquantized")
    ]
    assert "Give its whole checkpoint" in cli("diff", a, lone_b, status=2).stderr


def test_what_cannot_be_read_is_trouble_and_never_the_same(fp8_llama, copy_of, tmp_path):
    assert "does not exist" in cli_json("diff", fp8_llama, tmp_path / "none", status=2)["error"]
    cut = copy_of(fp8_llama)
    with (cut / "model.safetensors").open("r+b") as file:
        file.truncate(20_000)
    assert "shard-truncated" in cli("diff", cut, cut, status=2).stderr


def test_fail_on_warning_fails_on_a_warning_and_not_on_a_note(configs):
    clean, misspelt = configs("a"), configs("b", exclude=["model.layers.0.atn*"])
    notes = cli_json("plan", clean, "--fail-on", "warning")["findings"]
    assert {finding["severity"] for finding in notes} == {"note"}
    assert cli_json("plan", misspelt, "--fail-on", "warning", status=1) == cli_json(
        "plan", misspelt
    )
    assert "pattern-unmatched" in cli("plan", misspelt, "--fail-on", "warning", status=1).stderr
    cli("plan", misspelt, "--fail-on", "error")
    cli("plan", clean, "--gpu", "a100", "--fail-on", "warning", status=1)
    cli("plan", clean, "--fail-on", "warnings", status=2)

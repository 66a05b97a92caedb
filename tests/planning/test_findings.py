"""Faults that people meet, each as a small edit to a tiny checkpoint, and the right result."""

import json
import os
import re

import pytest
import torch
from support.dialects import ROUTER_AND_LAYERS_7_AND_16

import trtq
from devtools import families, producers
from devtools.helpers import build, cli, cli_json, editing_json, editing_tensors, findings, formats

pytestmark = pytest.mark.usefixtures("engines_only")

Q_PROJ = "model.layers.0.self_attn.q_proj"
EXPERT = "backbone.layers.1.mixer.experts.7.up_proj"


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemotron") / "model"
    exclude = ["layers.0.mixer.in_proj", "layers.2.mixer.?_proj", "conv1d"]
    return producers.quantize(families.model("nemotron"), folder, exclude=exclude)


@pytest.fixture
def llama(fp8_llama, copy_of):
    return copy_of(fp8_llama)


def set_quantization(folder, **changes):
    """Leaves hf_quant_config.json as the only quantization config."""
    with editing_json(folder / "config.json") as config:
        config.pop("quantization_config", None)
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"] |= changes


def exclusions(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"][
        "exclude_modules"
    ]


def problems(plan):
    return findings(plan, "error") | findings(plan, "warning")


def error(folder, code):
    """The plan's only kind of error. A build must stop on it too."""
    errors = findings(cli_json("plan", folder, status=1), "error")
    assert list(errors) == [code]
    with pytest.raises(trtq.TrtqError, match=code):
        build(folder, folder.parent / "bundle")
    assert not (folder.parent / "bundle").exists()
    return errors[code]


def module(plan, name):
    return next(entry for entry in plan["modules"] if entry["name"] == name)


@pytest.mark.parametrize("root", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize("side", ["exclusions", "tensors"])
def test_the_plan_is_the_same_whichever_side_has_another_root(nemotron, copy_of, root, side):
    folder = copy_of(nemotron)
    if side == "exclusions":
        set_quantization(
            folder, exclude_modules=[e.replace("backbone.", root) for e in exclusions(folder)]
        )
    else:
        with editing_tensors(folder) as tensors:
            for name in list(tensors):
                tensors[name.replace("backbone.", root)] = tensors.pop(name)
    plan, original = trtq.plan(folder), trtq.plan(nemotron)
    assert problems(plan) == problems(original) == {}
    assert [(m["weights"], m["reason"][:11]) for m in plan["modules"]] == [
        (m["weights"], m["reason"][:11]) for m in original["modules"]
    ]


def test_a_pattern_that_matches_nothing_is_a_warning(llama):
    set_quantization(llama, exclude_modules=[*exclusions(llama), "model.layers.9*"])
    assert problems(trtq.plan(llama)).keys() == {"pattern-unmatched"}
    assert "'model.layers.9*'" in problems(trtq.plan(llama))["pattern-unmatched"]


@pytest.mark.parametrize("dialect", ROUTER_AND_LAYERS_7_AND_16)
def test_each_dialect_matches_by_its_own_rules_and_never_by_substring(dialect, tmp_path):
    config = producers.SIZES | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 88,
        "decoder_sparse_step": 2,
    }
    config |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(ROUTER_AND_LAYERS_7_AND_16[dialect]))
    plan = trtq.plan(tmp_path)
    assert plan["quantization"]["dialect"] == dialect
    for name, weights in formats(plan).items():
        quantized = name.endswith("_proj") and name.split(".")[2] not in ("7", "16")
        assert weights == ("fp8" if quantized else "bfloat16"), name
    assert module(plan, "model.layers.1.mlp.gate")["reason"].startswith("excluded by")


def test_unlisted_routers_embeddings_and_mtp_tensors_are_no_fault(nemotron, copy_of):
    folder = copy_of(nemotron)
    set_quantization(
        folder,
        exclude_modules=[e for e in exclusions(folder) if not re.search("gate|embed|conv1d", e)],
    )
    with editing_tensors(folder) as tensors:
        tensors["mtp.layers.0.eh_proj.weight"] = torch.ones(64, 128, dtype=torch.bfloat16)
    plan = trtq.plan(folder)
    assert problems(plan) == {}
    assert "router" in module(plan, "backbone.layers.1.mixer.gate")["reason"]
    assert "embedding" in module(plan, "backbone.embeddings")["reason"]
    assert module(plan, "mtp.layers.0.eh_proj")["reason"] == "left out: MTP head"
    assert plan["memory"]["left_out_bytes"] == 64 * 128 * 2


def test_tensors_that_contradict_the_exclusions_are_built_as_stored(llama):
    set_quantization(llama, exclude_modules=["lm_head", Q_PROJ])
    with editing_tensors(llama) as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale"] = tensors["lm_head.input_scale"] = torch.tensor(1.0)
        down = "model.layers.1.mlp.down_proj"
        tensors[f"{down}.weight"] = tensors[f"{down}.weight"].bfloat16() * tensors.pop(
            f"{down}.weight_scale"
        )
    with pytest.warns(UserWarning, match="stored"):
        built = {
            row["name"]: row["built"]
            for row in cli_json("inspect", build(llama, llama.parent / "bundle"))["audit"]
        }
    assert (built["lm_head"], built[Q_PROJ], built[down]) == ("fp8", "fp8", "bfloat16")
    found = problems(trtq.plan(llama))
    assert all(name in found["excluded-but-quantized"] for name in ("lm_head", Q_PROJ))
    assert down in found["quantized-but-stored-otherwise"]


@pytest.mark.parametrize("leaf", ["weight_scale", "input_scale"])
@pytest.mark.parametrize("value", [None, 0.0, -0.01, float("nan"), float("inf")])
def test_one_bad_scale_among_many_experts_is_named(nemotron, copy_of, leaf, value):
    folder = copy_of(nemotron)
    with editing_tensors(folder) as tensors:
        del tensors[f"{EXPERT}.{leaf}"]
        if value is not None:
            tensors[f"{EXPERT}.{leaf}"] = torch.tensor(value)
    assert f"{EXPERT}.{leaf}" in error(
        folder, "scale-missing" if value is None else "scale-invalid"
    )


def test_a_fault_on_every_expert_is_counted_and_not_listed(nemotron, copy_of):
    folder = copy_of(nemotron)
    with editing_tensors(folder) as tensors:
        tensors.update(
            {n: t * 0 for n, t in tensors.items() if ".experts." in n and "weight_scale" in n}
        )
    assert error(folder, "scale-invalid").endswith("And 16 more of these.\n")


def test_nvfp4_without_input_scales_is_built_weight_only_if_declared_so(nvfp4_llama, copy_of):
    folder = copy_of(nvfp4_llama)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]
    assert f"{Q_PROJ}.input_scale" in error(folder, "scale-missing")
    set_quantization(folder, quant_algo="W4A16_NVFP4")
    plan = trtq.plan(folder)
    assert (problems(plan), module(plan, Q_PROJ)["activations"]) == ({}, "bfloat16")
    row = cli_json("inspect", build(folder, folder.parent / "bundle"))["audit"][0]
    assert (row["name"], row["stored"], row["built"]) == (Q_PROJ, "nvfp4", "bfloat16")


def test_block_scales_of_the_wrong_width_are_refused_with_both_shapes(nvfp4_llama, copy_of):
    folder = copy_of(nvfp4_llama)
    with editing_tensors(folder) as tensors:
        tensors[f"{Q_PROJ}.weight_scale"] = tensors[f"{Q_PROJ}.weight_scale"][:, :2]
    assert re.search(
        r"weight_scale is \[128, 2\].*\[128, 64\].*needs \[128, 4\]", error(folder, "scale-shape")
    )


@pytest.mark.parametrize("under_attention", [False, True])
def test_kv_scales_are_found_beside_excluded_projections(nemotron, copy_of, under_attention):
    folder, attention = copy_of(nemotron), "backbone.layers.2.mixer"
    with editing_tensors(folder) as tensors:
        assert tensors[f"{attention}.k_proj.weight"].dtype == torch.bfloat16
        for part, value in (("k", 0.25), ("v", 0.5)):
            name = f"{attention}.{part}_proj.{part}_scale"
            del tensors[name]
            tensors[f"{attention}.{part}_scale" if under_attention else name] = torch.tensor(
                [value]
            ).bfloat16()
    plan = trtq.plan(folder)
    assert (problems(plan), plan["kv_cache"]["dtype"]) == ({}, "fp8")
    assert plan["kv_cache"]["scales"] == {attention: {"k": 0.25, "v": 0.5}}


def test_an_fp8_kv_cache_without_scales_gets_one_and_a_warning(llama):
    with editing_tensors(llama) as tensors:
        for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
            del tensors[name]
    declared = trtq.plan(llama)
    set_quantization(llama, kv_cache_quant_algo=None)
    forced = trtq.plan({"model": llama, "precision": {"kv_cache": "fp8"}})
    for plan in (declared, forced):
        assert "scale 1.0" in problems(plan)["kv-scales-missing"]
        assert list(plan["kv_cache"]["scales"].values()) == [{"k": 1.0, "v": 1.0}] * 2
    assert (trtq.plan(llama)["kv_cache"]["dtype"], problems(trtq.plan(llama))) == ("bfloat16", {})


@pytest.mark.parametrize("key", ["kv_cache_quant_algo", "exclude_modules", "quant_algo"])
def test_one_configs_silence_is_filled_from_the_other(llama, fp8_llama, key):
    with editing_json(llama / "hf_quant_config.json") as config:
        del config["quantization"][key]
    (llama / "model.safetensors").unlink()
    plan = trtq.plan(llama)
    assert (formats(plan), plan["kv_cache"]["dtype"], problems(plan)) == (
        formats(trtq.plan(fp8_llama)),
        "fp8",
        {},
    )
    assert "hf_quant_config.json is silent" in findings(plan, "note")["config-silent"]


@pytest.mark.parametrize(
    "change", [{"quant_algo": "NVFP4"}, {"exclude_modules": ["lm_head", "*mlp*"]}]
)
def test_the_tensors_settle_a_contradiction_or_else_both_files_are_named(llama, fp8_llama, change):
    with editing_json(llama / "hf_quant_config.json") as config:
        config["quantization"] |= change
    plan = trtq.plan(llama)
    assert formats(plan) == formats(trtq.plan(fp8_llama))
    assert list(problems(plan)) == ["configs-settled"]
    assert "favour config.json" in problems(plan)["configs-settled"]
    (llama / "model.safetensors").unlink()
    assert "hf_quant_config.json and config.json" in error(llama, "configs-disagree")


@pytest.fixture
def sharded(tmp_path):
    folder = producers.save(
        producers.random_model("llama"), tmp_path / "model", max_shard_size="90kB"
    )
    return folder, sorted(folder.glob("*.safetensors"))[1]


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("shard-missing", lambda shard: shard.unlink()),
        ("shard-truncated", lambda shard: os.truncate(shard, shard.stat().st_size - 1)),
        ("shard-truncated", lambda shard: os.truncate(shard, 20)),
        ("shard-truncated", lambda shard: os.truncate(shard, 0)),
        (
            "shard-lfs-pointer",
            lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"),
        ),
        ("shard-invalid", lambda shard: shard.write_text("<html>Not found</html>")),
    ],
)
def test_a_broken_shard_is_named(sharded, code, damage):
    folder, shard = sharded
    damage(shard)
    assert shard.name in error(folder, code)


@pytest.mark.parametrize("path", ["../model.safetensors", "/model.safetensors", "..", "a\\b"])
def test_an_index_that_points_outside_its_folder_is_refused(sharded, path):
    with editing_json(sharded[0] / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = path
    assert "outside its folder" in error(sharded[0], "index-escapes")


def test_pickled_weights_are_never_opened(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    assert "pytorch_model.bin" in error(llama, "weights-not-safetensors")


@pytest.mark.parametrize(
    ("code", "name", "value"),
    [
        ("tensor-missing", "model.layers.1.input_layernorm.weight", None),
        ("tensor-shape", "model.norm.weight", torch.ones(65)),
        ("tensor-unused", f"{Q_PROJ}.bias", torch.ones(128)),
        ("tensor-unused", f"{Q_PROJ}.spare_factors", torch.ones(64)),
        ("tensor-unused", "model.layers.2.input_layernorm.weight", torch.ones(64)),
        ("scale-invalid", "model.layers.0.self_attn.v_proj.v_scale", torch.tensor(0.0)),
    ],
)
def test_a_missing_misshapen_or_surplus_tensor_is_named(llama, code, name, value):
    with editing_tensors(llama) as tensors:
        tensors.pop(name, None)
        tensors.update({} if value is None else {name: value})
    assert name in error(llama, code)


def test_an_mtp_block_stored_as_one_more_layer_is_left_out(tmp_path):
    folder = producers.save(families.model("glm"), tmp_path / "model")
    before = trtq.plan(folder)["memory"]["weights_bytes"]
    with editing_tensors(folder) as tensors:
        block = {
            n.replace("layers.1.", "layers.2."): t for n, t in tensors.items() if "layers.1." in n
        }
        tensors.update(block)
    plan = trtq.plan(folder)
    assert (problems(plan), plan["memory"]["weights_bytes"]) == ({}, before)
    assert [(part["reason"], part["tensors"]) for part in plan["left_out"]] == [
        ("MTP head", sorted(block))
    ]


def test_one_expert_in_another_format_is_refused(nemotron, copy_of):
    folder = copy_of(nemotron)
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}.weight"] = tensors[f"{EXPERT}.weight"].bfloat16() * tensors.pop(
            f"{EXPERT}.weight_scale"
        )
    assert EXPERT in error(folder, "experts-mixed")


@pytest.mark.parametrize("gpu", ["sm_89", "H100"])
def test_nvfp4_without_fp4_hardware_is_weight_only_where_the_backend_can(nvfp4_llama, gpu):
    plan = trtq.plan({"model": nvfp4_llama, "target": {"gpu": gpu, "backend": "tensorrt"}})
    assert list(problems(plan)) == ["weight-only-on-target"]
    assert (
        module(plan, Q_PROJ)["activations"],
        "weight-only" in module(plan, Q_PROJ)["reason"],
    ) == ("bfloat16", True)
    plan = trtq.plan({"model": nvfp4_llama, "target": {"gpu": gpu, "kernels": "portable"}})
    assert re.search("kernels: auto`", findings(plan, "error")["target-unsupported"])


def test_fp8_is_refused_for_a_gpu_without_it(fp8_llama):
    assert "need sm_89 or later" in cli("plan", fp8_llama, "--gpu", "A100", status=1).stdout


@pytest.mark.parametrize(
    ("code", "change", "words"),
    [
        (
            "architecture-unsupported",
            {"model_type": "deepseek_v4"},
            "'deepseek_v4'.*llama.*nemotron_h",
        ),
        (
            "option-unsupported",
            {"rope_parameters": {"rope_type": "longrope"}},
            "'longrope'.*default, linear, proportional, llama3, yarn",
        ),
        ("option-unsupported", {"hidden_act": "gelu"}, "'gelu'.*silu"),
        ("config-invalid", {"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ("config-invalid", {"hidden_size": "wide"}, "`hidden_size` is 'wide'"),
    ],
)
def test_an_unknown_model_is_named_and_its_tensors_still_give_a_plan(
    llama, fp8_llama, code, change, words
):
    with editing_json(llama / "config.json") as config:
        config |= change
    assert re.search(words, error(llama, code))
    plan = trtq.plan(llama)
    assert (formats(plan), plan["kv_cache"]["dtype"]) == (formats(trtq.plan(fp8_llama)), "fp8")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("awq", {"quant_method": "AWQ", "bits": 4}),
        ("awq", {"zero_point": True, "w_bit": 4}),
        ("gptq", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("mlx", {"group_size": 64, "bits": 4}),
        ("bitsandbytes", {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        ("w4a16_awq", {"quantization": {"quant_algo": "W4A16_AWQ"}}),
        ("int4", {"quant_method": "auto-round", "bits": 4, "data_type": "int"}),
        (
            "int4",
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 4, "type": "int"}}},
            },
        ),
    ],
)
def test_a_format_that_cannot_be_built_is_named(name, config, tmp_path):
    (tmp_path / "any-name.json").write_text(json.dumps(config))
    plan = cli_json("plan", tmp_path / "any-name.json", status=1)
    assert plan["quantization"]["weights"] == name
    assert re.search(f"{name}.*FP8, MXFP4, NVFP4", findings(plan, "error")["format-unsupported"])


def test_gptq_tensors_are_named_without_any_config(plain_llama, copy_of):
    folder = copy_of(plain_llama)
    with editing_tensors(folder) as tensors:
        del tensors[f"{Q_PROJ}.weight"]
        tensors.update(
            {
                f"{Q_PROJ}.{leaf}": torch.zeros(8, 128, dtype=torch.int32)
                for leaf in ("qweight", "qzeros", "g_idx")
            }
        )
    assert f"{Q_PROJ} is stored as gptq" in error(folder, "format-unsupported")


def test_a_tensor_in_two_shards_is_named(sharded):
    folder, shard = sharded
    (folder / "model.safetensors.index.json").unlink()
    (folder / "old.safetensors").write_bytes(shard.read_bytes())
    assert f"in both {shard.name} and old.safetensors" in error(folder, "shard-invalid")


@pytest.mark.parametrize(
    "embedded",
    [{"quant_algo": "FP8_PB_WO"}, {"quant_method": "fp8", "weight_block_size": [128] * 2}],
)
def test_the_spellings_of_block_fp8_agree(plain_llama, tmp_path, embedded):
    config = json.loads((plain_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": embedded}))
    scheme = {"quant_algo": "FP8_BLOCK_SCALES", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    plan = trtq.plan(tmp_path)
    assert problems(plan) == {} and "config-silent" in findings(plan, "note")
    assert (module(plan, Q_PROJ)["activations"], module(plan, "lm_head")["weights"]) == (
        "fp8",
        "bfloat16",
    )

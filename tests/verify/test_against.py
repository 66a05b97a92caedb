"""`trtq verify --against`: a fault in the bundle's weights fails, and another export passes."""

import pytest
import torch

from devtools import families, planted, producers
from devtools.helpers import cli, cli_json, editing_json, editing_tensors
from devtools.verifying import source_of
from trtq.verify import layers

FORMATS = ["fp8_llama", "nvfp4_llama"]


@pytest.fixture
def against(lowered, monkeypatch):
    """The `against` check of a checkpoint's bundle, whose other checks must pass."""
    monkeypatch.setattr(layers, "installed", lambda name: False)

    def check(built, other, status=0):
        document = cli_json("verify", lowered(built).folder, "--against", other, status=status)
        checks = {check["name"]: check for check in document["checks"]}
        assert checks["graph"]["status"] == "passed"
        assert checks["against"]["status"] == ("failed" if status else "passed")
        return checks["against"]["detail"]

    return check


@pytest.mark.parametrize("checkpoint", FORMATS)
@pytest.mark.parametrize("fault", planted.LLAMA_FAULTS)
def test_a_fault_is_named_by_its_block(checkpoint, fault, request, copy_of, against):
    right, (block, plant) = request.getfixturevalue(checkpoint), planted.LLAMA_FAULTS[fault]
    with editing_tensors(wrong := copy_of(right)) as tensors:
        plant(tensors, f"model.layers.1.{block}")
    detail = against(wrong, right, status=1)
    assert detail.startswith(f"model.layers.1.{block}: ") and detail.count("model.layers") == 1


@pytest.mark.parametrize("checkpoint", FORMATS)
def test_the_same_checkpoint_and_its_unquantized_original_pass(
    checkpoint, request, plain_llama, against
):
    built = request.getfixturevalue(checkpoint)
    assert "4 blocks" in against(built, built)
    assert "4 blocks" in against(built, plain_llama)


@pytest.mark.parametrize("checkpoint", FORMATS)
def test_a_fault_shows_against_the_unquantized_original(
    checkpoint, request, plain_llama, copy_of, against
):
    with editing_tensors(wrong := copy_of(request.getfixturevalue(checkpoint))) as tensors:
        planted.scale(tensors, "model.layers.0.mlp.down_proj", 1.5)
    assert against(wrong, plain_llama, status=1).startswith("model.layers.0.mlp: ")


@pytest.mark.parametrize("checkpoint", FORMATS)
def test_an_export_with_other_scales_passes(checkpoint, request, copy_of, against):
    """Every scale differs by a factor that is no power of two, so every number is rounded anew."""
    built = request.getfixturevalue(checkpoint)
    with editing_tensors(other := copy_of(built)) as tensors:
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float8_e4m3fn:  # FP8's codes, or NVFP4's block scales
                tensors[name] = (tensor.float() / 1.3).to(tensor.dtype)
            elif "_scale" in name:
                tensors[name] = tensor * 1.3
    against(built, other)
    against(other, built)


def test_an_export_in_another_format_or_with_a_scale_moved_passes(
    fp8_llama, nvfp4_llama, copy_of, against
):
    against(nvfp4_llama, fp8_llama)
    against(fp8_llama, nvfp4_llama)
    with editing_tensors(moved := copy_of(fp8_llama)) as tensors:
        planted.scale(tensors, "model.layers.0.mlp.up_proj", 3)
        planted.scale(tensors, "model.layers.0.mlp.down_proj", 1 / 3)
        tensors["model.layers.0.mlp.down_proj.input_scale"] *= 3
    against(moved, fp8_llama)


def test_a_clipping_input_scale_and_a_changed_config_are_named(fp8_llama, copy_of, against):
    with editing_tensors(wrong := copy_of(fp8_llama)) as tensors:
        tensors["model.layers.1.mlp.down_proj.input_scale"] /= 30
    assert against(wrong, fp8_llama, status=1).startswith("model.layers.1.mlp: with its input")
    with editing_json((wrong := copy_of(fp8_llama, "theta")) / "config.json") as config:
        config["rope_parameters"]["rope_theta"] *= 50
    assert against(wrong, fp8_llama, status=1).startswith("model.layers.0.self_attn: ")


def test_an_expert_that_the_router_never_chooses_is_compared(tmp_path, copy_of, against):
    model = families.model("glm")
    with torch.no_grad():
        model.model.layers[1].mlp.gate.e_score_correction_bias[5] = -10
    right = producers.save(model, tmp_path / "right")
    with editing_tensors(wrong := copy_of(right)) as tensors:
        planted.scale(tensors, "model.layers.1.mlp.experts.5.up_proj", 2)
    detail = against(wrong, right, status=1)
    assert detail.startswith("model.layers.1.mlp: ") and "expert 5 " in detail


@pytest.mark.parametrize("checkpoint", FORMATS)
@pytest.mark.parametrize(
    ("tensor", "factor", "cause"),
    [
        ("self_attn.o_proj.input_scale", 1e-2, "input"),
        ("mlp.down_proj.input_scale", 1e6, "input"),
        ("self_attn.v_proj.v_scale", 1 / 16, "KV cache"),
    ],
)
def test_wrong_scales_show_against_the_original(
    checkpoint, tensor, factor, cause, request, plain_llama, copy_of, against
):
    with editing_tensors(wrong := copy_of(request.getfixturevalue(checkpoint))) as tensors:
        tensors[f"model.layers.1.{tensor}"] *= factor
    block = f"model.layers.1.{tensor.partition('.')[0]}"
    assert against(wrong, plain_llama, status=1).startswith(f"{block}: with its {cause} scales")


def test_rounded_weights_do_not_excuse_another_norm(nvfp4_llama, plain_llama, copy_of, against):
    norm, factors = "model.layers.0.post_attention_layernorm.weight", torch.tensor([0.9, 1.1] * 32)
    with editing_tensors(other := copy_of(plain_llama)) as tensors:
        tensors[norm] = (tensors[norm] * factors).bfloat16()
    assert against(nvfp4_llama, other, status=1).startswith("model.layers.0.mlp: apart from its")
    with editing_tensors(other) as tensors:  # as AWQ does, the weights make up for it
        for name in (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up")):
            tensors[name] = (tensors[name] / factors).bfloat16()
    against(nvfp4_llama, other)


@pytest.mark.xdist_group("verify nemotron-latent")
@pytest.mark.parametrize(("leaf", "factor"), [("weight_scale", 0.5), ("input_scale", 1e-3)])
def test_one_experts_scale_shows_against_the_original(
    leaf, factor, tiny, tmp_path, copy_of, lowered
):
    original = producers.save(families.model("nemotron-latent"), tmp_path / "original")
    with editing_tensors(wrong := copy_of(tiny("nemotron-latent"))) as tensors:
        tensors[f"backbone.layers.1.mixer.experts.5.down_proj.{leaf}"] *= factor
    bundle = lowered(wrong, target={"gpu": "h100"}).folder
    detail = cli_json("verify", bundle, "--against", original, status=1)["checks"][-1]["detail"]
    assert detail.startswith("backbone.layers.1.mixer: ") and "expert 5 " in detail
    assert detail.count("backbone.layers") == 1


def test_every_row_of_the_embedding_is_compared(fp8_llama, copy_of, against):
    with editing_tensors(wrong := copy_of(fp8_llama)) as tensors:
        tensors["model.embed_tokens.weight"][271] = 0
    assert "for 1 of 272 tokens, such as token 271" in against(wrong, fp8_llama, status=1)


def test_a_new_mode_or_link_of_a_shard_is_no_change(fp8_llama, copy_of, lowered):
    source = source_of(lowered(fp8_llama), folder := copy_of(fp8_llama))
    before = source.embed([5])
    (folder / "model.safetensors").chmod(0o640)
    assert (source.embed([5]) == before).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_export_is_not_verified(fp8_llama, lowered):
    target = {"backend": "tensorrt-llm", "version": "1.2.1", "gpu": "h100"}
    check = cli_json("verify", lowered(fp8_llama, target=target).folder)["checks"][-1]
    assert (check["name"], check["status"]) == ("export", "not run")


def test_another_model_fails(fp8_llama, tiny, against):
    assert "it has 6 blocks, and the bundle 4" in against(fp8_llama, tiny("mimo"), status=1)
    assert against(fp8_llama, tiny("glm"), status=1).startswith("model.")


def test_what_is_no_checkpoint_is_refused(fp8_llama, lowered, copy_of, tmp_path):
    bundle, hollow = lowered(fp8_llama).folder, copy_of(fp8_llama)
    (hollow / "model.safetensors").unlink()
    for given, message in (
        (tmp_path / "absent", "does not exist"),
        (hollow / "config.json", "takes a checkpoint's folder"),
        (hollow, "needs both a config.json and *.safetensors"),
    ):
        assert message in cli("verify", bundle, "--against", given, status=1).stderr

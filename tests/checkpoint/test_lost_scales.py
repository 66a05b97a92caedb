"""Checkpoints that a tool damaged as it saved them again."""

import pytest
import torch

import trtq
from devtools.helpers import editing_json, editing_tensors, findings


def errors(folder, **settings):
    return findings(trtq.plan({"model": folder} | settings), "error")


def widen(folder, part, *, scaled):
    with editing_tensors(folder) as tensors:
        for name in [n for n in tensors if part in n and tensors[n].dtype == torch.float8_e4m3fn]:
            scale = tensors.pop(f"{name}_scale")
            del tensors[name.replace("weight", "input_scale")]
            # A power of two leaves values that FP8 still holds exactly.
            gain = 2 ** scale.log2().round() if scaled else 1
            tensors[name] = (tensors[name].float() * gain).bfloat16()


@pytest.mark.parametrize("part", ["layers", "1.mlp.down_proj"])
@pytest.mark.parametrize("has_config", [True, False])
def test_codes_without_their_scales_are_refused_and_dequantized_weights_are_not(
    fp8_llama, copy_of, part, has_config
):
    bare, whole = copy_of(fp8_llama, "bare"), copy_of(fp8_llama, "whole")
    for folder in (bare, whole):
        widen(folder, part, scaled=folder is whole)
        if not has_config:
            (folder / "hf_quant_config.json").unlink()
            with editing_json(folder / "config.json") as config:
                del config["quantization_config"]
    assert "holds quantized codes in bfloat16" in errors(bare)["scale-missing"]
    assert errors(whole) == {}


def test_kv_scales_in_only_some_layers_are_refused(fp8_llama, copy_of):
    with editing_tensors(folder := copy_of(fp8_llama)) as tensors:
        del tensors["model.layers.1.self_attn.v_proj.v_scale"]
    assert "layers.1.self_attn" in errors(folder)["kv-scales-partial"]
    assert errors(folder, precision={"kv_cache": "unquantized"}) == {}


@pytest.mark.parametrize(
    ("old", "new", "ours"),
    [
        ("model.", "_orig_mod.model.", "model.norm"),
        ("model.layers.", "model.model.model.layers.", "model.layers.0.self_attn.q_proj"),
        (".mlp.", ".feed_forward.", "model.layers.0.mlp.gate_proj"),
        ("self_attn.o_proj", "self_attn.o_proj.base_layer", "model.layers.0.self_attn.o_proj"),
    ],
)
def test_tensors_under_other_names_are_shown_with_ours(plain_llama, copy_of, old, new, ours):
    with editing_tensors(folder := copy_of(plain_llama)) as tensors:
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)
    (message,) = errors(folder).values()
    assert message.startswith(f"There is no module {ours}, but there is ")
    assert new in message

"""A build reads every scale and small tensor, and stops at one that would spoil the logits."""

import re

import numpy as np
import pytest
import torch

import trtq
from devtools import families, producers
from devtools.helpers import build, editing_tensors, findings
from trtq.checkpoint.folder import read_folder
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.planning import scan

NAN, INF = float("nan"), float("inf")
MIXER = "backbone.layers.0.mixer"
EXPERT_SCALES = "backbone.layers.1.mixer.experts.7.up_proj.weight_scale"


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemotron") / "model"
    return producers.quantize(families.model("nemotron"), folder, "NVFP4_DEFAULT_CFG")


def plant(folder, name, value):
    """At the tensor's last element, whose index is returned. An int is a byte to store."""
    with editing_tensors(folder) as tensors:
        tensor = tensors[name].view(torch.uint8) if isinstance(value, int) else tensors[name]
        tensor.view(-1)[-1] = value
    return [n - 1 for n in tensor.shape]


def assert_stops(folder, name, shown, index):
    assert findings(trtq.plan(folder), "error") == {}
    with pytest.raises(trtq.TrtqError, match=re.escape(f"{name} holds {shown} at {index}")):
        build(folder, folder.parent / "bundle")
    assert not (folder.parent / "bundle").exists()


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        (EXPERT_SCALES, 0x7F, "nan"),
        (EXPERT_SCALES, 0xFF, "nan"),
        (f"{MIXER}.in_proj.weight_scale", 0xB8, "-1"),
        ("backbone.layers.0.norm.weight", INF, "inf"),
        ("backbone.norm_f.weight", -INF, "-inf"),
        (f"{MIXER}.A_log", NAN, "nan"),
        (f"{MIXER}.conv1d.weight", NAN, "nan"),
        (f"{MIXER}.conv1d.bias", INF, "inf"),
        ("backbone.layers.1.mixer.gate.weight", NAN, "nan"),
        ("backbone.layers.1.mixer.gate.e_score_correction_bias", NAN, "nan"),
    ],
)
def test_one_bad_value_is_named_with_its_place(nemotron, copy_of, monkeypatch, name, value, shown):
    monkeypatch.setattr(scan, "SMALL_BYTES", 0)  # as in a real model, where these are not small
    monkeypatch.setattr(scan, "_PIECE_BYTES", 16)
    folder = copy_of(nemotron)
    assert_stops(folder, name, shown, plant(folder, name, value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [INF, NAN, -2.0])
def test_a_bad_row_scale_is_named(fp8_llama, copy_of, dtype, value):
    folder, name = copy_of(fp8_llama), "model.layers.1.mlp.down_proj.weight_scale"
    with editing_tensors(folder) as tensors:
        tensors[name] = tensors[name].expand(64, 1).to(dtype)
    assert_stops(folder, name, f"{value:g}", plant(folder, name, value))


def test_a_nan_code_in_a_small_weight_is_named(fp8_llama, copy_of):
    folder, name = copy_of(fp8_llama), "model.layers.1.mlp.down_proj.weight"
    assert_stops(folder, name, "nan", plant(folder, name, 0xFF))


def test_extreme_values_that_are_finite_and_parts_that_are_left_out_build(nemotron, copy_of):
    folder = copy_of(nemotron)
    with editing_tensors(folder) as tensors:
        tensors[EXPERT_SCALES].view(torch.uint8)[0, :3] = torch.tensor([0x00, 0x80, 0x7E])
        tensors["backbone.norm_f.weight"][0] = torch.finfo(torch.bfloat16).min
        tensors["mtp.norm.weight"] = torch.full([8], NAN)
    assert (build(folder, folder.parent / "bundle", "lower") / "manifest.json").exists()


def test_holes_are_not_read_and_what_lies_between_them_is(plain_llama, copy_of, monkeypatch):
    folder, name = copy_of(plain_llama), "model.layers.1.input_layernorm.weight"
    table = read_folder(folder).tensors.table
    spacer = 2**20  # keeps each tensor in blocks of the disk of its own

    def write(norm):
        entries = []
        for number, (key, info) in enumerate(table.items()):
            entries.append(Entry(f"mtp.{number}", "bfloat16", [spacer], None))
            hole = Entry(key, info.dtype, info.shape, None)
            entries.append(Entry.of(key, info.dtype, norm) if key == name else hole)
        (folder / "model.safetensors").unlink()
        write_tensors(folder / "model.safetensors", entries)

    write(np.full(64, NAN))
    if (folder / "model.safetensors").stat().st_blocks * 512 > spacer:
        pytest.skip("this file system has no holes")
    read, raw = [], Tensors.raw
    monkeypatch.setattr(
        Tensors, "raw", lambda self, n, *part: read.append(n) or raw(self, n, *part)
    )
    assert_stops(folder, name, "nan", [0])
    assert [n for n in read if "proj" not in n and "lm_head" not in n] == [
        name
    ]  # a plan samples those

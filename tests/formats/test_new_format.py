"""A weight-only format is one class. This one is like MXFP4, and exists only for these tests."""

import math

import numpy as np
import pytest
import torch
from support import families, producers
from support.helpers import (
    EXACT,
    assert_parity,
    build,
    cli_json,
    editing_json,
    editing_tensors,
    findings,
    on_cpu,
)

import trtq
from trtq.formats import FORMATS, format_with
from trtq.formats.interface import Format

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class PowerOfTwoFp4(Format):
    """FP4 codes, and for every 32 of them an exponent with a bias of 127."""

    name, codes, scales, block = "mxfp4", "fp4", "uint8", 32

    def recognizes(self, module):
        return module.weight.dtype == module.scale_type == "uint8"

    def read(self, module):
        shape = module.check_blocks(self.codes_a_byte, self.block)
        return module.stored(self.name, shape, scales=module.scale_name, block=(1, self.block))

    def scale_values(self, scales):
        return np.exp2(scales.astype(np.float32) - 127)

    def unpack(self, codes, scales, scale):
        exponents = scales.op("Cast", to=1).op("Sub", scale.like(127))
        steps = exponents.op("Mul", scale.like(math.log(2))).op("Exp").op("Mul", scale)
        axis = len(codes.shape) - 1
        return codes.op("DequantizeLinear", steps, axis=axis, block_size=self.block), None


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With random codes and exponents in every projection; and its logits from transformers."""
    folder = producers.save(families.model("qwen3_moe"), tmp_path_factory.mktemp("new") / "model")
    with editing_tensors(folder) as tensors:
        packed = {}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
            exponents = torch.randint(121, 124, (rows, columns // 32), dtype=torch.uint8)
            steps = 2.0 ** (exponents.double() - 127).repeat_interleave(32, 1)
            tensors[name] = (E2M1[codes.long()] * steps).bfloat16()  # which holds them exactly
            packed |= {name: codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": exponents}
    expected = producers.logits(producers.dequantized_model(folder))
    with editing_tensors(folder) as tensors:
        tensors |= packed
    weights = {"num_bits": 4, "type": "float", "group_size": 32}
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "config_groups": {"all": {"weights": weights}},
            "ignore": ["lm_head"],
        }
    return folder, expected


@pytest.fixture
def registered(monkeypatch, empty_cache):
    monkeypatch.setitem(FORMATS, "mxfp4", PowerOfTwoFp4())


def test_without_its_class_the_format_is_refused_by_name(checkpoint, monkeypatch):
    monkeypatch.delitem(FORMATS, "mxfp4", raising=False)
    assert "mxfp4" in findings(trtq.plan(checkpoint[0]), "error")["format-unsupported"]


def test_with_it_the_plan_is_weight_only_and_the_graph_is_right(checkpoint, registered, tmp_path):
    folder, expected = checkpoint
    plan = trtq.plan(folder)
    assert not findings(plan, "error") and not findings(plan, "warning")
    packed = [module for module in plan["modules"] if module["name"].endswith("_proj")]
    assert {(m["weights"], m["activations"], m["implementation"]) for m in packed} == {
        ("mxfp4", "bfloat16", "portable")
    }
    assert_parity(on_cpu(folder, tmp_path / "bundle"), producers.TOKENS, expected)


def test_its_modules_can_be_converted(checkpoint, registered, tmp_path):
    folder, expected = checkpoint
    precision = EXACT | {"overrides": {"*.self_attn.*_proj": "unquantized"}}
    assert_parity(on_cpu(folder, tmp_path / "bundle", precision), producers.TOKENS, expected)


def test_its_engines_pass_the_audit(checkpoint, registered, tmp_path):
    document = cli_json("inspect", build(checkpoint[0], tmp_path / "bundle"))
    assert document["audit_status"] == "passed"
    assert "mxfp4" in {module["stored"] for module in document["audit"]}


def test_tensorrt_llm_refuses_it_and_does_not_take_it_for_another(checkpoint, registered):
    plan = trtq.plan({"model": checkpoint[0], "target": {"gpu": "b200", "backend": "tensorrt-llm"}})
    assert "cannot take mxfp4 weights" in findings(plan, "error")["option-unsupported"]


def test_formats_with_the_same_codes_are_told_apart_by_their_scales(monkeypatch):
    class PowerOfTwoFp8(PowerOfTwoFp4):
        name, codes = "mxfp8", "fp8"

    monkeypatch.setitem(FORMATS, "mxfp8", PowerOfTwoFp8())
    names = [format_with("fp8", scales).name for scales in (None, "float32", "uint8")]
    assert names == ["fp8", "fp8", "mxfp8"]
    monkeypatch.setitem(FORMATS, "a twin", PowerOfTwoFp8())
    with pytest.raises(TypeError, match="2 formats have fp8 codes with uint8 scales"):
        format_with("fp8", "uint8")

"""`precision.overrides`: modules that are converted at build time."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

import trtq
from devtools import families, producers
from devtools.helpers import EXACT, assert_parity, build, cli, cli_json, findings, formats
from devtools.kernels.checks import Device
from devtools.kernels.plugin_executor import PluginExecutor
from devtools.producers import TOKENS
from trtq.bundle.store import Bundle
from trtq.formats.nvfp4 import nvfp4_scale, to_nvfp4
from trtq.runtime.model_runner import ModelRunner

GLOBS = ("*.conv1d", "*_latent_proj")
pytestmark = [
    pytest.mark.filterwarnings("ignore:weight-only-on-target"),
    pytest.mark.usefixtures("engines_only"),
]


def rounded_by_modelopt(weight, kind):
    if kind == "fp8":
        rows = weight.flatten(1)
        packed, scales = FP8QTensor.quantize(rows, axis=0)
        return packed.dequantize(torch.float32, scale=scales).view_as(weight)
    blocks = weight.reshape(-1, 16)
    return producers.round_to_nvfp4(blocks, blocks.abs().max() / (6 * 448)).view_as(weight)


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    model = families.model("nemotron-latent", conv_kernel=4)
    return producers.save(model, tmp_path_factory.mktemp("nemotron") / "model")


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_converted_modules_compute_what_modelopt_rounds_to(nemotron, kind, tmp_path):
    model, errors = producers.dequantized_model(nemotron), {}
    for name, weight in model.state_dict().items():
        if name.endswith(("conv1d.weight", "latent_proj.weight")):
            rounded = rounded_by_modelopt(weight, kind)
            errors[name.partition(".")[2].removesuffix(".weight")] = float(
                (rounded - weight).norm() / weight.norm()
            )
            weight.copy_(rounded)
    expected = producers.logits(model)[:20]

    precision = EXACT | {"overrides": dict.fromkeys(GLOBS, kind)}
    bundle = Bundle.open(
        build(nemotron, tmp_path / "bundle", "lower", precision=precision, target={"gpu": "h100"})
    )
    assert_parity(trtq.load(bundle.folder, "reference"), TOKENS[:20], expected)
    interpreted = PluginExecutor(bundle, Device(90, is_rehearsal=True))
    plugged = ModelRunner(bundle.manifest.contract, interpreted).logits(TOKENS[:20], 19)
    np.testing.assert_allclose(plugged, expected, rtol=0, atol=1e-4)
    reported = cli_json("inspect", bundle.folder)["conversions"]
    assert {row["name"].partition(".")[2]: row["error"] for row in reported} == pytest.approx(
        errors, rel=1e-4
    )


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_tensorrt_rtx_builds_them_and_the_summary_gives_the_error(nemotron, kind, tmp_path):
    bundle = build(
        nemotron, tmp_path / "bundle", precision={"overrides": dict.fromkeys(GLOBS, kind)}
    )
    rows = [row for row in cli_json("inspect", bundle)["audit"] if "latent" in row["name"]]
    assert [(row["stored"], row["built"]) for row in rows] == [(kind, "bfloat16")] * 2
    assert (
        f"2 mixer.conv1d from bfloat16 to {kind}: weights change by up to"
        in cli("inspect", bundle).stdout
    )
    assert "Converted at build time" in (bundle / "report.html").read_text()


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_quantized_module_can_be_made_unquantized(kind, request, tmp_path):
    folder = request.getfixturevalue(f"{kind}_llama")
    precision = EXACT | {"overrides": {"*.k_proj": "unquantized"}}
    bundle = build(folder, tmp_path / "bundle", "lower", precision=precision)
    assert formats(trtq.plan(bundle))["model.layers.1.self_attn.k_proj"] == "float32"
    assert_parity(
        trtq.load(bundle, "reference"),
        TOKENS,
        producers.logits(producers.dequantized_model(folder)),
        [7],
    )


@pytest.mark.parametrize(
    ("glob", "message"),
    [
        ("*.experts.*", "its kind is expert"),
        ("*.gate", "its kind is router"),
        ("*.conv1d", "blocks of 16"),
    ],
)
def test_an_override_that_cannot_be_met_is_named(glob, message, tmp_path):
    folder = producers.save(families.model("nemotron-latent"), tmp_path / "model")
    plan = trtq.plan({"model": folder, "precision": {"overrides": {glob: "nvfp4"}}})
    assert message in findings(plan, "error")["override-unsupported"]


@pytest.mark.parametrize("glob", ["*.dwon_proj", "*.self_attn", "lm_head"])
def test_an_override_that_matches_nothing_is_refused(glob, tmp_path):
    tied = producers.random_model("llama", tie_word_embeddings=True)  # so it has no head
    folder, overrides = producers.save(tied, tmp_path / "model"), {"*.up_proj": "fp8", glob: "fp8"}
    with pytest.raises(trtq.TrtqError, match=re.escape(f"'{glob}' in precision.overrides matches")):
        build(folder, tmp_path / "bundle", "lower", precision={"overrides": overrides})


@given(arrays(np.float32, (3, 32), elements=st.floats(-8, 8, width=32), fill=st.nothing()))
def test_rounding_to_nvfp4_is_within_half_of_the_largest_step(values):
    scale = nvfp4_scale(float(np.abs(values).max()))
    codes, scales = to_nvfp4(values, scale)
    scales = torch.from_numpy(scales.view(np.uint8)).view(torch.float8_e4m3fn)
    back = NVFP4QTensor(
        torch.Size(values.shape), torch.float32, torch.from_numpy(codes)
    ).dequantize(scale=scales, double_scale=torch.tensor(scale), block_sizes={-1: 16})
    # Codes 4 and 6 lie two apart; a block scale is off by up to 1/16, or by half a subnormal.
    bound = (
        np.abs(values).reshape(3, 2, 16).max(-1).repeat(16, 1) / 6 * 17 / 16 + 6 * scale * 2.0**-10
    )
    assert (np.abs(back.numpy() - values) <= bound).all()

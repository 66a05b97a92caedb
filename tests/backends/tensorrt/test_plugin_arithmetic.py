"""Where plugins round a product's inputs: the plan says so, and kernels and bodies obey it."""

import functools
import json

import numpy as np
import onnx
import pytest
import torch
import transformers

import trtq
from devtools import families, producers
from devtools.helpers import build, editing_json, editing_tensors
from devtools.kernels.checks import Device
from devtools.kernels.formulas import through_fp8_groups
from devtools.kernels.plugin_executor import PluginExecutor
from trtq.backends.tensorrt.backend import TensorRt
from trtq.backends.tensorrt.plugins import programs_of
from trtq.bundle.layout import graph_path
from trtq.bundle.store import Bundle
from trtq.runtime.executors import graph_weights, reference
from trtq.runtime.model_runner import ModelRunner
from trtq.verify.checks import verify

pytestmark = pytest.mark.xdist_group("plugin arithmetic")
TOKENS, BLOCK = producers.TOKENS[:6], 32
EXPERT, Q_PROJ = "model.layers.0.mlp.experts.1.up_proj", "model.layers.0.self_attn.q_proj"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}


def tiny(dtype=torch.bfloat16):
    return families.model("qwen3_moe", dtype, num_hidden_layers=1, moe_intermediate_size=48)


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvfp4") / "model"
    producers.quantize(tiny(), folder, "NVFP4_DEFAULT_CFG", kv_cache=False)
    return folder, producers.simulated_logits(folder, TOKENS)


def experts_in_groups(weights, name, hidden, chosen, shares):
    def project(expert, role, x):
        weight = weights[f"{name}.{expert}.{role}_proj.weight"]
        return (through_fp8_groups(x, BLOCK) @ weight.double().T).float()

    total = torch.zeros_like(hidden)
    for (row, place), expert in np.ndenumerate(chosen):
        gate, up = (project(expert, role, hidden[row, None]) for role in ("gate", "up"))
        total[row] += project(expert, "down", gate * gate.sigmoid() * up)[0] * shares[row, place]
    return total


@pytest.fixture(scope="module")
def block_fp8(tmp_path_factory):
    """An expert's 48 columns end in a partial block."""
    folder = producers.save(tiny(torch.float32), tmp_path_factory.mktemp("blocks") / "model")
    stored = {}
    with editing_tensors(folder) as weights:
        for name in [name for name in weights if "proj" in name]:
            rows, columns = weights[name].shape
            scales = torch.rand(-(-rows // BLOCK), -(-columns // BLOCK)) / 100 + 0.01
            spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[:rows, :columns]
            codes = (weights[name] / spread).to(torch.float8_e4m3fn)
            weights[name] = codes.float() * spread
            stored |= {name: codes, f"{name}_scale_inv": scales}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, module in model.named_modules():
        if f"{name}.weight" in stored:
            module.register_forward_pre_hook(
                lambda _, x: through_fp8_groups(x[0][0], BLOCK).float()[None]
            )
        elif name.endswith(".experts"):
            module.forward = functools.partial(experts_in_groups, weights, name)
    expected = producers.logits(model, TOKENS)
    with editing_tensors(folder) as tensors:
        tensors |= stored
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = BLOCKS
    return folder, expected


def lowered(folder, output):
    settings = {"target": {"gpu": "b200"}, "precision": {"dtype": "float32"}}
    return Bundle.open(build(folder, output, "lower", **settings))


def planned(folder, name, gpu, backend="tensorrt"):
    chosen = {"kernels" if backend == "portable" else "backend": backend}
    plan = trtq.plan({"model": folder, "target": {"gpu": gpu, **chosen}})
    return next(module for module in plan["modules"] if module["name"] == name)


@pytest.mark.parametrize("way", ["kernels", "portable bodies", "experts one by one"])
@pytest.mark.parametrize("checkpoint", ["nvfp4", "block_fp8"])
def test_rounded_inputs_match_the_simulation(checkpoint, way, request, tmp_path, monkeypatch):
    folder, expected = request.getfixturevalue(checkpoint)
    bundle = lowered(folder, tmp_path / "bundle")
    if way == "experts one by one":
        monkeypatch.setattr(graph_weights, "LARGEST_WHOLE_BANKS", 0)
    if way == "kernels":
        executor = PluginExecutor(bundle, Device(100, is_rehearsal=True))
    else:
        executor = reference.reference_executor(bundle)
    runner = ModelRunner(bundle.manifest.contract, executor, 1)
    blocks = runner.allocator.reserve(len(TOKENS))
    steps = [
        runner.step([(blocks, start, part, len(part))]).clone()
        for start, part in ((0, TOKENS[:5]), (5, TOKENS[5:]))
    ]
    np.testing.assert_allclose(torch.cat(steps), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("gpu", "inputs"),
    [("h100", "bfloat16"), ("b200", "nvfp4"), ("sm_120", "nvfp4"), ("sm_121", "bfloat16")],
)
def test_nvfp4_experts_round_their_inputs_only_for_fp4_tensor_cores(nvfp4, gpu, inputs):
    assert planned(nvfp4[0], EXPERT, gpu)["activations"] == inputs


def compressed(**inputs):
    fp8 = {"num_bits": 8, "type": "float"}
    group = {
        "weights": fp8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": fp8 | {"dynamic": True} | inputs,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("scheme", "backend", "why_not"),
    [
        (BLOCKS, "tensorrt", None),
        (compressed(strategy="group", group_size=128), "tensorrt", None),
        (BLOCKS, "tensorrt-rtx", None),
        (BLOCKS, "portable", "no GEMM"),
        (BLOCKS | {"activation_scheme": "static"}, "tensorrt", "block by block"),
        (BLOCKS | {"weight_block_size": [16, 16]}, "tensorrt", "no multiple of 32"),
        ({"quant_algo": "FP8_PB_WO"}, "tensorrt", "block by block"),
        (compressed(strategy="token"), "tensorrt", "block by block"),
        (compressed(strategy="group", group_size=128, symmetric=False), "tensorrt", "by block"),
    ],
)
def test_block_fp8_rounds_its_inputs_only_as_its_config_says(
    block_fp8, scheme, backend, why_not, tmp_path
):
    config = json.loads((block_fp8[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    for name in (EXPERT, Q_PROJ):
        module = planned(tmp_path, name, "sm_120", backend)
        assert module["activations"] == ("float32" if why_not else "fp8")
        assert (why_not or "fp8 by") in module["reason"] and module["implementation"] != "native"


def test_a_gate_shares_rounded_inputs_only_if_every_expert_has_the_same_scale(
    nvfp4, copy_of, tmp_path
):
    def roundings(folder, output):
        bundle = lowered(folder, tmp_path / output)
        graph = onnx.load(bundle.folder / graph_path("decode"))
        programs = programs_of(graph, bundle.manifest.contract, "decode", 100).values()
        return sum("inputs." in e.kernel.function for p in programs for e in p.launches)

    with editing_tensors(changed := copy_of(nvfp4[0])) as tensors:
        tensors[f"{EXPERT}.input_scale"] *= 2
    assert (roundings(nvfp4[0], "same"), roundings(changed, "other")) == (2, 3)


def test_a_bundle_from_before_inputs_were_rounded_is_verified_as_it_was_built(
    nvfp4, tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier:
        earlier.setattr(TensorRt, "expert_inputs", lambda *_: ("fp8",))
        bundle = lowered(nvfp4[0], tmp_path / "bundle")
    assert {check.name: check.status for check in verify(bundle)}["graph"] == "passed"

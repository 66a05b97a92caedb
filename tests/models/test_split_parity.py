"""The graphs of a split model against transformers.

Each family meets one format and one split here. scripts/split_check.py runs every pair, as real
processes.
"""

import functools
import itertools

import numpy as np
import pytest
import torch

from devtools import families, producers, split
from devtools.helpers import EXACT, assert_parity, editing_tensors, on_cpu
from devtools.kernels.checks import Device
from devtools.kernels.plugin_executor import PluginExecutor
from devtools.split import InThreads, lowered
from trtq.graph import quantization
from trtq.runtime.executors import graph_weights

TOKENS = producers.TOKENS[:40]
ROUNDING = {"dtype": "float32", "kv_cache": "unquantized"}
USUAL = list(split.CHANGES)[:18]  # each of the others splits as one of these does
SIZES = itertools.cycle([(4, 1), (2, 2), (2, 1)])


@pytest.mark.parametrize(
    ("name", "format_", "sizes"),
    list(
        zip(
            families.chosen(USUAL, split.CHANGES),
            itertools.cycle(split.RECIPES),
            SIZES,
            strict=False,
        )
    ),
)
@pytest.mark.each_family
def test_each_family_matches(name, format_, sizes, tmp_path):
    reference = split.checkpoint(name, format_, tmp_path / "model")
    ranks = InThreads(lowered(tmp_path / "model", tmp_path / "bundle", *sizes))
    assert_parity(ranks, TOKENS, producers.logits(reference, TOKENS), [13])  # the last step decodes


@pytest.mark.parametrize("format_", ["fp8", "fp8-per-token", "nvfp4"])
def test_ranks_round_their_inputs_as_the_whole_model_does(format_, tmp_path, monkeypatch):
    model = split.model("qwen3_moe", num_hidden_layers=2)
    folder = producers.quantize(model, tmp_path / "model", split.RECIPES[format_], kv_cache=False)
    per_token, tokens = format_ == "fp8-per-token", TOKENS[:9]
    expected = producers.logits(producers.simulated_model(folder, per_token=per_token), tokens)
    # A kernel cannot agree on a token's scale with other ranks, so there its experts round nothing.
    kernels = {"kernels": "portable" if per_token else "segments"}
    bundle = lowered(
        folder, tmp_path / "bundle", target=split.target(2) | kernels, precision=ROUNDING
    )
    assert_parity(InThreads(bundle), tokens, expected, [4])
    if per_token:
        with monkeypatch.context() as patch:
            patch.setattr(graph_weights, "LARGEST_WHOLE_BANKS", 0)
            assert_parity(InThreads(bundle), tokens, expected, [4])
        monkeypatch.setattr(quantization, "all_reduce", lambda x, *_: x)
        each_its_own = lowered(
            folder, tmp_path / "wrong", target=split.target(4) | kernels, precision=ROUNDING
        )
        assert np.abs(InThreads(each_its_own).logits(tokens) - expected).max() > 1e-2


@pytest.mark.parametrize("largest", [0, 2**24], ids=["one by one", "by their body"])
def test_ranks_round_block_fp8_inputs_in_the_same_groups(largest, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_weights, "LARGEST_WHOLE_BANKS", largest)
    unrounded = split.checkpoint("qwen3_moe", "block-fp8", tmp_path / "model", block=(16, 32))
    whole, halves = (
        lowered(tmp_path / "model", tmp_path / f"{n}", target=on_h100, precision=ROUNDING)
        for n, on_h100 in enumerate([split.target(1, 1, "h100"), split.target(2, 1, "h100")])
    )
    expected = InThreads(whole).logits(TOKENS[:9])
    assert np.abs(expected - producers.logits(unrounded, TOKENS[:9])).max() > 1e-2
    assert_parity(InThreads(halves), TOKENS[:9], expected, [4])


def test_fused_modules_input_factors_and_a_vocabulary_that_does_not_divide(tmp_path):
    model = split.model("llama", vocab_size=producers.VOCAB + 1, num_hidden_layers=1)
    folder = producers.quantize(model, tmp_path / "model", kv_cache=False, exclude=["self_attn"])
    reference, at = producers.dequantized_model(folder), "model.layers.0"
    factors = torch.linspace(0.5, 1.5, 128).bfloat16()
    reference.get_submodule(f"{at}.mlp.down_proj").register_forward_pre_hook(
        lambda _, x: x[0] * factors
    )
    with editing_tensors(folder) as tensors:
        tensors[f"{at}.mlp.down_proj.pre_quant_scale"] = factors
        for leaf in ("weight", "bias"):
            parts = [tensors.pop(f"{at}.self_attn.{x}_proj.{leaf}") for x in "qkv"]
            tensors[f"{at}.self_attn.qkv_proj.{leaf}"] = torch.cat(parts)
    ranks = InThreads(lowered(folder, tmp_path / "bundle", 4))
    assert_parity(ranks, TOKENS, producers.logits(reference, TOKENS), [13])


@pytest.mark.parametrize("largest", [0, 2**24], ids=["one by one", "by their body"])
def test_experts_that_are_stored_as_one_tensor(largest, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_weights, "LARGEST_WHOLE_BANKS", largest)
    model = split.model("qwen3_moe", torch.float32, num_hidden_layers=1)
    folder = producers.save(model, tmp_path / "model", save_original_format=False)
    ranks = InThreads(lowered(folder, tmp_path / "bundle", 2))
    assert_parity(ranks, TOKENS, producers.logits(model, TOKENS), [13])


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_converted_modules_are_cut_as_the_whole_model_has_them(kind, tmp_path):
    layers = {"layers_block_type": ["linear_attention", "moe"], "conv_kernel": 4}
    folder = producers.save(split.model("nemotron-latent", **layers), tmp_path / "model")
    precision = EXACT | {"overrides": dict.fromkeys(("*.conv1d", "*_latent_proj"), kind)}
    expected = on_cpu(folder, tmp_path / "whole", precision).logits(TOKENS)
    ranks = InThreads(lowered(folder, tmp_path / "bundle", 2, precision=precision))
    assert_parity(ranks, TOKENS, expected, [13])


@pytest.mark.filterwarnings("ignore:weight-only-on-target")
def test_interpreted_plugins_match(tmp_path):
    layers = {"layers_block_type": ["linear_attention", "full_attention", "moe"]}
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    model = split.model("nemotron", **layers, **sizes)
    folder = producers.quantize(model, tmp_path / "model", "NVFP4_DEFAULT_CFG", kv_cache=False)
    expected = producers.logits(producers.dequantized_model(folder), TOKENS[:4])
    limits = {"max_batch_size": 1, "max_seq_len": 8}
    bundle = lowered(folder, tmp_path / "b", target=split.target(2, 2, "h100"), limits=limits)
    executor = functools.partial(PluginExecutor, kernels_on=Device(90, is_rehearsal=True))
    assert_parity(InThreads(bundle, executor), TOKENS[:4], expected, [3])

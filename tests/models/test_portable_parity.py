"""Portable graphs against transformers, in ragged prefill steps and in a large decode batch."""

import numpy as np
import pytest
import torch

from devtools import families, producers
from devtools.helpers import EXACT, PORTABLE, build
from trtq.bundle.store import Bundle
from trtq.runtime.executors.reference import reference_executor
from trtq.verify.probe import make_probe
from trtq.verify.trace import logits_of


def decoded(checkpoint, folder, batch, precision):
    """Each sequence's tokens, the positions that have logits, and those logits."""
    sections = {"limits": {"max_batch_size": batch, "max_seq_len": 48}, "precision": precision}
    bundle = Bundle.open(build(checkpoint, folder / "bundle", "lower", target=PORTABLE, **sections))
    probe = make_probe(contract := bundle.manifest.contract, [])
    found = logits_of(probe, contract, reference_executor(bundle))
    logits = dict(zip(probe.with_logits, found, strict=True))
    for sequence in range(probe.sequences):
        ((_, span),) = probe.runs(sequence)
        positions = [token - span.start for token in span if token in logits]
        yield probe.tokens[span].tolist(), positions, [logits[span[at]] for at in positions]


@pytest.mark.parametrize(
    ("name", "recipe", "batch"),
    [("nemotron", None, 32), ("glm", None, 4), ("deepseek", "NVFP4_DEFAULT_CFG", 64)],
)
def test_the_logits_match(name, recipe, batch, tmp_path):
    model = families.model(name, torch.float32)
    if recipe:
        folder = producers.quantize(model, tmp_path / "model", recipe, kv_cache=False)
        model = producers.dequantized_model(folder)
    else:
        folder = producers.save(model, tmp_path / "model")
    for tokens, positions, actual in decoded(folder, tmp_path, batch, EXACT):
        expected = producers.logits(model, tokens)[positions]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_experts_round_their_inputs_as_the_producer_does(recipe, tmp_path):
    """Only the experts are quantized, in one layer, so that a near tie spoils one token at most."""
    model = families.model("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[])
    folder = producers.quantize(
        model, tmp_path / "model", recipe, kv_cache=False, exclude=["self_attn"]
    )
    simulated, exact = producers.simulated_model(folder), producers.dequantized_model(folder)
    precision = {"dtype": "float32", "kv_cache": "unquantized"}
    for tokens, positions, actual in decoded(folder, tmp_path, 32, precision):
        expected = producers.logits(simulated, tokens)[positions]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
        assert np.abs(producers.logits(exact, tokens)[positions] - expected).max() > 1e-3

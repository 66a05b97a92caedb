"""The reference executor's way with large banks of experts, against transformers."""

import pytest
import torch

from devtools import families, producers
from devtools.helpers import assert_parity, on_cpu
from devtools.producers import TOKENS
from trtq.runtime.executors import experts, graph_weights


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("nemotron", "FP8_DEFAULT_CFG"), ("mimo", "NVFP4_DEFAULT_CFG"), ("qwen3_5_moe", None)],
)
def test_experts_that_run_one_by_one_match(name, recipe, tmp_path, monkeypatch):
    if recipe:
        folder = producers.quantize(families.model(name), tmp_path / "model", recipe)
        model = producers.dequantized_model(folder)
    else:
        model = families.model(name, torch.float32)
        folder = producers.save(model, tmp_path / "model", save_original_format=False)
    calls, run = [], experts._ExpertLayer.run
    monkeypatch.setattr(experts._ExpertLayer, "run", lambda *given: calls.append(1) or run(*given))
    monkeypatch.setattr(graph_weights, "LARGEST_WHOLE_BANKS", 0)
    expected = producers.logits(model, TOKENS[:20])
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS[:20], expected, (1, None))
    assert calls

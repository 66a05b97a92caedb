"""Each family's keys, changed and removed: transformers' logits, or a finding that names it."""

import os
from collections import Counter

import pytest
from support.key_sweep import REMOVED, RIGHT, Change, Sweep, changes

from devtools import families
from trtq.models import FAMILIES, llama

SEED = None if os.environ.get("TRTQ_SWEEP") == "all" else 0
USUAL = ["llama", "qwen3", "qwen3_5_text", "glm4_moe_lite"]


def swept(family, folder, only=None):
    sweep = Sweep(family, folder)
    chosen = [c for c in changes(sweep.document, SEED) if only in (None, c.path[-1])]
    return {str(change): sweep.outcome(change) for change in chosen}


def wrong(outcomes):
    return {change: outcome for change, outcome in outcomes.items() if outcome not in RIGHT}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", families.chosen(USUAL, FAMILIES))
@pytest.mark.each_family
def test_each_key_gives_transformers_logits_or_a_finding_that_names_it(family, tmp_path):
    outcomes = swept(family, tmp_path)
    assert wrong(outcomes) == {}
    # Refusing every change, or a reference that never runs, would pass the line above.
    counts = Counter(outcomes.values())
    assert counts["matches"] >= 20
    assert counts["no reference"] < len(outcomes) / (4 if SEED is None else 10)


@pytest.mark.parametrize("key", ["rms_norm_eps", "is_causal", "rope_scaling", "attention_bias"])
def test_a_key_that_a_family_ignores_is_noticed(key, tmp_path, monkeypatch, empty_cache):
    def careless(document, top):
        return llama.llama({k: v for k, v in document.items() if k != key}, top)

    monkeypatch.setitem(FAMILIES, "llama", careless)
    assert wrong(swept("llama", tmp_path, only=key))


def test_a_default_that_is_not_transformers_is_noticed(tmp_path, monkeypatch, empty_cache):
    def careless(document, top):
        return llama.mistral({"sliding_window": 7} | document, top)

    monkeypatch.setitem(FAMILIES, "mistral", careless)
    outcome = Sweep("mistral", tmp_path).outcome(Change(("sliding_window",), REMOVED))
    assert outcome.startswith("logits differ")


def test_a_nested_key_that_is_ignored_is_noticed(tmp_path, monkeypatch, empty_cache):
    def careless(document, top):
        rope = {k: v for k, v in document["rope_parameters"].items() if k != "attention_factor"}
        return llama.qwen3(document | {"rope_parameters": rope}, top)

    monkeypatch.setitem(FAMILIES, "qwen3", careless)
    assert wrong(swept("qwen3", tmp_path, only="attention_factor"))

"""`quantize.format: auto`."""

import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.pages import Page

import trtq
from devtools import families, producers
from devtools.helpers import build, findings, formats
from trtq.building.quantizing.choice import Frontier
from trtq.planning.plan import SearchGroup, Space

pytestmark = [
    pytest.mark.usefixtures("modelopt_in_this_process"),
    pytest.mark.filterwarnings("ignore:kv-scales-missing", "ignore:experts-unreached"),
    pytest.mark.filterwarnings(
        "ignore:weight-only-on-target", "ignore:::pulp", "ignore::FutureWarning"
    ),
]


@pytest.fixture
def search(tmp_path):
    (tmp_path / "short.txt").write_text("".join(map(chr, range(33, 127))) * 4)

    def search(model, bits, gpu="sm_120", **more):
        section = {"format": "auto", "bits": bits, "calibration": tmp_path / "short.txt"}
        section |= {"eval_tokens": 0} | more
        bundle = build(model, tmp_path / "bundle", "lower", quantize=section, target={"gpu": gpu})
        return bundle, json.loads((bundle / "manifest.json").read_text())

    return search


def bits_on_disk(bundle):
    """Of the projections, from their tensors alone."""
    tensors = producers.read_tensors(bundle / "checkpoint")
    own = {
        n: t for n, t in tensors.items() if "_proj." in n and "kv_b" not in n and "bias" not in n
    }
    weights = [t for name, t in own.items() if name.endswith(".weight")]
    size = sum(t.nbytes for name, t in own.items() if not name.endswith(("k_scale", "v_scale")))
    return 8 * size / sum(t.numel() * (2 if t.dtype == torch.uint8 else 1) for t in weights)


def test_the_search_protects_the_module_that_was_made_sensitive(tmp_path, search, empty_cache):
    model = producers.random_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= 8
    folder = producers.save(model, tmp_path / "model")
    bundle, manifest = search(folder, 5.75, eval_tokens=256)
    chosen = formats(trtq.plan(bundle))
    assert {chosen[f"model.layers.1.mlp.{name}_proj"] for name in ("up", "down")} == {"fp8"}
    assert chosen["model.layers.0.mlp.up_proj"] == "nvfp4"
    assert 5.4 < bits_on_disk(bundle) == pytest.approx(manifest["quantized"]["bits"])
    assert bits_on_disk(bundle) <= 5.75
    written = json.loads((bundle / "checkpoint" / "hf_quant_config.json").read_text())
    listed = written["quantization"]["quantized_layers"]
    assert {name: layer["quant_algo"].lower() for name, layer in listed.items()} == {
        name: weights for name, weights in chosen.items() if weights != "bfloat16"
    }
    page = Page(bundle / "report.html")
    assert sum("would add a KL" in a.get("title", "") for _, a in page.tags) == 14
    assert "model.layers.1.mlp" in page.text.partition("most sensitive modules")[2][:200]
    assert "polyline" in dict(page.tags)

    _, smallest = search(folder, 4.5, eval_tokens=256)
    assert len(list(empty_cache.glob("search/*"))) == 1
    assert manifest["accuracy"]["kl"] < smallest["accuracy"]["kl"] / 2
    assert 0.5 < smallest["quantized"]["estimates"][0]["kl"] / smallest["accuracy"]["kl"] < 2


@pytest.mark.parametrize(("name", "dtype"), [("glm", torch.bfloat16), ("nemotron", torch.float32)])
def test_fused_modules_and_a_layers_experts_stay_together(name, dtype, tmp_path, search):
    bundle, _ = search(producers.save(families.model(name, dtype), tmp_path / "model"), 6.5)
    chosen = formats(trtq.plan(bundle))
    assert 6.2 < bits_on_disk(bundle) <= 6.5
    for layer, fused in itertools.product(
        range(5),
        [
            (".experts.",),
            (".q_proj", ".k_proj", ".v_proj", ".q_a_proj", ".kv_a_proj"),
            ("shared_experts.gate_proj", "shared_experts.up_proj"),
        ],
    ):
        inside = {n: weights for n, weights in chosen.items() if f"layers.{layer}." in n}
        assert len({w for n, w in inside.items() if any(part in n for part in fused)}) <= 1


def test_the_search_has_only_what_the_target_runs(plain_llama, search):
    def plan(gpu, bits, **more):
        section = {"format": "auto", "bits": bits} | more
        return trtq.plan(
            {
                "model": plain_llama,
                "quantize": section,
                "target": {"gpu": gpu, "kernels": "portable" if gpu == "l4" else "auto"},
            }
        )

    assert (
        "the least for this model is 8.01" in findings(plan("l4", 6), "error")["bits-unreachable"]
    )
    assert set(formats(plan("l4", 10)).values()) == {"fp8", "bfloat16"}
    assert "excluded" in findings(plan("sm_120", 6, exclude=["*.mlp"]), "error")["bits-unreachable"]
    assert formats(plan("sm_120", 9, exclude=["*.k_proj"]))["model.layers.0.self_attn.v_proj"] == (
        "bfloat16"
    )
    _, manifest = search(plain_llama, 6, "h100")
    assert set(manifest["quantized"]["sensitivities"]["model.layers.0.mlp.up_proj"]) == {
        "w4a16_nvfp4",
        "fp8",
    }
    planned = plan("h100", 6)
    assert "formats-unsearched" in findings(planned, "note")
    assert planned["memory"]["weights_bytes"] == pytest.approx(
        manifest["memory"]["weights_bytes"], rel=0.03
    )


_OPTIONS = st.tuples(st.integers(1, 50), st.floats(0, 1), st.floats(0, 1))


@given(st.lists(_OPTIONS, min_size=1, max_size=5), st.floats(0, 1))
def test_the_choice_is_the_best_of_all_within_the_budget(options, share):
    groups = [
        SearchGroup([f"m{n}"], {"nvfp4": 9 * size, "fp8": 16 * size, "unquantized": 32 * size})
        for n, (size, _, _) in enumerate(options)
    ]
    scores = {f"m{n}": {"nvfp4": a, "fp8": b} for n, (_, a, b) in enumerate(options)}
    total = sum(size for size, _, _ in options)
    space = Space(groups, 16 * total, 0, int(total * (9 + 23 * share)))

    def cost(picks):
        pairs = list(zip(groups, picks, strict=True))
        fits = sum(group.sizes[pick] for group, pick in pairs) <= space.budget
        return sum(scores[g.units[0]].get(pick, 0) for g, pick in pairs) if fits else math.inf

    chosen = Frontier(space, scores).formats()
    best = min(map(cost, itertools.product(groups[0].sizes, repeat=len(groups))))
    assert cost([chosen.get(name, "unquantized") for name in scores]) == pytest.approx(best)

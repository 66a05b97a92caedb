"""MiMo's q, k and v as Xiaomi stores them: by training rank, with FP8 blocks that cross them."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import trtq
from devtools import producers, split
from devtools.helpers import (
    assert_parity,
    build,
    cli,
    editing_json,
    editing_tensors,
    findings,
    on_cpu,
)
from devtools.producers import TOKENS
from trtq.checkpoint.interleaved import block_rows, has_blocks_by_rank, stacked
from trtq.checkpoint.tensors import open_tensors
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.core.declarations import Interleaved
from trtq.core.findings import Findings

RANKS, BLOCK = 2, 32  # a rank has 96 + 48 + 32 rows in layer 0, and twice the last two in layer 1
OPTIONS = {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "sliding_attention"],
    "mlp_layer_types": ["dense"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": RANKS,
    "head_dim": 48,
    "v_head_dim": 32,
    "sliding_window": 8,
}
ONE_LAYER = {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "mlp_layer_types": ["dense"],
}


def in_blocks(weight):
    """The codes and the scales. `weight` becomes what they stand for."""
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % BLOCK))
    scales = padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK).abs().amax((1, 3)) / 448
    scales *= 1 + 3 * torch.rand_like(scales)  # so that a neighbour's scale is far off
    each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight)]
    codes = (weight / each).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * each)
    return codes, scales


def by_rank(attention, parts):
    pieces = [getattr(attention, f"{part}_proj").weight.data.chunk(RANKS) for part in parts]
    return list(zip(*pieces, strict=True))


def together(pieces):
    """Quantize several tensors as one matrix."""
    codes, scales = in_blocks(whole := torch.cat(pieces))
    for piece, values in zip(pieces, whole.split(list(map(len, pieces))), strict=True):
        piece.copy_(values)
    return codes, scales


def stored_tensors(attention, layout):
    ranks = by_rank(attention, "qkv")
    rows = [piece for rank in ranks for piece in rank]
    if layout == "unquantized":
        return {"qkv_proj.weight": torch.cat(rows)}
    if layout in ("V2.5", "quantized again"):
        parts = [together(rank) for rank in (ranks if layout == "V2.5" else [rows])]
        codes, scales = (torch.cat(each) for each in zip(*parts, strict=True))
        return {"qkv_proj.weight": codes, "qkv_proj.weight_scale_inv": scales}
    parts = {"q": [in_blocks(attention.q_proj.weight.data)], "k": [], "v": []}
    for keys, values in by_rank(attention, "kv"):
        codes, scales = together((keys, values))
        blocks = -(-len(keys) // BLOCK)
        parts["k"].append((codes[: len(keys)], scales[:blocks]))
        parts["v"].append((codes[len(keys) :], scales[blocks:]))
    return {
        f"{part}_proj.{leaf}": torch.cat([pair[place] for pair in pairs])
        for part, pairs in parts.items()
        for place, leaf in enumerate(("weight", "weight_scale_inv"))
    }


def saved(layout, folder):
    """The checkpoint, and transformers' logits for the weights that it stands for."""
    model = producers.random_model("mimo_v2_flash", torch.float32, **OPTIONS)
    with editing_tensors(producers.save(model, folder)) as tensors:
        for index, layer in enumerate(model.model.layers):
            at = f"model.layers.{index}.self_attn."
            for part in "qkv":
                del tensors[f"{at}{part}_proj.weight"]
            tensors |= {at + n: x for n, x in stored_tensors(layer.self_attn, layout).items()}
    if layout != "unquantized":
        with editing_json(folder / "config.json") as config:
            config["quantization_config"] = {
                "quant_method": "fp8",
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": ["o_proj", "gate_proj", "up_proj", "down_proj"],
            }
    return folder, producers.logits(model)


@pytest.mark.parametrize("layout", ["V2.5", "Flash"])
def test_xiaomis_releases_build_as_they_are_on_one_gpu_and_on_two(layout, tmp_path):
    folder, expected = saved(layout, tmp_path / "model")
    assert_parity(on_cpu(folder, tmp_path / "bundle"), TOKENS, expected, [7])
    cli("verify", tmp_path / "bundle")
    with split.processes(split.lowered(folder, tmp_path / "split", 2)) as model:
        assert_parity(model, TOKENS, expected, [7])


@pytest.mark.parametrize("layout", ["unquantized", "quantized again"])
def test_where_nothing_shows_the_order_it_must_be_stated(layout, tmp_path):
    folder, expected = saved(layout, tmp_path / "model")
    assert "Nothing shows" in findings(trtq.plan(folder), "error")["fused-row-order"]
    wrong = on_cpu(folder, tmp_path / "bundle", layout={"qkv": "stacked"})
    assert abs(wrong.logits(TOKENS) - expected).max() > 0.1
    assert_parity(on_cpu(folder, tmp_path / "bundle", layout={"qkv": "by_rank"}), TOKENS, expected)


def test_an_order_that_cannot_be_true_is_refused(fp8_llama, tmp_path):
    plan = trtq.plan({"model": saved("V2.5", tmp_path / "m")[0], "layout": {"qkv": "stacked"}})
    assert "stored by rank" in findings(plan, "error")["fused-row-order"]
    plan = trtq.plan({"model": fp8_llama, "layout": {"qkv": "by_rank"}})
    assert "there is none" in findings(plan, "error")["option-unsupported"]


def test_nvfp4_by_rank_gives_the_engines_and_logits_of_the_same_rows_stacked(
    copy_of, tmp_path, engines_only
):
    """Its block scales are constants of the engines, which the builder reads by itself."""
    model = producers.random_model("mimo_v2_flash", **OPTIONS | ONE_LAYER)
    source = producers.quantize(model, tmp_path / "model", "NVFP4_DEFAULT_CFG", kv_cache=False)
    results = []
    for order, ranks in ("stacked", 1), ("by_rank", RANKS):
        with editing_tensors(folder := copy_of(source, order)) as tensors:
            for leaf in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
                at = "model.layers.0.self_attn.{}_proj." + leaf
                parts = [tensors.pop(at.format(part)) for part in "qkv"]
                if parts[0].dim():
                    pieces = zip(*(part.chunk(ranks) for part in parts), strict=True)
                    parts = [torch.cat([piece for rank in pieces for piece in rank])]
                tensors[at.format("qkv")] = parts[0]
        bundle = build(folder, tmp_path / "bundle", layout={"qkv": order})
        engines = {path.name: path.read_bytes() for path in bundle.glob("engines/*.engine")}
        results.append((engines, trtq.load(bundle, "reference").logits(TOKENS[:8]).tolist()))
    assert results[0][0]
    assert results[0] == results[1]


@settings(max_examples=40)
@given(
    rows=st.lists(st.integers(1, 12), min_size=3, max_size=3),
    ranks=st.integers(1, 4),
    block=st.sampled_from([4, 8]),
    per_rank=st.booleans(),
)
def test_every_row_keeps_its_values_and_its_scale(rows, ranks, block, per_rank, tmp_path_factory):
    each, places = sum(rows), np.arange(sum(rows) * ranks)
    blocks = places // each * -(-each // block) + places % each // block
    blocks = blocks if per_rank else places // block
    assume(1 < blocks.max() + 1 < len(places))
    folder = tmp_path_factory.mktemp("rows")
    values = {"m.weight": places, "m.weight_scale_inv": np.arange(blocks.max() + 1)}
    entries = (Entry.of(name, "float32", x[:, None]) for name, x in values.items())
    write_tensors(folder / "model.safetensors", entries)
    group = Interleaved(modules=("m",), rows=tuple(rows), ranks=ranks, block=block)
    tensors = open_tensors(folder, Findings())
    assume(per_rank == has_blocks_by_rank(group, tensors) or each % block == 0)

    order = np.hstack([p.ravel() for p in np.hsplit(places.reshape(ranks, -1), np.cumsum(rows))])
    view = stacked(stacked(tensors, [group]), [group])
    assert view.array("m.weight").ravel().tolist() == order.tolist()
    assert view.raw("m.weight", 5, 11).tobytes() == order.astype("f4").tobytes()[5:11]
    scales = view.array("m.weight_scale_inv").ravel().repeat(block_rows(group))
    assert scales.tolist() == blocks[order].tolist()

"""The modelled cost of real bundles, as `trtq inspect` reports it."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from devtools.helpers import PORTABLE, ROOT, build, cli, cli_json
from devtools.synthetic import write_checkpoint
from trtq_plugins.ops import OPS
from trtq_plugins.program import Buffer, Program, launch

# One layer with latent attention and 8 experts, and one more whose MLP is dense.
LATENT_EXPERTS = {
    **{"model_type": "glm4_moe_lite", "vocab_size": 256, "hidden_size": 64},
    **{"num_hidden_layers": 2, "intermediate_size": 128, "num_attention_heads": 4},
    **{"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16},
    **{"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "moe_intermediate_size": 32},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "bfloat16"},
    "quantization_config": {"quant_algo": "FP8", "ignore": ["lm_head", "*self_attn*", "*.gate"]},
}
RECURRENT = {
    **{"model_type": "nemotron_h", "vocab_size": 256, "hidden_size": 64},
    **{"hybrid_override_pattern": "M", "num_hidden_layers": 1, "torch_dtype": "bfloat16"},
    **{"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64},
}
EXPERT = 3 * 32 * 64  # values, and so bytes, of one


def hollow(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    write_checkpoint(folder, folder / "model", hollow=True)
    return folder / "model"


def lowered(config, folder):
    return build(hollow(config, folder), folder / "bundle", "lower", target={"gpu": "sm_90"})


@pytest.fixture(scope="module")
def with_plugins(tmp_path_factory):
    return lowered(LATENT_EXPERTS, tmp_path_factory.mktemp("plugins"))


def named(rows):
    return {row["name"]: row for row in rows}


def cost_grid(*arguments):
    command = [sys.executable, ROOT / "scripts" / "cost_grid.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_llama_8b_layers_stay_near_their_floors(algorithm, tmp_path):
    config = {
        **{"model_type": "llama", "vocab_size": 256, "num_hidden_layers": 2, "hidden_size": 4096},
        **{"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
        "quantization_config": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8",
            "ignore": ["lm_head"],
        },
    }
    bundle = build(
        hollow(config, tmp_path), tmp_path / "bundle", "lower", limits={"max_seq_len": 8448}
    )
    step = cli_json("inspect", bundle, "--batch", 8, "--context", 8192)["decode_step"]
    assert (step["kernels"], step["runtime_kernels"]) == (25, 2)
    assert 1 < step["ratio"] < 1.3
    assert "not a measurement" in cli("inspect", bundle).stdout
    assert "up to 8 sequences" in cli("inspect", bundle, "--batch", 9, status=1).stderr

    prefill = cli_json("inspect", bundle, "--prompt", 4096)["prefill"]
    layer = 4096 * (6144 + 4096 + 3 * 14336)
    attention = 2 * 32 * 256 * (4096 * 4097 // 2)
    assert prefill["floor_flops"] == 2 * (2 * 4096 * layer + attention) + 2 * 256 * 4096
    assert prefill["flops_ratio"] == 1
    assert "copies of weights" not in named(prefill["sources"])
    done = {row["operands"]: row["flops"] for row in prefill["arithmetic"]}
    assert done[algorithm.lower()] == 2 * 2 * 4096 * layer


def test_a_weight_that_the_builder_copies_is_seen(fp8_llama, tmp_path, one_16_bit_gemm):
    bundle = build(fp8_llama, tmp_path / "bundle", target=PORTABLE, audit="warn")
    config = json.loads((fp8_llama / "config.json").read_text())
    values = config["hidden_size"] * config["intermediate_size"]
    prefill = cli_json("inspect", bundle, "--prompt", 32)["prefill"]
    copied = named(prefill["sources"])["copies of weights"]["bytes"]
    assert 0 <= copied - 2 * 2 * values < 100  # out and in, in 16 bits, and a few scales
    (fp8,) = (row for row in prefill["arithmetic"] if row["operands"] == "fp8")
    assert fp8["floor_flops"] - fp8["flops"] == 2 * 32 * values


def test_plugins_are_modelled_with_no_engine(with_plugins):
    document = cli_json("inspect", with_plugins, "--prompt", 100, "--batch", 2, "--context", 50)
    assert document["engines"] == []
    prompt, step = (named(document[key]["operations"]) for key in ("prefill", "decode_step"))
    assert step["experts"]["floor_bytes"] == 8 * (1 - (6 / 8) ** 2) * EXPERT
    assert prompt["experts"]["flops"] == prompt["experts"]["floor_flops"] == 2 * 100 * 2 * EXPERT

    # A head is 40 and 32 wide over the latent, and 32 and 16 wide once that is expanded.
    assert step["attention"]["floor_flops"] == 2 * 2 * 4 * (40 + 32) * 2 * 51
    assert step["attention"]["flops"] == step["attention"]["floor_flops"]
    assert prompt["attention"]["floor_flops"] == 2 * 2 * 4 * (32 + 16) * 5050
    cache = named(document["decode_step"]["sources"])["KV cache"]
    assert (cache["bytes"], cache["floor_bytes"]) == (2 * 2 * 50 * 80, 2 * 2 * 51 * 80)

    attention = 64 * 48 + 48 * 128 + 64 * 40 + 32 * 160 + 64 * 64
    linear = 2 * attention + 3 * 64 * 128 + EXPERT + 8 * 64
    assert prompt["linear modules"]["floor_flops"] == 2 * (100 * linear + 256 * 64)
    text = cli("inspect", with_plugins, "--prompt", 100).stdout
    assert "A prompt of 100 tokens, in one step (a model from the graph" in text


def test_sparse_attention_reads_only_the_picked_keys_and_its_indexer_all(tmp_path):
    config = LATENT_EXPERTS | {"model_type": "deepseek_v32", "n_group": 1, "topk_group": 1}
    config |= {"index_topk": 10, "index_n_heads": 3, "index_head_dim": 16}
    step = cli_json("inspect", lowered(config, tmp_path), "--batch", 2, "--context", 50)[
        "decode_step"
    ]
    cache = named(step["sources"])["KV cache"]
    assert cache["bytes"] == 2 * 2 * (10 * 80 + 50 * 32)  # layers and rows, of latents and of keys
    assert cache["floor_bytes"] == 2 * 2 * (11 * 80 + 51 * 32)
    attention = named(step["operations"])["attention"]
    assert attention["flops"] == attention["floor_flops"] == 2 * 2 * 2 * (4 * 72 * 10 + 3 * 16 * 51)


def test_a_plugin_reads_and_writes_its_state_once(tmp_path):
    step = cli_json("inspect", lowered(RECURRENT, tmp_path), "--batch", 4)["decode_step"]
    scan, convolution = 6 * 16 * 8, 3 * (6 * 16 + 2 * 3 * 8)
    state = named(step["sources"])["recurrent state"]
    assert state["bytes"] == state["floor_bytes"] == 4 * 2 * 4 * (scan + convolution)
    assert named(step["operations"])["recurrences"]["flops"] == 4 * 4 * scan
    assert step["runtime_kernels"] == 0


def test_a_plugin_costs_what_its_program_launches(with_plugins, monkeypatch):
    def program(x, up, **_):
        tokens = x.size(0)
        y, parts = Buffer("y", x.dtype, x.shape), Buffer("parts", "float32", [1000, 64])
        return Program(
            y,
            [
                launch("test.product", [tokens], x=x, codes=up, again=up, y=parts),
                launch("test.for_few_tokens", [tokens.below(5)], x=x, codes=up, y=y),
                launch("test.add", [tokens], parts=parts, y=y, PARTS=3),
            ],
            [parts],
        )

    def twice(**given):
        once = program(**given)
        return replace(once, launches=[once.launches[0], *once.launches])

    def experts(planted):
        monkeypatch.setitem(OPS, "RoutedExperts", planted)
        row = named(cli_json("inspect", with_plugins, "--prompt", 5)["prefill"]["operations"])
        return tuple(row["experts"][key] for key in ("kernels", "bytes", "flops"))

    rows, parts, bank = 5 * 64 * 2, 3 * 5 * 64 * 4, 8 * (1 - (6 / 8) ** 5) * 32 * 64
    gemm, add, flops = rows + bank + parts, parts + rows, 2 * 5 * 2 * 32 * 64
    assert experts(program) == (2, gemm + add, flops)
    assert experts(twice) == (3, 2 * gemm + add, 2 * flops)


def test_a_prompt_that_cannot_be_modelled_is_refused_with_a_remedy(with_plugins, tmp_path):
    too_long = cli("inspect", with_plugins, "--prompt", 256, status=1).stderr
    assert "up to 255 tokens. Lower --prompt" in too_long
    bare = build(with_plugins.parent / "model", tmp_path / "bundle", "lower", target=PORTABLE)
    document = cli_json("inspect", bare)
    assert (document["decode_step"], document["prefill"]) == (None, None)
    assert "has no engines. `trtq build" in cli("inspect", bare, "--prompt", 9, status=1).stderr


def test_the_grid_has_the_figures_of_inspect_and_names_what_is_beyond_the_limits(with_plugins):
    lines = cost_grid(with_plugins, "--tokens", 100, "--batches", 4, 8).stdout.splitlines()
    document = cli_json("inspect", with_plugins, "--prompt", 100, "--batch", 4, "--context", 100)
    assert lines[0].startswith("Modelled, not measured")
    cells = lines[-1].strip("| ").split(" | ")
    assert len(cells) == lines[-2].count("---")
    assert cells[4] == f"{document['prefill']['flops_ratio']:.2f}"
    assert cells[5].endswith(f"({document['decode_step']['ratio']:.2f})")
    assert cells[6] == "beyond its limits"
    assert cost_grid(with_plugins.parent).stderr.startswith(
        f"error: {with_plugins.parent} is not a"
    )

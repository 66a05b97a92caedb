"""What each release and GPU is refused, warned of and told. TensorRT-LLM itself is not involved."""

import itertools
import json
import shlex

import pytest
import torch
import transformers
import yaml
from support.trtllm_inputs import NANO, block_fp8, target

import trtq
from devtools import families, producers
from devtools.helpers import build, editing_json, editing_tensors, findings
from trtq.backends.tensorrt_llm.commands import in_container
from trtq.backends.tensorrt_llm.releases import reaches
from trtq.bundle.store import Bundle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LONG = {"max_batch_size": 2, "max_seq_len": 20_000}


def said(model, severity, precision=None, limits=None, **settings):
    config = {"model": model, "target": target(**settings)}
    return findings(trtq.plan(config | {"precision": precision, "limits": limits}), severity)


def refusal(model, precision=None, **settings):
    return "".join(said(model, "error", precision, **settings).values())


@pytest.fixture
def written(tmp_path):
    """llm_api.yaml, and the words of the trtllm-serve command from its image on."""

    def write(model, limits=None, **settings):
        sections = {"target": target(**settings)} | ({"limits": limits} if limits else {})
        bundle = Bundle.open(build(model, tmp_path / "b", "lower", **sections))
        words = shlex.split(in_container(bundle.folder, bundle.manifest.tensorrt_llm)["serve"])
        options = yaml.safe_load((bundle.folder / "tensorrt_llm/llm_api.yaml").read_text())
        return options, words[words.index("trtllm-serve") - 1 :]

    return write


def flags_of(words):
    return dict(zip(words[3::2], words[4::2], strict=True))


@pytest.fixture(scope="module")
def block_experts(tmp_path_factory):
    options = {"norm_topk_prob": True, "mlp_only_layers": [], "num_hidden_layers": 2}
    model = families.model("qwen3_moe", hidden_size=256, moe_intermediate_size=128, **options)
    return block_fp8(model, tmp_path_factory.mktemp("block") / "m")


@pytest.fixture
def predicted(tmp_path):
    def write(config, algorithm="NVFP4"):
        quantization = {"quantization_config": {"quant_algo": algorithm, "ignore": ["lm_head"]}}
        (tmp_path / "config.json").write_text(json.dumps(config | quantization))
        return tmp_path

    return write


def test_versions_are_ordered_with_their_candidates():
    order = ["0.21.0", "1.0", "1.0.0rc3", "1.0.0", "1.2.1", "1.3", "1.3.0rc4", "1.3.0rc20"]
    order += ["1.3.0rc23.post1", "1.3.0", "1.4.0.dev20", "1.4.0rc0", "1.10.0"]
    for earlier, later in itertools.combinations(order, 2):
        assert reaches(later, earlier) and not reaches(earlier, later)


@pytest.mark.parametrize(
    ("gpu", "before", "first"),
    [("h100", "1.3.0rc19", "1.3.0rc20"), ("l40s", "1.3.0rc20", "1.3.0rc26")],
)
def test_nvfp4_without_tensor_cores_needs_marlin_and_bfloat16(predicted, gpu, before, first):
    model = predicted(NANO)
    assert f"takes it from {first} on" in refusal(model, gpu=gpu, version=before)
    assert not refusal(model, gpu=gpu, version=first)
    for dtype in ("float16", "float32"):
        assert "precision.dtype: bfloat16" in refusal(model, {"dtype": dtype}, gpu=gpu)
    assert not refusal(model, {"dtype": "float16"}, gpu="b200")


def test_marlin_is_never_taken_for_a_feature_of_engines(nvfp4_llama, written):
    options, words = written(nvfp4_llama, gpu="h100", version="1.3.0rc20")
    assert words[2] == "checkpoint"
    assert options["nvfp4_gemm_config"] == {"allowed_backends": ["marlin"]}


def test_early_candidates_lack_qwen3_5(predicted):
    model = predicted(families.model("qwen3_5").config.to_dict())
    assert "from target.version 1.3.0rc9 on" in refusal(model, version="1.3.0rc4")
    assert "1.3.0rc10 takes it" in refusal(model, version="1.3.0rc9")
    assert not refusal(model, version="1.3.0rc10")


@pytest.mark.parametrize(
    ("gpu", "backend"), [("b200", "DEEPGEMM"), ("b300", "DEEPGEMM"), ("h100", None)]
)
def test_block_fp8_experts_get_a_backend_that_has_kernels(block_experts, written, gpu, backend):
    assert written(block_experts, gpu=gpu)[0].get("moe_config", {}).get("backend") == backend


def test_block_fp8_experts_beside_others_get_the_general_backend_and_a_warning(
    block_experts, copy_of, written
):
    model = copy_of(block_experts)
    with editing_tensors(model) as tensors:
        for name in [n for n in tensors if ".0.mlp.experts." in n and n.endswith("_scale_inv")]:
            weight = name.removesuffix("_scale_inv")
            tensors[weight] = tensors[weight].bfloat16() * tensors.pop(name).max()
    assert written(model)[0]["moe_config"] == {"backend": "TRTLLM"}
    assert "FP8_BLOCK_SCALES, unquantized" in said(model, "warning")["may-not-load"]
    assert "may-not-load" not in said(model, "warning", gpu="h100")
    assert "may-not-load" not in said(block_experts, "warning")


def test_marlin_experts_beside_unquantized_ones_are_warned_of(predicted):
    model = predicted(NANO)
    assert "experts differ" not in str(said(model, "warning", gpu="h100"))
    with editing_json(model / "config.json") as config:
        config["quantization_config"]["ignore"].append("backbone.layers.1.*")
    assert "experts differ" in said(model, "warning", gpu="h100")["may-not-load"]


def test_dense_nemotron_is_warned_of_on_1_3(predicted):
    model = predicted(families.model("nemotron").config.to_dict(), "FP8")
    assert "1.2.1 takes" in said(model, "warning", version="1.3.0")["may-not-load"]
    assert "may-not-load" not in said(model, "warning")


def test_block_fp8_is_refused_where_no_kernel_takes_it(block_experts):
    assert "precision.dtype: bfloat16" in refusal(block_experts, {"dtype": "float16"})
    assert "experts on sm_89" in refusal(block_experts, gpu="l40s")
    assert "experts on sm_120" in refusal(block_experts, gpu="rtx5090", version="1.2.1")
    assert not refusal(block_experts, gpu="rtx5090")


@pytest.mark.parametrize(
    ("gpu", "version", "is_rounded"),
    [("b200", "1.2.1", True), ("rtx5090", "1.3.0", True), ("h100", "1.3.0", False)],
)
def test_blackwell_rounds_block_fp8_again(block_experts, gpu, version, is_rounded):
    warnings = said(block_experts, "warning", gpu=gpu, version=version)["arithmetic-changed"]
    assert ("powers of two. That changes them by about 2.7%" in warnings) == is_rounded


def test_rounding_blocks_to_powers_of_two_costs_what_the_warning_says():
    def rounded(blocks, scales):
        return (blocks / scales).to(torch.float8_e4m3fn).float() * scales

    blocks = torch.randn(64, 128 * 128, generator=torch.Generator().manual_seed(0))
    blocks *= torch.linspace(1, 2, 64)[:, None]
    scales = blocks.abs().amax(1, keepdim=True) / 448
    stored = rounded(blocks, scales)
    again = rounded(stored, scales.log2().ceil().exp2())
    assert (again - stored).norm() / stored.norm() == pytest.approx(0.027, abs=0.002)


def test_only_1_0_is_told_to_sample(block_experts, written):
    options, words = written(block_experts, version="1.0")
    assert options["enable_trtllm_sampler"] is True
    assert flags_of(words)["--max_seq_len"] == "256"
    assert "enable_trtllm_sampler" not in written(block_experts, version="1.1")[0]


@pytest.mark.parametrize(
    ("family", "settings", "is_chunked"),
    [
        ("nemotron", {}, True),
        ("deepseek", {"gpu": "b200"}, True),
        ("deepseek", {"gpu": "h100"}, True),
        ("deepseek", {"gpu": "h100", "version": "1.1.0"}, False),
        ("deepseek", {"gpu": "h100", "version": "1.3.0rc9"}, False),
        ("deepseek", {"gpu": "h100", "version": "1.3.0"}, True),
        ("qwen3_5", {}, True),
        ("qwen3_5", {"version": "1.3.0rc9"}, False),
    ],
)
def test_a_long_prompt_is_chunked_or_else_warned_of(
    family, settings, is_chunked, written, tmp_path
):
    model = producers.save(families.model(family), tmp_path / "m")
    options, _ = written(model, LONG, **settings)
    assert options["max_num_tokens"] == (8192 if is_chunked else 20_000)
    assert options.get("enable_chunked_prefill", False) == is_chunked
    warnings = said(model, "warning", limits=LONG, **settings)
    assert ("20,000 tokens" in warnings.get("prefill-unchunked", "")) != is_chunked
    assert "prefill-unchunked" not in said(model, "warning", **settings)


def test_an_engine_that_cannot_chunk_is_warned_of(fp8_llama, written, tmp_path):
    assert "prefill-unchunked" not in said(fp8_llama, "warning", limits=LONG)
    model = producers.quantize(producers.random_model("llama"), tmp_path / "m", exclude=["o_proj"])
    assert "o_proj" in said(model, "warning", limits=LONG)["prefill-unchunked"]
    options, words = written(model, LONG)
    assert not options["enable_chunked_prefill"]
    assert flags_of(words)["--max_num_tokens"] == "20000"


def test_engines_are_served_by_the_image_that_built_them(written, tmp_path):
    model = producers.save(producers.random_model("mistral", sliding_window=20), tmp_path / "m")
    options, words = written(model)
    assert words[0].endswith("tritonserver:26.07-trtllm-python-py3") and words[2] == "engines"
    assert flags_of(words) == {
        **{"--extra_llm_api_options": "llm_api.yaml", "--host": "0.0.0.0"},
        **{"--backend": "trt", "--tokenizer": "tokenizer"},
        **{"--max_batch_size": "4", "--max_num_tokens": "8192", "--max_seq_len": "256"},
    }
    assert options["guided_decoding_backend"] == "xgrammar"
    assert options["kv_cache_config"]["max_attention_window"] == [20, 20]
    folder = tmp_path / "b/tensorrt_llm/tokenizer"
    assert transformers.AutoConfig.from_pretrained(folder).model_type == "mistral"
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template


def _opening(text):
    return "{{ messages }}{% if add_generation_prompt %}[assistant]" + text + "{% endif %}"


_CLOSED = "<think>\\n\\n</think>"
_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_ON_UNLESS_TOLD = "enable_thinking is defined and enable_thinking is false"
_OFF_UNLESS_TOLD = "enable_thinking is defined and enable_thinking is true"
TEMPLATES = {
    "plain": _opening(""),
    "json calls, may think": "<tool_call>"
    + _opening(f"{{% if {_ON_UNLESS_TOLD} %}}{_CLOSED}{{% endif %}}"),
    "xml calls, thinks unless told": "<tool_call><function=f>"
    + _opening(f"{{% if {_ON_UNLESS_TOLD} %}}{_CLOSED}{{% else %}}<think>{{% endif %}}"),
    "thinks if told": _opening(
        f"{{% if {_OFF_UNLESS_TOLD} %}}<think>{{% else %}}{_CLOSED}{{% endif %}}"
    ),
    "fenced calls, always thinks": f"{_CALLS}```json" + _opening("<think>\\n"),
    "bare calls": _CALLS + _opening(""),
}


@pytest.mark.parametrize(
    ("template", "version", "tools", "reasoning"),
    [
        ("plain", "1.3.0", None, None),
        ("json calls, may think", "1.2.1", "qwen3", "qwen3"),
        ("json calls, may think", "1.1.0", None, None),
        ("xml calls, thinks unless told", "1.3.0", "qwen3_coder", "nano-v3"),
        ("xml calls, thinks unless told", "1.2.1", "qwen3_coder", None),
        ("thinks if told", "1.3.0", None, None),
        ("fenced calls, always thinks", "1.2.1", "deepseek_v3", "deepseek-r1"),
        ("bare calls", "1.3.0", "deepseek_v31", None),
    ],
)
def test_the_parsers_follow_the_chat_template_and_the_release(
    plain_llama, copy_of, written, template, version, tools, reasoning
):
    model = copy_of(plain_llama, "my model")
    if version == "1.3.0":
        (model / "chat_template.jinja").write_text(TEMPLATES[template])
    else:  # where transformers 4 kept it
        (model / "chat_template.jinja").unlink()
        with editing_json(model / "tokenizer_config.json") as config:
            config["chat_template"] = TEMPLATES[template]
    options, words = written(model, version=version)
    flags = flags_of(words)
    assert (flags.get("--tool_parser"), flags.get("--reasoning_parser")) == (tools, reasoning)
    assert flags.get("--served_model_name") == ("my model" if version == "1.3.0" else None)
    assert options["guided_decoding_backend"] == "xgrammar"


def test_a_bundle_that_records_no_arguments_keeps_its_command(plain_llama, tmp_path):
    folder = build(plain_llama, tmp_path / "b", "lower", target=target(version="1.3.0"))
    with editing_json(folder / "manifest.json") as manifest:
        del manifest["tensorrt_llm"]["serve_arguments"]
    command = in_container(folder, Bundle.open(folder).manifest.tensorrt_llm)["serve"]
    assert command.endswith("trtllm-serve checkpoint --config llm_api.yaml --host 0.0.0.0")


@pytest.mark.parametrize("key", ["attn_factor", "attention_factor"])
def test_a_gain_of_yarn_that_no_route_reads_is_refused(fp8_llama, copy_of, key):
    with editing_json((folder := copy_of(fp8_llama)) / "config.json") as config:
        config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, key: 0.88}
    plan = trtq.plan({"model": folder, "target": {"gpu": "h100", "backend": "tensorrt-llm"}})
    assert f"RoPE's `{key}`" in findings(plan, "error")["option-unsupported"]

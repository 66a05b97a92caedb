"""Files as people save and paste them, the stated limits, and inputs mutated at random."""

import copy
import itertools
import json
import shutil
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import ROUTER_AND_LAYERS_7_AND_16 as DIALECTS

import trtq
from devtools import families, producers
from devtools.helpers import cli, editing_json, findings, formats, write_yaml
from trtq.checkpoint import matcher

TEXT = json.dumps(
    {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head", "a|b"]}}, indent=2
)
PASTED = {
    "file name": f"hf_quant_config.json\n\n{TEXT}",
    "marked-up file name": f"**`hf_quant_config.json`**:\n{TEXT}",
    "code fence": f"```json\n{TEXT}\n```\n",
    "table bars": "\n".join(f"| {line} |" for line in TEXT.split("\n")),
    "table with a head": "| hf_quant_config.json |\n|---|\n"
    + "\n".join(f"|{line}|" for line in TEXT.split("\n")),
}


def plan_of(tmp_path, data):
    (tmp_path / "q.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return trtq.plan(tmp_path / "q.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_line_endings_and_letter_case_change_nothing(tmp_path, encoding):
    assert plan_of(
        tmp_path, TEXT.replace("\n", "\r\n").replace("FP8", "Fp8").encode(encoding)
    ) == plan_of(tmp_path, TEXT)


@pytest.mark.parametrize("form", PASTED)
def test_a_pasted_config_is_accepted_with_a_note(tmp_path, form):
    plan = plan_of(tmp_path, PASTED[form])
    assert plan["quantization"] == plan_of(tmp_path, TEXT)["quantization"]
    assert (findings(plan, "error"), "file-cleaned" in findings(plan, "note")) == ({}, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PASTED["file name"].replace('"FP8",', '"FP8"'), "line 6"),
        (f"Here is my config, minus a few keys:\n{TEXT}", "not valid JSON"),
        (TEXT + TEXT, "not valid JSON"),
        ('{"quant_algo": "FP8", "ignore": ["a"], "ignore": []}', "repeats the key 'ignore'"),
        ("[]", "must hold a JSON object"),
        ("", "not valid JSON"),
        (b"{\xff\xfe}", "not UTF-8"),
        ('{"a":' * 40 + "1" + "}" * 40, "deeper than 32"),
        ('{"a":' + "[" * 10**6 + "}", "deeper than 32"),
        ('{"quant_algo": "FP8", "exclude_modules": "lm_head"}', "`exclude_modules` is 'lm_head'"),
        ('{"name": "something else"}', "no quantization config that trtq knows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_config_is_refused_with_its_cause(tmp_path, data, message):
    assert message in "".join(findings(plan_of(tmp_path, data), "error").values())


def test_a_file_or_header_past_its_limit_is_refused(fp8_llama, copy_of):
    folder = copy_of(fp8_llama)
    with (folder / "hf_quant_config.json").open("wb") as file:
        file.truncate(2**36)
    with (folder / "model.safetensors").open("wb") as file:
        file.write((2**35).to_bytes(8, "little"))
        file.truncate(2**36)
    errors = findings(trtq.plan(folder), "error")
    assert ("64 MiB" in errors["file-too-large"], "100,000,000" in errors["shard-invalid"]) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("pattern", "code"),
    [
        (r"re:(.|.|..)*(.|.)*\1\2\d{3}", "pattern-too-slow"),
        ("re:(a{999}){999}", "pattern-too-slow"),
        ("re:(", "pattern-invalid"),
    ],
)
def test_a_bad_regex_is_named_and_the_tensors_still_give_a_plan(
    fp8_llama, copy_of, monkeypatch, pattern, code
):
    monkeypatch.setattr(matcher, "MAX_PATTERN_SECONDS", 0.05)
    folder = copy_of(fp8_llama)
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"]["exclude_modules"].append(pattern)
    plan = trtq.plan(folder)
    assert code in {finding["code"] for finding in plan["findings"]}
    assert formats(plan) == formats(trtq.plan(fp8_llama))


def with_exclusion(checkpoint, pattern):
    with editing_json(checkpoint / "hf_quant_config.json") as config:
        config["quantization"]["exclude_modules"].append(pattern)
    return checkpoint


@pytest.mark.parametrize(
    ("pattern", "slow_clocks"),
    [
        ("*.mlp.gate", ["monotonic", "perf_counter", "time", "process_time", "thread_time"]),
        (r"re:.*\.gate$", ["monotonic", "perf_counter", "time"]),
    ],
)
def test_a_busy_machine_makes_no_pattern_too_slow(
    fp8_llama, copy_of, monkeypatch, pattern, slow_clocks
):
    hours = itertools.count(0, 3600)
    clocks = vars(time) | dict.fromkeys(slow_clocks, lambda: next(hours))
    monkeypatch.setattr(matcher, "time", SimpleNamespace(**clocks))
    assert findings(trtq.plan(with_exclusion(copy_of(fp8_llama), pattern)), "error") == {}


@pytest.mark.parametrize(
    ("pattern", "limit", "value", "message"),
    [
        ("*.mlp.gate", "MAX_GLOB_TRIALS", 505, "too many globs"),
        (r"re:.*\.gate$", "MAX_MATCHING_SECONDS", -1, "of CPU time"),
    ],
)
def test_all_patterns_together_have_a_limit(
    fp8_llama, copy_of, monkeypatch, pattern, limit, value, message
):
    monkeypatch.setattr(matcher, limit, value)
    plan = trtq.plan(with_exclusion(copy_of(fp8_llama), pattern))
    assert message in findings(plan, "error")["pattern-too-slow"]


ODD = st.sampled_from(
    [
        *(None, True, 0, 1, -1, 3, 0.5, 2**31 - 1, 2**70, 1e308, float("nan"), float("inf")),
        *("", "x", "{}", "*", "re:[", "\ud800", "U8", "F8_E4M3", "F32", "I32", "yarn", "llama3"),
        *([], [0], [1, 1], [None], ["x"], {}, {"x": {}}, {"__float__": "x"}),
    ]
)


def mutated(data, document):
    """Replace, remove or rename one to three entries, anywhere in a document."""
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 3))):
        node = document
        while node:
            key = data.draw(
                st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
            )
            if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3)):
                node = node[key]
                continue
            action = data.draw(st.sampled_from(["replace", "replace", "remove", "rename"]))
            if action == "replace":
                node[key] = copy.deepcopy(data.draw(ODD))
            elif action == "rename" and isinstance(node, dict):
                node[
                    key[: data.draw(st.integers(0, len(key)))]
                    + data.draw(st.sampled_from(["", ".weight", "_packed"]))
                ] = node.pop(key)
            else:
                del node[key]
            break
    return document


def assert_plans_or_finds(folder):
    """Through the command, so that printing the plan is covered too."""
    status = int(bool(findings(trtq.plan(folder), "error")))
    assert cli("plan", folder, "--html", folder.parent / "report.html", status=status).stdout
    return status == 0


@pytest.fixture(scope="module", params=["nemotron", "deepseek", "mimo", "qwen3_5_moe"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutated") / "original"
    recipe = "NVFP4_DEFAULT_CFG" if request.param in ("mimo", "deepseek") else "FP8_DEFAULT_CFG"
    return producers.quantize(
        families.model(request.param), folder, recipe, kv_cache=request.param != "deepseek"
    )


def fresh_copy(checkpoint):
    return shutil.copytree(checkpoint, checkpoint.with_name("copy"), dirs_exist_ok=True)


@settings(max_examples=40)
@given(st.data())
def test_a_mutated_model_config_gives_a_plan_that_lowers_or_a_finding(checkpoint, data):
    folder = fresh_copy(checkpoint)
    config = mutated(data, json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    if assert_plans_or_finds(folder):
        cli("build", write_yaml(folder.parent, model=folder), "--until", "lower")


@settings(max_examples=25)
@given(st.data(), st.sampled_from(list(DIALECTS.values())))
def test_a_mutated_quantization_config_gives_a_plan_or_a_finding(checkpoint, data, config):
    folder = fresh_copy(checkpoint)
    (folder / "hf_quant_config.json").write_text(json.dumps(mutated(data, config)))
    assert_plans_or_finds(folder)
    assert_plans_or_finds(folder / "hf_quant_config.json")


@settings(max_examples=40)
@given(st.data())
def test_a_mutated_header_gives_a_plan_that_lowers_or_a_finding(checkpoint, data):
    shard = fresh_copy(checkpoint) / "model.safetensors"
    raw = shard.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = bytearray(json.dumps(mutated(data, json.loads(raw[8:end]))).encode())
    if data.draw(st.integers(0, 4)) == 0:
        header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    shard.write_bytes(len(header).to_bytes(8, "little") + header + raw[end:])
    if assert_plans_or_finds(shard.parent):
        cli("build", write_yaml(shard.parent.parent, model=shard.parent), "--until", "lower")

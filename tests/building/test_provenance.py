"""Pinning a revision on a STAND-IN for the Hub, and what a manifest says of its origin."""

import hashlib
import json

import modelopt
import onnx
import pytest
from huggingface_hub import constants
from support.mock_hub import COMMIT, REPO, serving_hub

import trtq
from devtools.helpers import build, cli, cli_json, contents, formats
from trtq.checkpoint.hub import Repository

OLDER = "0123abcd" * 5


@pytest.fixture
def hub(fp8_llama, nvfp4_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving_hub(fp8_llama, tmp_path / "hub", monkeypatch) as hub:
        hub.older[OLDER] = nvfp4_llama
        hub.tags |= {"v1.2": OLDER, "refs/pr/3": OLDER}
        yield hub


def provenance(bundle):
    return json.loads((bundle / "manifest.json").read_text())["provenance"]


def origin(bundle):
    return [provenance(bundle)[key] for key in ("hub_id", "revision", "commit")]


@pytest.mark.parametrize("revision", ["v1.2", "refs/pr/3", OLDER])
def test_a_revision_pins_the_plan_and_the_build(hub, nvfp4_llama, tmp_path, monkeypatch, revision):
    assert "nvfp4" in formats(trtq.plan({"model": REPO, "revision": revision})).values()
    assert "nvfp4" not in formats(trtq.plan(REPO)).values()
    bundle = build(REPO, tmp_path / "bundle", "lower", revision=revision)
    assert origin(bundle) == [REPO, revision, OLDER]
    shard = "model.safetensors"
    assert (bundle / "checkpoint" / shard).read_bytes() == (nvfp4_llama / shard).read_bytes()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert origin(build(REPO, tmp_path / "offline", "lower", revision=revision))[2] == OLDER


def test_a_new_commit_with_the_same_files_is_recorded(hub, tmp_path):
    assert origin(build(REPO, tmp_path / "bundle", "lower")) == [REPO, None, COMMIT]
    hub.older[OLDER], hub.tags["main"] = hub.folder, OLDER
    assert origin(build(REPO, tmp_path / "bundle", "lower")) == [REPO, None, OLDER]


@pytest.mark.parametrize("command", ["plan", "build"])
def test_a_revision_that_is_unknown_or_of_a_folder_is_refused(hub, fp8_llama, command):
    unknown = cli_json(command, REPO, "--set", "revision=v9", status=1)["error"]
    assert f"{REPO} has no revision 'v9'" in unknown
    assert "is a local path" in cli(command, fp8_llama, "--set", "revision=v1", status=1).stderr


def test_a_rebuild_in_place_keeps_the_origin(hub, tmp_path):
    bundle = build(REPO, tmp_path / "bundle", "lower", revision="v1.2")
    before = provenance(bundle)
    hub.requests.clear()
    cli("build", bundle, "--until", "lower", "--set", "limits.max_seq_len=64")
    assert provenance(bundle) == before
    assert not hub.requests


def test_a_local_checkpoint_has_its_declared_format_and_the_builders_version(fp8_bundle):
    found = provenance(fp8_bundle)
    assert origin(fp8_bundle) == [None] * 3
    assert found["quantization"].items() >= {"dialect": "modelopt", "format": "fp8"}.items()
    version = cli_json("inspect", fp8_bundle)["target"]["version"]
    expected = {"trtq": trtq.__version__, "onnx": onnx.__version__, "tensorrt-rtx": version}
    assert found["tools"].items() >= expected.items()


def test_quantizing_is_recorded_without_a_path_and_outlives_a_rebuild(
    plain_llama, tmp_path, modelopt_in_this_process
):
    (text := tmp_path / "prompts.txt").write_text("One sample.\nAnd another.\n")
    section = {"calibration": text, "exclude": ["*.down_proj"]}
    bundle = build(plain_llama, tmp_path / "bundle", "lower", quantize=section)
    before = provenance(bundle)
    expected = {
        "format": "fp8",
        "kv_cache": "auto",
        "exclude": ["*.down_proj"],
        "calibration_sha256": hashlib.sha256(text.read_bytes()).hexdigest(),
    }
    assert before["quantization"].items() >= expected.items()
    assert before["tools"]["nvidia-modelopt"] == modelopt.__version__
    assert not any(str(tmp_path).encode() in data for data in contents(bundle).values())
    cli("build", bundle, "--until", "lower", "--set", "limits.max_seq_len=64")
    assert provenance(bundle) == before


SIDE_FILES = {
    "adapter-unmerged": {"adapter_config.json": "{}", "adapter_model.safetensors": ""},
    "file-untrusted": {"rotation.safetensors": ""},
    "file-ignored": {"kv_scales.safetensors": ""},
    "text-unavailable": {"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"},
}


@pytest.mark.parametrize("code", SIDE_FILES)
def test_a_hub_model_has_the_findings_of_its_download(hub, copy_of, code):
    hub.folder = copy_of(hub.folder)
    for name, text in SIDE_FILES[code].items():
        (hub.folder / name).write_text(text)
    expected = trtq.plan(hub.folder)["findings"]
    assert code in [finding["code"] for finding in expected]
    from_headers = trtq.plan(REPO)["findings"]
    assert [found for found in from_headers if found["code"] != "scales-unchecked"] == expected
    Repository(REPO).download()
    assert trtq.plan(REPO)["findings"] == expected
    if code == "adapter-unmerged":
        assert "PEFT adapter" in cli("build", REPO, "--until", "plan", status=1).stderr

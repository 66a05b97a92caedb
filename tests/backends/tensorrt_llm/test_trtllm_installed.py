"""Which version of a backend counts as installed. Every installation here is a STAND-IN."""

import os
import subprocess

import pytest
from support.trtllm_environment import stand_in_environment

import trtq
from devtools.helpers import cli, cli_json, write_yaml
from trtq.backends.registry import choose_target
from trtq.backends.tensorrt_llm.backend import TensorRtLlm
from trtq.config import TargetSection
from trtq.core import gpus

pytestmark = pytest.mark.filterwarnings("ignore:arithmetic-changed")
TARGET = {"gpu": "h100", "backend": "tensorrt-llm"}
PIP = "#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''"
UV = "#!/bin/sh\n'''exec' \"$(dirname -- \"$(realpath -- \"$0\")\")\"/'python' \"$0\" \"$@\"\n' '''"


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def install(version, folder="theirs", **options):
        script = stand_in_environment(tmp_path / folder, version, "print('ran')", **options)
        monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
        return script

    return install


@pytest.fixture
def beside_trtq(tmp_path, monkeypatch):
    def install(name, version):
        metadata = tmp_path / "ours" / f"{name}-{version}.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(metadata.parent)
        monkeypatch.setenv("PYTHONPATH", str(metadata.parent))

    return install


def doctor(ability):
    return next(row for row in cli_json("doctor")["abilities"] if row["name"] == ability)


@pytest.mark.parametrize(
    ("header", "folder"),
    [
        pytest.param("#!{python}", "theirs", id="plain"),
        pytest.param("#! {python} -u", "theirs", id="with a flag"),
        pytest.param("#!/usr/bin/env python3", "theirs", id="env"),
        pytest.param("#!/usr/bin/env -S python3 -u", "theirs", id="env with a flag"),
        pytest.param(PIP, "with a space", id="pip's trampoline"),
        pytest.param(UV, "with a space", id="uv's trampoline"),
    ],
)
def test_the_version_is_that_of_the_scripts_own_python(on_path, beside_trtq, header, folder):
    beside_trtq("tensorrt_llm", "1.0.0")
    script = on_path("1.1.0", folder, header=header)
    assert subprocess.check_output([script], text=True) == "ran\n"
    assert TensorRtLlm().installed_version() == "1.1.0"


def test_the_plan_the_build_and_the_doctor_use_that_version(on_path, fp8_llama, tmp_path):
    script = on_path("1.1.0")
    assert trtq.plan({"model": fp8_llama, "target": TARGET})["target"]["version"] == "1.1.0"
    row = doctor("build with tensorrt-llm")
    assert (row["available"], row["detail"]) == (True, f"1.1.0: {script}")
    path = write_yaml(tmp_path, model=fp8_llama, target=TARGET | {"version": "1.2.1"})
    assert "1.2.1, and this machine has 1.1.0" in cli("build", path, status=1).stderr


def test_a_release_without_a_builder_is_found_by_its_server(on_path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    on_path("1.3.0rc23.post1", name="trtllm-serve")
    assert TensorRtLlm().installed_version() == "1.3.0rc23.post1"


def test_a_script_whose_python_lacks_the_package_is_named(on_path, beside_trtq):
    beside_trtq("tensorrt_llm", "1.2.1")
    script = on_path(None)
    row = doctor("build with tensorrt-llm")
    assert not row["available"] and str(script) in row["detail"] and "PATH" in row["detail"]


@pytest.mark.parametrize("header", ["#!/bin/bash", "#!/gone/bin/python3", "\x7fELF\0"])
def test_trtqs_own_python_answers_for_a_script_that_names_none(on_path, beside_trtq, header):
    on_path("1.1.0", header=header)
    beside_trtq("tensorrt_llm", "1.2.0")
    assert TensorRtLlm().installed_version() == "1.2.0"


@pytest.mark.skipif(TensorRtLlm().installed_version() is not None, reason="needs it absent")
def test_without_it_the_advice_is_a_container_or_an_environment_of_its_own():
    detail = doctor("build with tensorrt-llm")["detail"]
    assert "container" in detail and "trtllm-build on PATH" in detail and "pip" not in detail


@pytest.mark.parametrize(
    ("version", "backend"), [("10.16.1.11", "tensorrt-rtx"), ("11.0.0.114", "tensorrt")]
)
def test_auto_passes_over_tensorrt_10(beside_trtq, monkeypatch, version, backend):
    beside_trtq("tensorrt", version)
    monkeypatch.setattr(gpus, "local_gpu", lambda: gpus.CARDS["rtx5090"])
    assert choose_target(TargetSection())[1].backend == backend


def test_tensorrt_10_builds_nothing_where_no_other_backend_can(beside_trtq, monkeypatch):
    beside_trtq("tensorrt", "10.16.1.11")
    monkeypatch.setattr(gpus, "local_gpu", lambda: gpus.CARDS["h100"])
    backend, target = choose_target(TargetSection())
    assert "10.16.1.11 is older than 11.0" in backend.why_no_build(target)

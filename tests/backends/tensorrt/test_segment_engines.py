"""Real engines for segments: what they depend on, and what they are built with."""

import re

import pytest
import torch

from devtools.helpers import build, cli_json, contents, editing_tensors
from trtq.backends.tensorrt.segment_builder import SegmentsJob
from trtq.bundle.store import Bundle
from trtq.util import child


@pytest.mark.parametrize("agree", [True, False], ids=["equal q, k and v scales", "three scales"])
def test_other_weights_and_scales_get_the_same_engines_with_no_builder(
    agree, fp8_llama, fp8_bundle, copy_of, tmp_path, monkeypatch
):
    generator = torch.Generator().manual_seed(1)
    with editing_tensors(other := copy_of(fp8_llama)) as tensors:
        for name, values in tensors.items():
            if name.endswith("weight"):
                tensors[name] = (
                    values.view(torch.uint8).flip(0).view(values.dtype)
                    if values.dim() > 1
                    else values * 1.5
                )
            elif name.endswith("weight_scale"):
                tensors[name] = (
                    torch.tensor(1e-3) + (not agree) * torch.rand((), generator=generator) / 1e3
                )
            else:
                tensors[name] = values * 1.7

    def no_child(children, job, *rest):
        raise AssertionError(f"{type(job).__name__} was run")

    monkeypatch.setattr(child.Children, "run", no_child)
    bundle = build(other, tmp_path / "bundle")
    assert contents(bundle / "engines") == contents(fp8_bundle / "engines")
    assert (bundle / "derived.safetensors").read_bytes() != (
        fp8_bundle / "derived.safetensors"
    ).read_bytes()
    assert cli_json("inspect", bundle)["audit_status"] == "passed"


def test_each_engine_is_listed_once_with_its_uses_and_can_be_captured(fp8_bundle):
    bundle, engines = Bundle.open(fp8_bundle), cli_json("inspect", fp8_bundle)["engines"]
    for phase in ("prefill", "decode"):
        called = [call.target for call in bundle.call_list(phase).calls if call.kind == "engine"]
        listed = {e["segment"]: e["uses"] for e in engines if e["phase"] == phase}
        assert listed == {segment: called.count(segment) for segment in called}
    for report in fp8_bundle.glob("engines/*.layers.txt"):
        kinds = set(re.findall(r"LayerType: (\w+)", report.read_text()))
        assert kinds.isdisjoint({"allocate", "signal", "wait"})


def test_an_engines_bytes_do_not_depend_on_what_its_process_built_before(
    fp8_llama, fp8_bundle, tmp_path, empty_cache, monkeypatch
):
    run = child.Children.run

    def backwards(children, job, *rest):
        if isinstance(job, SegmentsJob):
            job.folders.reverse()
        run(children, job, *rest)

    monkeypatch.setattr(child.Children, "run", backwards)
    again = build(fp8_llama, tmp_path / "bundle")
    for path in fp8_bundle.glob("engines/*.engine"):
        assert (again / "engines" / path.name).read_bytes() == path.read_bytes()


def test_the_modelled_launches_of_built_segments_are_their_reports(
    nvfp4_llama, tmp_path, engines_only
):
    document = cli_json(
        "inspect", build(nvfp4_llama, tmp_path / "bundle"), "--batch", 4, "--context", 255
    )
    step, counted = document["decode_step"], document["call_lists"][1]["kernels"]
    assert step["kernels"] + step["runtime_kernels"] == counted


@pytest.mark.parametrize("name", ["graphs/decode.programs.json", "kernels/*.cubin", "derived.*"])
def test_a_rebuild_makes_a_lost_file_again(name, fp8_bundle, copy_of):
    next((bundle := copy_of(fp8_bundle)).glob(name)).unlink()
    cli_json("build", bundle)
    assert Bundle.open(bundle).damage() is None

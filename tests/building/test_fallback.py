"""A build whose kernels do not work takes the next kind, and says so."""

import pytest

import trtq
from devtools.helpers import build, cli_json, write_yaml
from trtq.backends.tensorrt.backend import TensorRt
from trtq.backends.tensorrt.kernels import CompileJob
from trtq.bundle.store import Bundle
from trtq.core import gpus
from trtq.errors import NoRoomError
from trtq.util import child
from trtq.verify.on_first_use import FirstUseJob

pytestmark = pytest.mark.xdist_group("engine executor")


@pytest.fixture
def instead(monkeypatch):
    """What to do in the place of each kind of child."""
    jobs, in_child = {}, child.Children.run

    def run(children, job, *rest):
        jobs.get(type(job), lambda job: in_child(children, job, *rest))(job)

    monkeypatch.setattr(child.Children, "run", run)
    return jobs


@pytest.fixture
def card(fp8_bundle, portable_bundle, stand_in, instead, monkeypatch):
    """The stand-in, which is in this process only. Those bundles have filled the cache."""
    instead[FirstUseJob] = FirstUseJob.run
    monkeypatch.setattr("trtq.runtime.first_use.check.remembered", lambda *given: None)
    return stand_in


def wrong_attention(kind, inputs):
    if kind == "PagedAttention":
        inputs["v"] = inputs["v"] * 2


def raising(error):
    def run(job):
        raise error

    return run


def test_a_build_on_the_target_runs_the_first_use_check(card, fp8_llama, tmp_path):
    check = Bundle.open(build(fp8_llama, tmp_path / "bundle")).manifest.verification
    assert check.status == "passed" and check.detail.startswith("on a stand-in, 6 kernels and")


def test_a_wrong_kernel_gives_way_to_portable_bodies(card, fp8_llama, tmp_path):
    card.spoil = wrong_attention
    built = cli_json("build", write_yaml(tmp_path, model=fp8_llama))
    assert (built["target"]["kernels"], built["verification"]["status"]) == ("portable", "passed")
    (finding,) = (finding for finding in built["findings"] if finding["severity"] == "warning")
    assert finding["code"] == "kernels-fallback" and "PagedAttention" in finding["message"]
    assert [stage["name"] for stage in built["stages"]].count("build") == 1


def test_kernels_that_were_asked_for_by_name_do_not(card, fp8_llama, tmp_path):
    card.spoil = wrong_attention
    with pytest.raises(trtq.TrtqError, match=r"PagedAttention.*target\.kernels=portable"):
        build(fp8_llama, tmp_path / "bundle", target={"gpu": "sm_120", "kernels": "segments"})
    assert not (tmp_path / "bundle").exists()


def test_a_busy_card_is_no_reason_to_fall_back(card, fp8_llama, tmp_path):
    card.free = 1000
    manifest = Bundle.open(build(fp8_llama, tmp_path / "bundle")).manifest
    assert (manifest.target.kernels, manifest.verification.status) == ("segments", "not run")
    assert "are free" in manifest.verification.detail


def test_kernels_that_do_not_compile_give_way_unless_memory_is_short(
    instead, fp8_llama, tmp_path, empty_cache
):
    instead[CompileJob] = raising(NoRoomError("it was killed"))
    with pytest.raises(NoRoomError):
        build(fp8_llama, tmp_path / "bundle", "compile")
    instead[CompileJob] = raising(trtq.TrtqError("attend does not compile"))
    with pytest.warns(UserWarning, match="kernels-fallback.*attend does not compile"):
        assert not Bundle.open(build(fp8_llama, tmp_path / "bundle", "compile")).has_segments


def test_plugins_that_the_builder_refuses_give_way_to_segments(
    fp8_bundle, fp8_llama, tmp_path, monkeypatch
):
    """TensorRT-RTX's builder is a STAND-IN for TensorRT's here. It really does refuse plugins."""
    version = Bundle.open(fp8_bundle).manifest.target.version
    changed = {"module": "tensorrt_rtx", "times_kernels": False, "oldest": (1, 0)}
    for name, value in (changed | {"installed_version": lambda backend: version}).items():
        monkeypatch.setattr(TensorRt, name, value)
    with pytest.warns(UserWarning, match="`kernels: segments`, because `plugins` failed"):
        folder = build(
            fp8_llama, tmp_path / "bundle", target={"gpu": "sm_120", "backend": "tensorrt"}
        )
    bundle = Bundle.open(folder)
    assert bundle.has_segments and bundle.audit_status == "passed"


def test_the_real_child_opens_the_new_bundle_and_finds_no_gpu(
    fp8_bundle, fp8_llama, tmp_path, monkeypatch
):
    if gpus.local_gpu():
        pytest.skip("this machine has a GPU")
    monkeypatch.setattr(gpus, "local_gpu", lambda: gpus.Gpu("a stand-in", 120, 10**10))
    check = Bundle.open(build(fp8_llama, tmp_path / "bundle")).manifest.verification
    assert (check.status, check.detail) == ("not run", "this machine has no NVIDIA GPU")


def test_tensorrt_rtx_refuses_plugins_by_name(fp8_llama):
    target = {"gpu": "sm_120", "kernels": "plugins"}
    assert trtq.plan({"model": fp8_llama, "target": target})["target"]["backend"] == "tensorrt"
    with pytest.raises(
        trtq.TrtqError, match=r"takes no plugins\. Set target\.kernels to segments or"
    ):
        trtq.plan({"model": fp8_llama, "target": target | {"backend": "tensorrt-rtx"}})

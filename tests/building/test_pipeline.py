"""The stages, their cache, and what a failed build leaves behind."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import trtq
from devtools.helpers import (
    PATIENCE,
    build,
    child_of,
    cli,
    cli_json,
    contents,
    editing_json,
    editing_tensors,
    has_ended,
    started,
    wait_until,
    write_yaml,
)
from trtq.building import package
from trtq.core.gpus import local_gpu
from trtq.util import files

BUILDER = "trtq.backends.tensorrt.segment_builder"


def statuses(config, *options):
    return {
        stage["name"]: stage["status"] for stage in cli_json("build", config, *options)["stages"]
    }


@pytest.fixture
def previous(fp8_llama, tmp_path, empty_cache):
    """A build YAML whose output is a bundle already, and a check that it is all that is there."""
    bundle = build(fp8_llama, tmp_path / "models" / "bundle", "compile")
    before = contents(bundle.parent)

    def assert_intact(*beside):
        """`beside` is an empty file, and then empty folders."""
        assert contents(bundle.parent) == before | dict.fromkeys(beside[:1], b"")
        assert {path.name for path in bundle.parent.iterdir()} == {"bundle", *beside}

    return write_yaml(tmp_path, model=fp8_llama, output=bundle), assert_intact


def test_an_unchanged_rebuild_reuses_every_stage(fp8_llama, tmp_path):
    config = write_yaml(tmp_path, model=fp8_llama)
    statuses(config)
    manifest = (tmp_path / "bundle" / "manifest.json").stat()
    again = statuses(config)
    assert [again[stage] for stage in ("plan", "lower", "build", "package")] == ["reused"] * 4
    assert "done" not in again.values()
    assert (tmp_path / "bundle" / "manifest.json").stat().st_mtime_ns == manifest.st_mtime_ns


def test_a_new_export_or_setting_is_never_served_from_the_cache(fp8_llama, copy_of, tmp_path):
    folder = copy_of(fp8_llama)
    config = write_yaml(tmp_path, model=folder)
    statuses(config, "--until", "lower")
    before = trtq.load(tmp_path / "bundle", "reference").logits([5, 6])
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"] *= 2
    assert statuses(config, "--until", "lower")["lower"] == "done"
    np.testing.assert_allclose(
        trtq.load(tmp_path / "bundle", "reference").logits([5, 6]), before * 2
    )
    assert (
        statuses(config, "--until", "lower", "--set", "precision.dtype=float16")["lower"] == "done"
    )


def test_a_damaged_bundle_or_cache_entry_is_made_again(fp8_llama, tmp_path, empty_cache):
    config = write_yaml(tmp_path, model=fp8_llama)
    statuses(config, "--until", "lower")
    (tmp_path / "bundle" / "graphs" / "decode.onnx").unlink()
    next(empty_cache.glob("lower/*/decode.onnx")).write_bytes(b"")
    again = statuses(config, "--until", "lower")
    assert (again["plan"], again["lower"], again["package"]) == ("reused", "done", "done")


def test_until_plan_writes_no_bundle(fp8_llama, tmp_path):
    assert list(statuses(write_yaml(tmp_path, model=fp8_llama), "--until", "plan")) == [
        "fetch",
        "quantize",
        "plan",
    ]
    assert not (tmp_path / "bundle").exists()


def test_a_moved_bundle_runs_and_is_finished_without_its_checkpoint(fp8_llama, copy_of, tmp_path):
    source = copy_of(fp8_llama)
    bundle = build(source, tmp_path / "bundle", "compile")
    expected = trtq.load(bundle, "reference").logits([5, 6, 7])
    assert not any(str(tmp_path).encode() in data for data in contents(bundle).values())
    shutil.rmtree(source)
    moved = bundle.rename(tmp_path / "a new place")
    np.testing.assert_array_equal(trtq.load(moved, "reference").logits([5, 6, 7]), expected)
    document = cli_json("build", moved)
    assert {engine["phase"] for engine in document["engines"]} == {"prefill", "decode"}
    assert document["limits"]["max_seq_len"] == 256


@pytest.mark.skipif(local_gpu() is not None, reason="needs a machine without a GPU")
def test_a_target_that_needs_a_gpu_stops_after_compile_and_says_how_to_finish(fp8_llama, tmp_path):
    config = write_yaml(tmp_path, model=fp8_llama, target={"gpu": "H100"})
    assert f"trtq build {tmp_path / 'bundle'}" in cli("build", config, status=1).stderr
    document = cli_json("inspect", tmp_path / "bundle")
    assert (document["engines"], document["target"]["backend"]) == ([], "tensorrt")
    cli("build", config, "--until", "compile")


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_never_overwritten(fp8_llama, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text('{"format_version": 1}')
    with pytest.raises(trtq.TrtqError, match="not a trtq bundle"):
        build(fp8_llama, tmp_path / "mine")
    with pytest.raises(trtq.TrtqError, match="is a file"):
        build(fp8_llama, tmp_path / "mine" / name / "below")
    assert contents(tmp_path / "mine") == {name: b'{"format_version": 1}'}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_rebuild_keeps_added_files_and_drops_stale_ones(
    fp8_bundle, fp8_llama, copy_of, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda one, other: False)
    bundle = copy_of(fp8_bundle)
    (bundle / "notes.txt").write_text("mine")
    build(fp8_llama, bundle, "lower")
    assert (bundle / "notes.txt").read_text() == "mine"
    assert not (bundle / "engines").exists()
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGSEGV, "crashed with SIGSEGV"), (signal.SIGKILL, "killed")]
)
def test_a_builder_that_dies_leaves_the_previous_bundle(previous, number, message):
    config, assert_intact = previous
    with started("build", config) as process:
        child_of(process, BUILDER).send_signal(number)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert message in errors
    assert "Traceback" not in errors
    assert_intact()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_build_stops_its_builder_and_its_finished_stages_are_reused(
    previous, number, empty_cache
):
    config, assert_intact = previous
    with started("build", config) as process:
        builder = child_of(process, BUILDER)
        # A child asks to die with its parent before it loads the builder.
        wait_until(lambda: any("tensorrt_rtx" in area.path for area in builder.memory_maps()))
        builder.suspend()  # so that it cannot end by itself
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    wait_until(lambda: has_ended(builder))
    assert not list(empty_cache.glob("build/*/layers.txt"))
    # Nothing can clean up after a hard kill, and the next build does.
    assert_intact(*[".bundle.trtq-lock", ".bundle.trtq-copies"] if number == signal.SIGKILL else [])
    assert statuses(config, "--until", "compile")["lower"] == "reused"
    assert_intact()


def test_a_kill_while_packaging_leaves_no_bundle_and_the_next_build_cleans_up(previous, tmp_path):
    config, assert_intact = previous
    script = (
        "import os, sys, trtq, trtq.building.package as p;"
        "p.keep_users_files = lambda *_: os.kill(os.getpid(), 9);"
        "trtq.build({'model': sys.argv[1], 'output': sys.argv[1]}, until='lower')"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "models" / "bundle"]).returncode
        == -9
    )
    assert [path.parent.name for path in tmp_path.glob("models/*/manifest.json")] == ["bundle"]
    statuses(config, "--until", "compile")
    assert_intact()


def test_an_engine_that_cannot_be_written_leaves_the_previous_bundle(previous, empty_cache):
    config, assert_intact = previous
    with started(
        "build", config, prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 10**5,) * 2)
    ) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "File too large" in errors, "Traceback" in errors) == (
        1,
        True,
        False,
    )
    assert_intact()
    assert not list(empty_cache.glob("build/*"))


def test_a_disk_that_fills_while_packaging_leaves_the_previous_bundle(previous, monkeypatch):
    config, assert_intact = previous

    def copy_until_full(source, target, link):
        if target.name == "decode.onnx":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        files.copy_file(source, target, link=link)

    monkeypatch.setattr(package, "copy_file", copy_until_full)
    result = cli("build", config, "--until", "lower", "--set", "limits.max_seq_len=99", status=1)
    assert "No space left on device" in result.stderr
    assert_intact()


def test_a_copy_keeps_its_holes(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        for position in (0, 2**24):
            file.seek(position)
            file.write(b"data")
        file.truncate(2**26)
    files.copy_file(tmp_path / "sparse", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "sparse").read_bytes()
    assert (tmp_path / "copy").stat().st_blocks * 512 < 2**24


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, 100), "has 100 bytes"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"edit"), "has changed"),
    ],
)
@pytest.mark.parametrize("name", ["engines/decode.*.engine", "checkpoint/model.safetensors"])
def test_a_damaged_bundle_is_refused_before_loading(fp8_bundle, copy_of, name, damage, message):
    bundle = copy_of(fp8_bundle)
    damage(path := next(bundle.glob(name)))
    name = path.relative_to(bundle)
    with pytest.raises(trtq.TrtqError, match=f"{name} {message}"):
        trtq.load(bundle, "reference")
    assert cli_json("verify", bundle, status=1)["checks"][0]["status"] == "failed"


def test_a_bundle_from_a_later_release_says_to_upgrade(fp8_bundle, copy_of):
    bundle = copy_of(fp8_bundle)
    with editing_json(bundle / "manifest.json") as manifest:
        assert manifest["format_version"] == 3
        manifest["format_version"] = 4
    assert "Upgrade trtq" in cli("inspect", bundle, status=1).stderr


def test_planning_and_building_never_import_torch(fp8_llama, tmp_path):
    script = (
        "import sys, trtq; trtq.plan(sys.argv[1]); trtq.build(sys.argv[1], until='build');"
        "print({'torch', 'transformers', 'tensorrt_rtx'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_yaml(tmp_path, model=fp8_llama)]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_a_rebuild_in_place_does_not_bless_damaged_weights(fp8_bundle, copy_of):
    folder = copy_of(fp8_bundle)
    assert cli_json("build", folder, "--until", "lower")["model"] == "llama"
    with (folder / "checkpoint" / "model.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(bytes(100))
    assert "has changed since the build" in cli("build", folder, status=1).stderr


@pytest.mark.skipif(local_gpu() is not None, reason="needs a machine without a GPU")
def test_a_build_that_cannot_make_engines_keeps_those_that_are_there(fp8_bundle, copy_of):
    folder = copy_of(fp8_bundle)
    before = contents(folder)
    assert "left as it is" in cli("build", folder, "--set", "target.gpu=h100", status=1).stderr
    assert contents(folder) == before

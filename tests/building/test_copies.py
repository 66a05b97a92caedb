"""Nothing that is done to a checkpoint or to one bundle loses the weights of another."""

import os
import shutil
from types import SimpleNamespace

import pytest
from support.edits import SHARD, edit_between_samples, pad

import trtq
from devtools.helpers import build, cli, contents, editing_json
from trtq.bundle.store import Bundle
from trtq.util import digests, files

CONVERTS = {"precision": {"overrides": {"lm_head": "fp8"}}}  # gives a shard of the cache's own
DEFAULT = ("--until", "lower", "--set", "target.gpu=sm_120")


@pytest.fixture(autouse=True)
def _no_reflinks(monkeypatch):
    monkeypatch.setattr(files, "_FICLONE", 0)


@pytest.fixture
def checkpoint(fp8_llama, copy_of):
    return pad(copy_of(fp8_llama, "run1/final"))


def is_whole(bundle):
    return Bundle.open(bundle).damage(depth="every byte") is None


def overwrite_all(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(b"as cp does it")


@pytest.mark.filterwarnings("ignore:arithmetic-changed")
@pytest.mark.parametrize("backend", ["tensorrt-rtx", "tensorrt-llm"])
def test_overwriting_one_folder_changes_no_other(checkpoint, tmp_path, empty_cache, backend):
    settings = {"target": {"gpu": "sm_120", "backend": backend}}
    settings |= CONVERTS if backend == "tensorrt-rtx" else {}
    original = contents(checkpoint)
    one, two = (build(checkpoint, tmp_path / name, "lower", **settings) for name in "ab")
    three = build(two, tmp_path / "c", "lower", **settings)
    overwrite_all(one)
    assert contents(checkpoint) == original
    overwrite_all(checkpoint)
    assert is_whole(two)
    overwrite_all(two)
    assert is_whole(three)
    assert not list(tmp_path.glob(".*"))


def test_links_are_made_on_request_and_a_rebuild_can_undo_them(checkpoint, tmp_path):
    (checkpoint / SHARD).chmod(0o644)
    bundle = build(checkpoint, tmp_path / "bundle", "lower", weights="link")
    trtq.build(bundle, until="lower")
    assert (bundle / "checkpoint" / SHARD).samefile(checkpoint / SHARD)
    cli("build", bundle, "--until", "lower", "--set", "weights=copy")
    overwrite_all(checkpoint)
    assert is_whole(bundle)


def test_a_checkpoint_inside_the_caches_folder_is_still_the_users(fp8_llama, copy_of, empty_cache):
    checkpoint = copy_of(fp8_llama, "cache/models/mine")
    build(checkpoint, empty_cache / "bundle", "lower")
    assert (checkpoint / SHARD).stat().st_nlink == 1


def test_a_copy_has_the_same_bytes_and_holes(tmp_path):
    with (source := tmp_path / "sparse").open("wb") as file:
        for position in (3, 2**15, 2**18 - 2, 2**23):
            file.seek(position)
            file.write(b"data")
        file.truncate(2**24 + 5)
    copy = tmp_path / digests.copy_with_digest(source, tmp_path)
    os.sync()
    assert copy.read_bytes() == source.read_bytes()
    assert copy.name == digests.fresh_digest_of(source)
    assert copy.stat().st_blocks <= source.stat().st_blocks


def test_a_full_disk_is_found_before_the_copy_and_does_not_stop_a_rebuild(
    checkpoint, tmp_path, monkeypatch
):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**22))
    assert is_whole(build(checkpoint, bundle, "lower", limits={"max_seq_len": 64}))
    with pytest.raises(trtq.TrtqError, match="`weights: link` needs no room"):
        build(checkpoint, tmp_path / "second", "lower")


@pytest.mark.parametrize("knows_source", [True, False], ids=["new", "of an earlier release"])
def test_a_default_output_is_replaced_only_from_its_own_source_or_with_its_own_weights(
    checkpoint, copy_of, tmp_path, monkeypatch, knows_source
):
    monkeypatch.chdir(tmp_path)
    bundle = tmp_path / "models" / "final"
    cli("build", checkpoint, *DEFAULT)
    if not knows_source:
        with editing_json(bundle / "manifest.json") as manifest:
            del manifest["source"]
    before, other = contents(bundle), copy_of(checkpoint, "run2/final")
    edit_between_samples(other / SHARD)  # a fine-tune that only the whole digest tells apart
    assert "Set `output` to a new folder" in cli("build", other, *DEFAULT, status=1).stderr
    assert contents(bundle) == before

    moved = checkpoint.parent.rename(tmp_path / "moved") / "final"
    cli("build", moved, *DEFAULT)
    edit_between_samples(moved / SHARD)  # its next export
    cli("build", moved, *DEFAULT)
    assert (bundle / "checkpoint" / SHARD).read_bytes() == (moved / SHARD).read_bytes()
    cli("build", bundle, *DEFAULT)
    cli("build", other, *DEFAULT, "--set", f"output={bundle}")


def test_no_bundle_is_replaced_from_an_older_copy_of_itself(
    checkpoint, copy_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cli("build", checkpoint, *DEFAULT)
    archived = copy_of(tmp_path / "models" / "final", "archive/final")
    edit_between_samples(checkpoint / SHARD)
    cli("build", checkpoint, *DEFAULT)
    with pytest.raises(trtq.TrtqError, match="is the default output"):
        trtq.build({"model": archived, "target": {"gpu": "sm_120"}}, until="lower")


def test_a_bundle_is_not_quantized_in_place(plain_llama, tmp_path):
    bundle = build(plain_llama, tmp_path / "bundle", "lower")
    refused = cli("build", bundle, "--set", "quantize.format=fp8", status=1)
    assert "original weights" in " ".join(refused.stderr.split())

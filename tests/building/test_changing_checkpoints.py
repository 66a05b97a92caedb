"""A bundle's scales, engines and weights come from the same bytes, or there is no bundle."""

import hashlib
import os
import shutil
import struct

import numpy as np
import pytest
from support.edits import SHARD, edit_between_samples, offset_of, overwrite, pad

import trtq
from devtools.helpers import build, cli, cli_json, contents, editing_json, write_yaml
from trtq.building import lower, package, pipeline, reading
from trtq.bundle.store import Bundle
from trtq.util import digests, files
from trtq.verify.files import check_files

SCALE = "model.layers.1.mlp.down_proj.weight_scale"


@pytest.fixture(autouse=True)
def _hard_links(monkeypatch):
    monkeypatch.setattr(files, "_FICLONE", 0)


@pytest.fixture
def checkpoint(fp8_llama, copy_of):
    folder = pad(copy_of(fp8_llama))
    (folder / SHARD).chmod(0o644)  # or `weights: link` would copy it
    return folder


@pytest.fixture
def shards_read(monkeypatch):
    """The size of each shard that is read in full, to hash it or to copy it."""
    sizes, read, sendfile = [], digests.full_digest, os.sendfile

    def noting(descriptor, copy=None):
        if (size := os.fstat(descriptor).st_size) > 2**23:
            sizes.append(size)
        return read(descriptor, copy)

    def sending(target, source, offset, count):
        if (size := os.fstat(source).st_size) > 2**23 and not offset:
            sizes.append(size)
        return sendfile(target, source, offset, count)

    monkeypatch.setattr(digests, "full_digest", noting)
    monkeypatch.setattr(os, "sendfile", sending)
    return sizes


def logits(bundle):
    return trtq.load(bundle, "reference").logits([5, 6, 7])


def change_scale(shard, **options):
    overwrite(shard, offset_of(shard, SCALE), struct.pack("<f", 0.5), **options)


def rename_over(folder):
    shutil.copy2(folder / SHARD, folder / "new")
    change_scale(folder / "new")
    (folder / "new").rename(folder / SHARD)


def swap_and_restore(folder):
    overwrite(folder / SHARD, 0, (folder / SHARD).read_bytes()[:1])  # waits for the clock to tick
    (folder / SHARD).rename(folder / "away")
    (folder / "away").rename(folder / SHARD)


def change_config(folder):
    with editing_json(folder / "config.json") as config:
        config["rms_norm_eps"] = 0.5


CHANGES = {
    "renamed over": rename_over,
    "edited with its mtime kept": lambda folder: edit_between_samples(folder / SHARD),
    "truncated": lambda folder: os.truncate(folder / SHARD, 10**4),
    "removed": lambda folder: (folder / SHARD).unlink(),
    "swapped and restored": swap_and_restore,
    "config": change_config,
    "new config": lambda folder: (folder / "quant_config.json").write_text("{}"),
}
MOMENTS = {
    "lowering": (lower, "lower"),
    "packaging": (pipeline, "package_stage"),
    "reporting": (package, "render"),
}


def before(monkeypatch, module, name, action):
    """Run `action` when that function is next called."""
    original = getattr(module, name)

    def once(*arguments):
        monkeypatch.setattr(module, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(module, name, once)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_that_changes_stops_the_build_and_leaves_nothing_of_it(
    checkpoint, fp8_llama, tmp_path, empty_cache, monkeypatch, change, moment
):
    bundle = build(fp8_llama, tmp_path / "bundle", "lower")
    previous, lowered = contents(bundle), set(empty_cache.glob("lower/*"))
    before(monkeypatch, *MOMENTS[moment], lambda: CHANGES[change](checkpoint))
    with pytest.raises(trtq.TrtqError, match=r"\.(safetensors|json) changed during the build"):
        build(checkpoint, bundle, "lower")
    assert contents(bundle) == previous
    if moment == "lowering":
        assert set(empty_cache.glob("lower/*")) == lowered


def test_an_export_that_arrives_while_the_checkpoint_is_first_read_is_built_whole(
    checkpoint, tmp_path, empty_cache, monkeypatch
):
    old = logits(build(checkpoint, tmp_path / "old", "lower"))
    before(monkeypatch, reading.Pin, "settle", lambda: rename_over(checkpoint))
    raced = logits(build(checkpoint, tmp_path / "raced", "lower"))
    monkeypatch.setenv("TRTQ_CACHE", str(tmp_path / "other cache"))
    np.testing.assert_array_equal(raced, logits(build(checkpoint, tmp_path / "calm", "lower")))
    assert np.abs(raced - old).max() > 0.01


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_hard_link_from_another_build_is_no_change(checkpoint, tmp_path, monkeypatch, moment):
    monkeypatch.setenv("TRTQ_CACHE", str(tmp_path / "cache"))
    link = tmp_path / "link"
    before(monkeypatch, *MOMENTS[moment], lambda: link.hardlink_to(checkpoint / SHARD))
    bundle = build(checkpoint, tmp_path / "bundle", "lower", weights="link")
    assert link.samefile(bundle / "checkpoint" / SHARD)


@pytest.mark.filterwarnings("ignore:arithmetic-changed")
@pytest.mark.parametrize("backend", ["tensorrt-rtx", "tensorrt-llm"])
def test_an_edit_that_keeps_size_and_mtime_is_never_served_from_the_cache(
    checkpoint, tmp_path, backend
):
    config = write_yaml(tmp_path, model=checkpoint, target={"gpu": "sm_120", "backend": backend})
    cli("build", config, "--until", "lower")
    edit_between_samples(checkpoint / SHARD)
    stages = cli_json("build", config, "--until", "lower")["stages"]
    assert "reused" not in [stage["status"] for stage in stages]
    assert Bundle.open(tmp_path / "bundle").damage(depth="every byte") is None


def test_an_edit_through_a_bundles_link_never_comes_back_from_the_cache(
    checkpoint, tmp_path, empty_cache
):
    settings = {"precision": {"overrides": {"lm_head": "fp8"}}}
    shard = build(checkpoint, tmp_path / "bundle", "lower", **settings) / "converted.safetensors"
    right = shard.read_bytes()
    assert shard.samefile(next(empty_cache.glob("lower/*/converted.safetensors")))
    overwrite(shard, len(right) - 4, b"edit")
    build(checkpoint, tmp_path / "bundle", "lower", **settings)
    assert shard.read_bytes() == right


@pytest.mark.filterwarnings("ignore:arithmetic-changed")
@pytest.mark.parametrize("linked", [False, True])
def test_a_containers_engines_stay_only_while_the_weights_do(checkpoint, tmp_path, linked):
    target = {"gpu": "sm_120", "backend": "tensorrt-llm", "version": "1.2.1"}
    export = build(checkpoint, tmp_path / "bundle", "lower", target=target) / "tensorrt_llm"
    engines = tmp_path / "engines" if linked else export / "engines"
    engines.mkdir()
    (engines / "rank0.engine").write_text("of the old weights")
    if linked:
        (export / "engines").symlink_to(engines)
    build(checkpoint, export.parent, "lower", target=target, audit="warn")
    assert (export / "engines" / "rank0.engine").exists()
    overwrite(checkpoint / SHARD, offset_of(checkpoint / SHARD, "model.norm.weight"), bytes(4))
    build(checkpoint, export.parent, "lower", target=target)
    assert not (export / "engines" / "rank0.engine").exists()


@pytest.mark.parametrize(("weights", "reads"), [("link", 1), ("copy", 2)])
def test_a_shard_is_read_once_for_a_bundle_however_often_it_is_built_or_loaded(
    checkpoint, tmp_path, shards_read, weights, reads
):
    for length in (64, 64, 128, 128):
        limits = {"max_seq_len": length}
        bundle = build(checkpoint, tmp_path / "bundle", "lower", limits=limits, weights=weights)
    trtq.build(bundle, until="lower")
    trtq.load(bundle, "reference")
    assert len(shards_read) == 1
    build(checkpoint, tmp_path / "second", "lower", weights=weights)
    assert len(shards_read) == reads


def test_a_plans_error_comes_before_any_shard_is_read(checkpoint, tmp_path, shards_read):
    with editing_json(checkpoint / "config.json") as config:
        config["num_hidden_layers"] += 1
    with pytest.raises(trtq.TrtqError, match=r"layers\.2"):
        build(checkpoint, tmp_path / "bundle")
    assert shards_read == []


def test_an_adapter_that_appears_is_noticed_by_a_rebuild(checkpoint, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (checkpoint / name).write_text("{}")
    with pytest.raises(trtq.TrtqError, match="PEFT adapter"):
        build(checkpoint, bundle, "lower")


def files_check(bundle):
    return check_files(Bundle.open(bundle))


def test_damage_between_the_samples_fails_loading_verify_and_a_rebuild(checkpoint, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    assert files_check(bundle).detail.endswith("in every byte")
    edit_between_samples(bundle / "checkpoint" / SHARD)
    assert Bundle.open(bundle).damage(depth="samples") is None
    with pytest.raises(trtq.TrtqError, match="has changed since the build"):
        trtq.load(bundle, "reference")
    assert "has changed since the build" in cli("serve", bundle, status=1).stderr
    check = cli_json("verify", bundle, status=1)["checks"][0]
    assert check["detail"] == f"checkpoint/{SHARD} has changed since the build"
    assert "has changed since the build" in cli("build", bundle, status=1).stderr


def test_a_rebuild_mends_a_copy_that_is_damaged_between_the_samples(checkpoint, tmp_path):
    bundle = tmp_path / "bundle"
    edit_between_samples(build(checkpoint, bundle, "lower") / "checkpoint" / SHARD)
    build(checkpoint, bundle, "lower")
    assert (bundle / "checkpoint" / SHARD).read_bytes() == (checkpoint / SHARD).read_bytes()


def test_verify_reads_the_shards_whatever_the_cache_remembers(checkpoint, tmp_path, shards_read):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    shards_read.clear()
    assert (files_check(bundle).status, len(shards_read)) == ("passed", 1)


def test_verify_says_when_a_bundle_has_only_samples(checkpoint, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    with editing_json(bundle / "manifest.json") as manifest:
        for file in manifest["files"].values():
            del file["full_digest"]
    check = files_check(bundle)
    assert (check.status, "only samples" in check.detail) == ("passed", True)


def test_a_full_digest_reads_no_hole_and_is_that_of_the_zeros_there(tmp_path, monkeypatch):
    block, size = 2**18, 2**24 + 5
    data = bytearray(size)
    with (tmp_path / "sparse").open("wb") as file:
        for position in (3, 9 * block - 2, size - 4):
            data[position : position + 4] = b"data"
            file.seek(position)
            file.write(b"data")
    (tmp_path / "dense").write_bytes(data)
    expected = hashlib.sha256(struct.pack("<Q", size))
    for index in (0, 8, 9, 64):
        part = hashlib.sha256(data[index * block : (index + 1) * block])
        expected.update(struct.pack("<Q", index) + part.digest())
    offsets, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: offsets.append(given[2]) or pread(*given))
    for name in ("dense", "sparse"):
        offsets.clear()
        assert digests.full_digests([tmp_path / name]) == [expected.hexdigest()]
    assert len(offsets) < 32


@pytest.mark.parametrize(
    "change",
    [edit_between_samples, lambda shard: os.truncate(shard, 0)],
    ids=["overwritten", "truncated"],
)
def test_a_loaded_bundle_stops_when_the_source_of_its_link_changes(checkpoint, tmp_path, change):
    model = trtq.load(build(checkpoint, tmp_path / "bundle", "lower", weights="link"), "reference")
    change(checkpoint / SHARD)
    with pytest.raises(trtq.TrtqError, match=f"{SHARD} changed while it was in use"):
        model.logits([5, 6, 7])


def test_open_weights_outlive_a_rebuild_and_a_new_export(checkpoint, tmp_path):
    opened = Bundle.open(build(checkpoint, tmp_path / "bundle", "lower"))
    tensors = opened.tensors()
    scale = tensors.array(SCALE).item()
    build(checkpoint, opened.folder, "lower", limits={"max_seq_len": 64})
    assert tensors.array(SCALE).item() == scale
    rename_over(checkpoint)
    build(checkpoint, opened.folder, "lower")
    assert tensors.array(SCALE).item() == scale != 0.5
    with pytest.raises(trtq.TrtqError, match="has changed since the build"):
        opened.tensors()  # the manifest that was read is of the bundle that has gone

"""A server may run as another user, so a bundle is as readable as the umask allows."""

import os
import stat

import pytest
from support.helpers import build, cli_json

from trtq.util import files

SHARD = "model.safetensors"


@pytest.fixture(autouse=True)
def _usual_umask_and_no_reflinks(monkeypatch):
    monkeypatch.setattr(
        files, "_FICLONE", 0
    )  # a reflink has a mode of its own, and hides the fault
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(bundle):
    return {mode(path) for path in (bundle, *bundle.rglob("*"))}


@pytest.fixture
def checkpoint(fp8_llama, copy_of):
    return copy_of(fp8_llama)


def test_a_readable_shard_is_linked(checkpoint, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    assert (bundle / "checkpoint" / SHARD).samefile(checkpoint / SHARD)


@pytest.mark.filterwarnings("ignore:arithmetic-changed")
@pytest.mark.parametrize("backend", ["tensorrt-rtx", "tensorrt-llm"])
def test_a_private_shard_is_copied_and_left_private(checkpoint, tmp_path, backend):
    (checkpoint / SHARD).chmod(0o600)
    target = {"gpu": "sm_120", "backend": backend}
    assert modes(build(checkpoint, tmp_path / "bundle", "lower", target=target)) == {0o644, 0o755}
    assert mode(checkpoint / SHARD) == 0o600


def test_a_strict_umask_is_kept_and_a_later_build_follows_its_own(
    checkpoint, tmp_path, empty_cache
):
    (checkpoint / SHARD).chmod(0o600)
    settings = {"precision": {"overrides": {"lm_head": "fp8"}}}  # a shard of the cache's own
    os.umask(0o077)
    assert modes(build(checkpoint, tmp_path / "bundle", "lower", **settings)) == {0o600, 0o700}
    os.umask(0o022)
    bundle = build(checkpoint, tmp_path / "bundle", "lower", **settings)
    assert {mode(path) for path in bundle.rglob("*")} == {0o644, 0o755}
    assert mode(bundle) == 0o700  # the folder keeps its mode, and so the bundle stays private


@pytest.mark.parametrize(("folder", "file"), [(0o755, 0o644), (0o750, 0o640)])
def test_the_files_are_as_readable_as_their_folder(checkpoint, tmp_path, folder, file):
    (checkpoint / SHARD).chmod(0o600)
    os.umask(0o077)
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    bundle.chmod(folder)
    assert modes(build(checkpoint, bundle, "lower")) == {folder, file}
    assert mode(checkpoint / SHARD) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a folder away")
def test_a_folder_keeps_its_owner_and_its_group_can_read_the_files(checkpoint, tmp_path):
    (checkpoint / SHARD).chmod(0o640)
    os.umask(0o027)
    (bundle := tmp_path / "bundle").mkdir()
    os.chown(bundle, 10001, 10002)
    build(checkpoint, bundle, "lower")
    assert (bundle.stat().st_uid, modes(bundle)) == (10001, {0o750, 0o640})
    assert {path.stat().st_gid for path in (bundle, *bundle.rglob("*"))} == {10002}
    assert (checkpoint / SHARD).stat().st_gid == os.getegid()


def test_a_quantized_shard_is_readable_even_from_an_old_cache(
    plain_llama, tmp_path, empty_cache, modelopt_in_this_process
):
    first = build(plain_llama, tmp_path / "first", "lower", quantize={})
    (cached,) = empty_cache.glob(f"quantize/*/{SHARD}")
    assert modes(first) == {0o644, 0o755}
    assert (first / "checkpoint" / SHARD).samefile(cached)
    cached.chmod(0o600)
    assert modes(build(plain_llama, tmp_path / "second", "lower", quantize={})) == {0o644, 0o755}


def test_a_rebuild_in_place_mends_a_private_shard_and_no_file_of_the_users(checkpoint, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "lower")
    cli_json("build", bundle, "--until", "lower")
    (checkpoint / SHARD).chmod(0o600)  # and with it the bundle's link
    (bundle / "notes.txt").touch(0o600)
    assert cli_json("build", bundle, "--until", "lower")["stages"][-1]["status"] == "done"
    assert mode(bundle / "checkpoint" / SHARD) == 0o644
    assert mode(checkpoint / SHARD) == mode(bundle / "notes.txt") == 0o600

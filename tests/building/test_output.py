"""The output folder: other builds of it, the user's files in it, and mounts."""

import itertools
import os
import shlex
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import trtq
from devtools.helpers import PATIENCE, build, cli, cli_json, contents, wait_until, write_yaml
from trtq.building import output, package, pipeline
from trtq.building.sources import read_build_source
from trtq.bundle.store import Bundle
from trtq.util.progress import Progress, silent

OTHER = {"limits": {"max_seq_len": 64}}


def assert_whole(bundle):
    assert Bundle.open(bundle).damage(depth="every byte") is None
    assert not [*bundle.glob(".trtq-*"), *bundle.parent.glob(".*.trtq-*")]


@pytest.fixture(params=["swapped", "mount point"])
def bundle(request, fp8_llama, tmp_path, monkeypatch):
    folder = tmp_path / "models" / "bundle"
    if request.param == "mount point":
        folder.mkdir(parents=True)
        monkeypatch.setattr(output, "_mount_points", lambda: [folder])
    return build(fp8_llama, folder, "lower")


class Watcher(Progress):
    def __init__(self):
        self.waiting = False

    @contextmanager
    def task(self, description):
        self.waiting |= description == "wait"
        yield silent


def test_a_build_with_another_cache_waits_for_the_output(bundle, fp8_llama, tmp_path, monkeypatch):
    (bundle / "notes.txt").write_text("mine")
    watcher, keep = Watcher(), package.keep_users_files
    config = write_yaml(tmp_path, model=fp8_llama, output=bundle, limits={"max_seq_len": 96})
    second = threading.Thread(
        target=pipeline.run, args=(read_build_source(config, []), "lower", watcher)
    )

    def start_second(old, new):
        monkeypatch.setattr(package, "keep_users_files", keep)
        monkeypatch.setenv("TRTQ_CACHE", str(tmp_path / "other cache"))
        second.start()
        wait_until(lambda: watcher.waiting or not second.is_alive())
        return keep(old, new)

    monkeypatch.setattr(package, "keep_users_files", start_second)
    build(fp8_llama, bundle, "lower", **OTHER)
    second.join(PATIENCE)
    assert watcher.waiting
    assert cli_json("inspect", bundle)["limits"]["max_seq_len"] == 96
    assert (bundle / "notes.txt").read_text() == "mine"
    assert_whole(bundle)


def test_a_rebuild_keeps_folders_modes_links_and_pipes(bundle, fp8_llama):
    for name in ("empty", "graphs/empty", "private"):
        (bundle / name).mkdir()
    (bundle / "private" / "key").write_text("mine")
    (bundle / "private" / "key").chmod(0o400)
    (bundle / "private").chmod(0o700)
    (bundle / "loop").symlink_to("loop")
    (bundle / "graphs" / "up").symlink_to("..")
    os.mkfifo(bundle / "pipe")
    bundle.chmod(0o700)
    names = ("", "empty", "graphs/empty", "private", "private/key", "loop", "graphs/up", "pipe")
    modes = [(bundle / name).lstat().st_mode for name in names]
    build(fp8_llama, bundle, "lower", **OTHER)
    assert [(bundle / name).lstat().st_mode for name in names] == modes
    assert (bundle / "private" / "key").read_text() == "mine"
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o700
    assert_whole(bundle)


def test_a_file_in_the_way_of_the_new_bundle_is_kept_under_another_name(bundle, fp8_llama):
    (bundle / "converted.safetensors").write_text("added")
    for number, length in enumerate((64, 96)):
        (bundle / "checkpoint" / "generation_config.json").write_text(f'{{"edit": {number}}}')
        config = write_yaml(
            bundle.parent,
            model=fp8_llama,
            precision={"overrides": {"lm_head": "fp8"}},
            limits={"max_seq_len": length},
        )
        detail = cli_json("build", config, "--until", "lower")["stages"][-1]["detail"]
    assert detail == "your files are kept as checkpoint/generation_config.json.edited-2"
    assert {name: data for name, data in contents(bundle).items() if ".edited" in name} == {
        "converted.safetensors.edited": b"added",
        "checkpoint/generation_config.json.edited": b'{"edit": 0}',
        "checkpoint/generation_config.json.edited-2": b'{"edit": 1}',
    }
    assert_whole(bundle)


def test_a_folder_that_is_mounted_inside_a_bundle_is_not_emptied(bundle, fp8_llama, monkeypatch):
    (mounted := bundle / "checkpoint" / "data").mkdir()
    (mounted / "notes.txt").write_text("mine")
    before, mounts = contents(bundle), output._mount_points()
    monkeypatch.setattr(output, "_mount_points", lambda: [*mounts, mounted])
    with pytest.raises(trtq.TrtqError, match="data is mounted inside the bundle"):
        build(fp8_llama, bundle, "lower", **OTHER)
    assert contents(bundle) == before


def can_mount():
    command = ["sh", "-c", "unshare --map-root-user --mount mount --bind . ."]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")
def test_an_empty_bind_mount_is_built_and_rebuilt(fp8_llama, tmp_path):
    host, out = tmp_path / "host", tmp_path / "an output"
    (host / "lost+found").mkdir(parents=True)
    out.mkdir()
    script = (
        "import sys, trtq; trtq.build({'model': sys.argv[1], 'output': sys.argv[2]}, until='lower')"
        ";trtq.build({'model': sys.argv[2], 'output': sys.argv[2], 'limits': {'max_seq_len': 64}},"
        "until='lower')"
    )
    steps = (["mount", "--bind", host, out], [sys.executable, "-c", script, fp8_llama, out])
    line = " && ".join(shlex.join(map(str, step)) for step in steps)
    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", line], check=True)
    assert cli_json("inspect", host)["limits"]["max_seq_len"] == 64
    assert (host / "lost+found").is_dir()
    assert_whole(host)


def test_a_kill_at_any_move_inside_a_mount_point_is_mended_by_the_next_build(
    fp8_llama, tmp_path, monkeypatch
):
    (bundle := tmp_path / "bundle").mkdir()
    monkeypatch.setattr(output, "_mount_points", lambda: [bundle])
    build(fp8_llama, bundle, "lower")
    (bundle / "graphs" / "notes.txt").write_text("mine")
    rename, lengths = Path.rename, set()

    class Killed(BaseException):
        pass

    for allowed in itertools.count():
        moves = itertools.count()

        def move(path, target, moves=moves, allowed=allowed):
            if path.is_relative_to(bundle) and next(moves) >= allowed:
                raise Killed  # as does every later one, so nothing is cleaned up
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", move)
            try:
                build(fp8_llama, bundle, "lower", **OTHER)
                break
            except Killed:
                pass
        with output.held(bundle, Progress()):
            lengths.add(Bundle.open(bundle).manifest.config["limits"]["max_seq_len"])
        assert (bundle / "graphs" / "notes.txt").read_text() == "mine"
        assert_whole(bundle)
        build(fp8_llama, bundle, "lower")
    assert lengths == {256, 64}


@pytest.mark.parametrize("key", ["output", "model"])
@pytest.mark.parametrize("below", ["", "below"])
def test_a_loop_of_links_is_a_message(fp8_llama, tmp_path, key, below):
    (tmp_path / "loop").symlink_to("loop")
    config = write_yaml(tmp_path, **{"model": fp8_llama} | {key: tmp_path / "loop" / below})
    message = "is a loop of symbolic links" if key == "output" else "does not exist"
    assert message in cli("build", config, status=1).stderr


def test_a_build_that_fails_leaves_no_folder_and_no_lock(tmp_path):
    with pytest.raises(trtq.TrtqError, match="does not exist"):
        build(tmp_path / "absent", tmp_path / "new" / "models" / "bundle")
    assert list(tmp_path.iterdir()) == []


BREAKS = {
    "missing": lambda folder: (folder / "tokenizer.json").rename(folder / "tekken.json"),
    "LFS pointer": lambda folder: (folder / "tokenizer.json").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "generation_config.json": lambda folder: (folder / "generation_config.json").write_text("{"),
}


@pytest.mark.filterwarnings("ignore:text-unavailable")
@pytest.mark.parametrize("fault", BREAKS)
def test_a_bundle_that_generates_is_not_replaced_by_one_that_cannot(
    fp8_llama, copy_of, tmp_path, fault
):
    bundle, broken = build(fp8_llama, tmp_path / "bundle", "lower"), copy_of(fp8_llama)
    before = contents(bundle)
    BREAKS[fault](broken)
    with pytest.raises(trtq.TrtqError, match=f"could not generate text: .*{fault}"):
        build(broken, bundle, "lower")
    assert contents(bundle) == before
    without_text = build(broken, tmp_path / "logits", "lower")
    (broken / "tokenizer_config.json").write_text("{}")
    build(broken, without_text, "lower")
    assert trtq.load(build(fp8_llama, without_text, "lower"), "reference").generate(
        "a", max_tokens=2
    )

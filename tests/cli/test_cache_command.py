"""`trtq cache`: what it lists, what pruning removes, and above all what it leaves."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from devtools.helpers import build, cli, cli_json, contents
from trtq.building import pipeline
from trtq.util.cache import cached, holding
from trtq.util.cache_entries import prune

KEY, OTHER = "a" * 32, "b" * 32
pytestmark = pytest.mark.usefixtures("empty_cache")

# Says when it is making the entry and when it has it, and each time waits for a line.
USER = """
import sys
from trtq.util.cache import cached
def wait(state):
    print(state, flush=True)
    input()
def make(out):
    (out / "result").write_text("made")
    wait("making")
cached("stage", sys.argv[1], make)
wait("made")
"""


def entry(stage="stage", key=KEY, size=1000):
    def make(out):
        (out / "inner").mkdir()
        (out / "inner" / "result").write_bytes(bytes(size))

    with holding():
        return cached(stage, key, make)[0]


def statuses(document, part="entries"):
    return {(found["stage"], found["key"]): found["status"] for found in document[part]}


@contextmanager
def another_process(key, **environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", USER, key]
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            assert process.stdout.readline() == "making\n"
            yield process
        finally:
            process.kill()


def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(empty_cache):
    assert cli_json("cache", "--prune")["entries"] == []
    assert "0 entries" in cli("cache").stdout
    assert not empty_cache.exists()


def test_entries_of_any_stage_are_listed_with_their_sizes_and_then_pruned(empty_cache):
    folders = [entry("a-new-stage", size=50_000), entry("hand-over", "any key", 7)]
    sizes = [sum(map(len, contents(folder).values())) for folder in folders]
    listed = cli_json("cache")
    assert [(e["path"], e["bytes"]) for e in listed["entries"]] == [
        (str(folder), size) for folder, size in zip(folders, sizes, strict=True)
    ]
    assert listed["bytes"] == cli_json("doctor")["cache"]["bytes"] >= sum(sizes)
    assert re.search(rf"a-new-stage +{KEY} +50\.\d kB .* ready", cli("cache").stdout)

    pruned = cli_json("cache", "--prune")
    assert (pruned["entries"], len(pruned["removed"]), pruned["freed_bytes"]) == ([], 2, sum(sizes))
    assert not any(folder.exists() for folder in folders)


def test_an_age_keeps_what_was_made_or_reused_since():
    old, reused, new = (entry(key=key) for key in ("old", "reused", "new"))
    for folder in (old, reused):
        os.utime(folder / ".seal", (time.time() - 8 * 86_400,) * 2)
    entry(key="reused")
    assert "Removed 0 entries" in cli("cache", "--prune", "--older-than", 9).stdout
    assert "Removed 1 entry" in cli("cache", "--prune", "--older-than", 7).stdout
    assert [folder.exists() for folder in (old, reused, new)] == [False, True, True]
    assert "needs --prune" in cli("cache", "--older-than", 7, status=2).stderr


def test_an_entry_stays_while_another_process_makes_it_or_has_it(empty_cache, tmp_path):
    entry(key=OTHER)
    (tmp_path / "mount").symlink_to(empty_cache)
    with another_process(KEY, TRTQ_CACHE=str(tmp_path / "mount")) as process:
        pruned = cli_json("cache", "--prune")
        assert statuses(pruned) == {("stage", KEY): "in use"}
        assert list(statuses(pruned, "removed")) == [("stage", OTHER)]
        process.stdin.write("\n")
        assert process.stdout.readline() == "made\n"
        assert statuses(cli_json("cache", "--prune")) == {("stage", KEY): "in use"}
        assert (empty_cache / "stage" / KEY / "result").read_text() == "made"
    assert statuses(cli_json("cache", "--prune"), "removed") == {("stage", KEY): "ready"}


def test_what_a_killed_build_left_is_pruned_at_any_age(empty_cache):
    with another_process(KEY):
        pass
    assert statuses(cli_json("cache")) == {("stage", KEY): "abandoned"}
    cli("cache", "--prune", "--older-than", 30)
    assert list((empty_cache / "stage").iterdir()) == []


def test_a_build_keeps_its_finished_stages_and_its_bundle_outlives_them(
    fp8_llama, empty_cache, monkeypatch
):
    during, package = [], pipeline.package_stage

    def prune_and_package(*arguments, **options):
        during.append(cli_json("cache", "--prune"))
        return package(*arguments, **options)

    monkeypatch.setattr(pipeline, "package_stage", prune_and_package)
    overrides = {"overrides": {"*.o_proj": "unquantized"}}  # a file that the bundle may link to
    bundle = build(fp8_llama, empty_cache / "models" / "llama", "lower", precision=overrides)
    assert during[0]["removed"] == []
    assert {"plan", "lower"} <= {stage for stage, _ in statuses(during[0])}

    before, pruned = contents(bundle), cli_json("cache", "--prune")
    assert statuses(pruned, "removed").keys() == statuses(during[0]).keys()
    assert contents(bundle) == before
    cli("inspect", bundle)


def test_a_file_with_another_link_is_not_counted_as_freed(tmp_path):
    (tmp_path / "kept").hardlink_to(entry(size=50_000) / "inner" / "result")
    assert cli_json("cache")["entries"][0]["shared_bytes"] == 50_000
    assert cli_json("cache", "--prune")["freed_bytes"] < 1000
    assert (tmp_path / "kept").read_bytes() == bytes(50_000)


def test_files_that_trtq_did_not_write_stay(empty_cache):
    folder = entry()
    theirs = [
        *("notes.txt", "stage/notes.txt", f"stage/{KEY}/inner/notes.txt", f"stage/{OTHER}/a.txt"),
        *("logs/mine.log", "models/.llama.trtq-previous/manifest.json", "photos/2025/.seal"),
    ]
    for name in theirs:
        (empty_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / name).write_text("mine")
    cli("cache", "--prune")
    assert {(empty_cache / name).read_text() for name in theirs} == {"mine"}
    assert list(contents(folder)) == ["inner/notes.txt"]


@pytest.mark.parametrize("moved", ["stage", f"stage/{KEY}", f"stage/{KEY}/inner"])
def test_no_link_is_followed_out_of_the_cache(empty_cache, tmp_path, moved):
    entry()
    outside = (empty_cache / moved).rename(tmp_path / "outside")
    (empty_cache / moved).symlink_to(outside)
    (empty_cache / "lower").mkdir()
    (empty_cache / "lower" / f".{OTHER}.trtq-partial").symlink_to(outside)
    before = contents(outside)
    cli("cache", "--prune")
    assert contents(outside) == before != {}


def test_a_seal_cannot_name_a_file_outside_its_entry(tmp_path):
    (tmp_path / "mine").write_text("mine")
    names = {"../../../mine": [4, 0], str(tmp_path / "mine"): [4, 0]}
    (entry() / ".seal").write_text(json.dumps(names))
    cli("cache", "--prune")
    assert (tmp_path / "mine").read_text() == "mine"


@settings(max_examples=20)
@given(st.binary(max_size=32).filter(lambda data: data.strip() != b"{}"))
@example(b"[" * 10**5)
@example(b'{"inner/result": 1}')
def test_an_entry_with_a_damaged_seal_is_named_and_left(damage):
    folder = entry()
    (folder / ".seal").write_bytes(damage)
    assert prune() == []
    assert f"{folder} has a damaged seal" in cli("cache").stdout
    assert (folder / "inner" / "result").exists()

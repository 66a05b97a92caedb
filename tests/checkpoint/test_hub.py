"""The real Hub client against a STAND-IN for the Hub that is busy, broken or a terse mirror."""

import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from support.mock_hub import REPO, serving_hub

import trtq
from devtools.helpers import cli, cli_json, editing_tensors, formats
from trtq.checkpoint import hub as hub_module
from trtq.checkpoint.hub import Repository

SHARD = "model.safetensors"
LIST, RANGE = ("list", ""), ("range", SHARD)


@pytest.fixture
def pauses(monkeypatch):
    """The client's pauses between tries, which are recorded and not made."""
    found = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": found.append}))
    return found


@pytest.fixture
def hub(fp8_llama, tmp_path, monkeypatch, pauses):
    monkeypatch.chdir(tmp_path)
    with serving_hub(fp8_llama, tmp_path / "hub", monkeypatch) as hub:
        yield hub


def assert_planned(hub):
    plan = trtq.plan(REPO)
    assert (plan["basis"], formats(plan)) == ("tensors", formats(trtq.plan(hub.folder)))


def test_one_request_reads_a_header_and_no_weights_are_downloaded(hub):
    assert_planned(hub)
    assert {kind: n for (kind, name), n in hub.requests.items() if name == SHARD} == {"range": 1}


def test_a_header_past_the_first_range_takes_one_more_request(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "FIRST_RANGE_BYTES", 100)
    assert_planned(hub)
    assert hub.requests[RANGE] == 2


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("asked", [LIST, RANGE], ids=["list", "range"])
def test_a_busy_hub_is_asked_again(hub, pauses, asked, status):
    hub.faults[asked] = [status, status]
    assert_planned(hub)
    assert (hub.requests[asked], len(pauses)) == (3, 2)


@pytest.mark.parametrize(("status", "advice"), [(429, "in a few minutes"), (503, "again later")])
@pytest.mark.parametrize("asked", [("head", "config.json"), LIST, RANGE], ids=lambda pair: pair[0])
def test_a_hub_that_stays_busy_is_not_called_a_spelling_mistake(hub, asked, status, advice):
    hub.faults[asked] = [status] * 100
    error = cli_json("plan", REPO, status=1)["error"]
    assert f"HTTP {status}" in error
    assert advice in error
    assert "spelling" not in error


def test_an_unknown_model_is_not_asked_for_again(hub, pauses):
    assert "(HTTP 404). Check the spelling" in cli("plan", "org/other", status=1).stderr
    assert not pauses


@pytest.mark.parametrize("lists_sizes", [True, False])
@pytest.mark.parametrize(("habit", "value"), [("ignores_ranges", True), ("range_total", "*")])
def test_a_reply_need_not_give_the_size(hub, habit, value, lists_sizes):
    setattr(hub, habit, value)
    hub.lists_sizes = lists_sizes
    assert_planned(hub)


@pytest.mark.parametrize("size", [0, 1000, 100_000])
def test_a_shard_that_was_cut_short_is_a_finding(hub, copy_of, size):
    hub.folder = copy_of(hub.folder)
    (hub.folder / SHARD).write_bytes((hub.folder / SHARD).read_bytes()[:size])
    assert "shard-truncated" in cli("plan", REPO, status=1).stdout


def test_a_proxys_page_in_place_of_the_list_is_a_message(hub):
    hub.listing = b"<html>Please sign in</html>"
    assert "Check HF_ENDPOINT" in cli("plan", REPO, status=1).stderr


def test_a_hub_id_is_built_and_then_built_offline(hub, tmp_path, monkeypatch):
    options = ("--until", "lower", "--set", "limits.max_seq_len=64")
    document = cli_json("build", REPO, *options)
    assert document["bundle"] == str(tmp_path / "models" / "tiny-1.5B")
    assert (document["stages"][0]["status"], document["limits"]["max_seq_len"]) == ("done", 64)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli_json("build", REPO, *options)["stages"][0]["status"] == "reused"
    assert not hub.requests


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_download_reports_its_megabytes(hub, copy_of, monkeypatch, lists_sizes):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10**6)
    hub.folder, hub.lists_sizes = copy_of(hub.folder), lists_sizes
    with editing_tensors(hub.folder) as tensors:
        tensors["padding"] = tensors["model.norm.weight"].new_zeros(2 * 10**6)
    updates = []
    Repository(REPO).download(lambda *update: updates.append(update))
    total = (hub.folder / SHARD).stat().st_size // 10**6
    assert {done for _, done, of in updates if of == total} >= set(range(1, total + 1))
    assert total >= 4

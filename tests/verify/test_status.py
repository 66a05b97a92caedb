"""The exit status of `trtq verify`, where a check does not run."""

import json

import pytest
import torch

from devtools.helpers import cli, cli_json, editing_json
from trtq.verify import checks, engines, layers

pytestmark = pytest.mark.xdist_group("engine executor")


def test_without_torch_nothing_is_verified(fp8_llama, lowered, monkeypatch):
    monkeypatch.setattr(checks, "installed", lambda module: False)
    result = cli("verify", lowered(fp8_llama).folder, "--json", status=1)
    assert json.loads(result.stdout)["passed"] is False
    assert "`graph` did not run, because torch is not installed; run pip" in result.stderr


def test_transformers_is_not_needed(fp8_llama, lowered, monkeypatch):
    monkeypatch.setattr(layers, "installed", lambda module: False)
    document = cli_json("verify", lowered(fp8_llama).folder)
    assert (document["passed"], document["checks"][-1]["status"]) == (True, "not run")


def test_a_stored_override_that_matches_nothing_is_no_fault(fp8_llama, lowered):
    with editing_json((bundle := lowered(fp8_llama).folder) / "manifest.json") as manifest:
        manifest["config"]["precision"] = {"overrides": {"*.dwon_proj": "fp8"}}
    assert cli_json("verify", bundle)["passed"]


def test_engines_that_could_run_here_must_be_checked(portable_bundle, stand_in, monkeypatch):
    def run_out(*given):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engines, "check_on_gpu", run_out)
    said = cli("verify", portable_bundle, status=1).stderr
    assert "`engine` did not run, because the GPU ran out of memory" in said

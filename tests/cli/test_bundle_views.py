"""What the views of a bundle say of its origin, and of what it can do."""

import re

import pytest
from support.pages import Page

import trtq
from devtools.helpers import build, cli, cli_json, editing_json, write_yaml
from trtq.building.overview import overview
from trtq.building.plan import plan_config
from trtq.building.report.page import render
from trtq.bundle.store import Bundle
from trtq.config import load_config

HOSTILE = '"><script>x</script>[bold red]\x1b[2J'


@pytest.fixture(scope="module")
def bare(fp8_llama, tmp_path_factory):
    return build(fp8_llama, tmp_path_factory.mktemp("bare") / "llama", "lower")


def page_of(bundle, model, path):
    path.write_bytes(
        render(overview(plan_config(load_config({"model": model}))), Bundle.open(bundle))
    )
    return Page(path)


def test_a_new_bundle_shows_its_provenance_in_every_view(bare):
    assert cli_json("inspect", bare)["provenance"]["tools"]["trtq"] == trtq.__version__
    for text in (cli("inspect", bare).stdout, Page(bare / "report.html").text):
        assert re.search(r"source\s+a local folder", text)
        assert re.search(rf"tools\s.*trtq {trtq.__version__}", text)


def test_a_provenances_text_stays_text(bare, fp8_llama, copy_of, tmp_path):
    bundle, commit = copy_of(bare), "0123456789" * 4
    provenance = {
        "hub_id": "org/name",
        "revision": HOSTILE,
        "commit": commit,
        "quantization": {HOSTILE: HOSTILE, "exclude": ["layer"] * 10_000},
        "tools": {"quantizer": HOSTILE},
    }
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["provenance"] = provenance
    assert cli_json("inspect", bundle)["provenance"] == provenance
    terminal, page = cli("inspect", bundle).stdout, page_of(bundle, fp8_llama, tmp_path / "p.html")
    for text in (terminal, page.text):
        assert re.search(rf"source\s+org/name\s+revision.*\s+commit\s+{commit}", text)
        assert text.count("<script>x</script>[bold") == 4
        assert len(text) < 20_000
    assert "\x1b" not in terminal
    assert "script" not in dict(page.tags)


def test_a_bundle_without_provenance_says_so(bare, copy_of):
    bundle = copy_of(bare)
    with editing_json(bundle / "manifest.json") as manifest:
        del manifest["provenance"]
    assert cli_json("inspect", bundle)["provenance"] is None
    assert "not recorded" in cli("inspect", bundle).stdout


def test_only_a_bundle_that_can_generate_is_offered_for_a_try(fp8_llama, copy_of, tmp_path):
    model = copy_of(fp8_llama)
    config = write_yaml(tmp_path, model=model)
    assert "Try it: trtq run" in cli("build", config, "--until", "lower").stdout
    (model / "tokenizer.json").unlink()
    text = cli("build", config, "--until", "lower", "--set", f"output={tmp_path / 'mute'}").stdout
    assert "Try it" not in text
    assert "cannot generate text. tokenizer.json is missing." in text

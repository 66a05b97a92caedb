"""What `trtq build` takes, and where the bundle goes by default."""

import pytest

import trtq
from devtools.helpers import cli, cli_json, contents, write_yaml
from trtq.building.sources import is_on_hub, read_build_source


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_checkpoints_folder_is_built_with_settings(fp8_llama, tmp_path):
    document = cli_json("build", fp8_llama, "--until", "lower", "--set", "limits.max_seq_len=64")
    assert document["bundle"] == str(tmp_path / "models" / "llama")
    assert document["limits"]["max_seq_len"] == 64


def test_a_setting_adds_the_quantize_section(plain_llama):
    assert read_build_source(plain_llama, []).quantize is None
    assert read_build_source(plain_llama, ["quantize.format=nvfp4"]).quantize.format == "nvfp4"


@pytest.mark.parametrize("name", ["build.yml", "build.json", "build", "org/name"])
def test_any_file_is_a_build_yaml(fp8_llama, tmp_path, name):
    (tmp_path / "org").mkdir()
    write_yaml(tmp_path, model=fp8_llama).rename(name)
    assert read_build_source(name, []).model == str(fp8_llama)


@pytest.mark.parametrize("name", ["Qwen/Qwen3.5-4B", "mistralai/Mistral-7B-v0.3", "org/name"])
def test_a_hub_id_may_have_dots_or_a_folder_of_its_organization(tmp_path, name):
    (tmp_path / "org" / "name-2").mkdir(parents=True)
    config = read_build_source(name, [])
    assert (config.model, is_on_hub(config)) == (name, True)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("configs/lama.yaml", "Did you mean configs/llama.yaml?"),
        ("configs/llama", "Did you mean configs/llama.yaml?"),
        ("configs/xyz", "looks like the path of a build YAML"),
        ("confgs/llama.YAML", "looks like the path of a build YAML"),
        ("confgs/llama.yam", "looks like the path of a build YAML"),
        ("./org/name", "Give a build YAML, a checkpoint's folder"),
        ("llama.yaml", "Give a build YAML, a checkpoint's folder"),
        ("~nobody-at-all/llama.yaml", "Give a build YAML, a checkpoint's folder"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, typed, hint):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "llama.yaml").touch()
    with pytest.raises(trtq.TrtqError, match="does not exist") as error:
        read_build_source(typed, [])
    assert hint in str(error.value)


@pytest.mark.parametrize(
    ("place", "working_folder", "typed"),
    [
        ("models/llama", ".", "models/llama"),
        ("llama", "llama", "."),
        ("models/llama/llama", ".", "models/llama/llama"),
    ],
    ids=["is the checkpoint", "lies inside it", "holds it"],
)
def test_the_default_output_keeps_clear_of_the_checkpoint(
    fp8_llama, copy_of, tmp_path, monkeypatch, place, working_folder, typed
):
    checkpoint = copy_of(fp8_llama, place)
    before = contents(checkpoint)
    monkeypatch.chdir(working_folder)
    for _ in range(2):
        assert trtq.build(typed, until="lower") == tmp_path / f"{place}-trtq"
    assert contents(checkpoint) == before


def test_a_link_to_the_checkpoint_is_no_default_output(fp8_llama, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "llama").symlink_to(fp8_llama)
    assert read_build_source(fp8_llama, []).output == f"{fp8_llama}-trtq"


def test_a_bundle_is_still_rebuilt_in_place(fp8_bundle, copy_of):
    bundle = copy_of(fp8_bundle, "models/llama")
    assert read_build_source("models/llama", []).output == str(bundle)
    assert read_build_source({"model": "models/llama"}, []).output == str(bundle)


def test_a_folder_without_a_checkpoint_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    assert "empty has no config.json" in cli("build", "empty", status=1).stderr

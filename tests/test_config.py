from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.helpers import ROOT
from trtq import TrtqError
from trtq.backends.interface import Backend
from trtq.backends.registry import choose_target
from trtq.config import TargetSection, known_keys, load_config
from trtq.core import gpus


@pytest.fixture
def load(tmp_path):
    def load(text, *settings):
        (tmp_path / "build.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "build.yaml", settings)

    return load


def test_only_the_model_is_required_and_paths_are_relative_to_the_file(load, tmp_path):
    config = load("model: ./tiny\ntarget:\nquantize: {calibration: text.txt}")
    assert (config.model, config.output) == (
        str(tmp_path / "tiny"),
        str(tmp_path / "models" / "tiny"),
    )
    assert config.quantize.calibration == str(tmp_path / "text.txt")
    assert (config.limits.max_batch_size, config.limits.max_seq_len) == (8, 4096)


def test_a_folder_wins_over_a_hub_id(load, tmp_path):
    assert load("model: org/name").model == "org/name"
    (tmp_path / "org" / "name").mkdir(parents=True)
    assert load("model: org/name").model == str(tmp_path / "org" / "name")


def test_settings_override_the_file(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    config = load(
        "model: m\nlimits: {max_batch_size: 2}",
        "limits.max_seq_len=99",
        "output=o",
        "precision.overrides.*.conv1d=FP8",
    )
    assert (config.limits.max_batch_size, config.limits.max_seq_len) == (2, 99)
    assert (config.output, config.precision.overrides) == (
        str(tmp_path.parent / "o"),
        {"*.conv1d": "fp8"},
    )


@pytest.mark.parametrize("name", ["sm_90", "SM90", "9.0", "90", "sm_90a", "H100", "NVIDIA H200"])
def test_a_gpu_goes_by_many_names(load, name):
    assert load(f"model: m\ntarget: {{gpu: {name}}}").target.gpu in ("sm_90", "h100", "h200")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_from_windows_are_read(load, encoding):
    assert (
        load("model: m\r\nprecision:\r\n  dtype: Float16\r\n".encode(encoding)).precision.dtype
        == "float16"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: m", "Unknown key `modle`. Did you mean `model`?"),
        (
            "model: m\nlimits: {max_seq_length: 9}",
            "`limits.max_seq_length`. Did you mean `limits.max_seq_len`?",
        ),
        ("model: m\nmax_seq_len: 9", "Did you mean `limits.max_seq_len`?"),
        ("model: m\nquantize: {kv_cach: fp8}", "Did you mean `quantize.kv_cache`?"),
        ("model: m\nprecision: {kv_cach: fp8}", "Did you mean `precision.kv_cache`?"),
        ("model: m\nlimits: {zzz: 1}", "Keys: limits.max_batch_size, limits.max_seq_len"),
        ("output: o", "`model` is missing"),
        ("model: m\nquantize: {format: int4}", "'int4', but it should be 'fp8', 'nvfp4', "),
        ("model: m\nquantize: fp8", "`quantize` is 'fp8', but it should be a mapping"),
        ("model: m\nlimits: {max_seq_len: 0}", "greater than or equal to 1"),
        ("model: m\nlimits: {max_seq_len: yes}", "should be a number"),
        ("model: m\ntarget: {gpu: h1000}", "did you mean h100?"),
        ("model: m\nmodel: n", "line 2 is not valid YAML: the key 'model' is repeated"),
        ("model: m\nlimits:\n\tmax_seq_len: 9", "Indent with spaces"),
        ("model: m\nprecision:\n  overrides:\n    *.conv1d: fp8", "in quotes"),
        ("```yaml\nmodel: m\n```", "code fence"),
        ("model: &a m\noutput: *a", "alias"),
        ("model: !!python/object/apply:os.getcwd []", "no YAML alias, anchor or tag"),
        ("model: m\noutput: !new", "line 2 has '!new'"),
        ("model: m\noutput: &new", "line 2 has '&new'"),
        ("model: m\noutput: !!float 1.10", "line 2 has '!!float'"),
        ("model: m\nlimits: {<<: {max_seq_len: 9}}", "Unknown key `limits.<<`"),
        ("model: m\naudit: off", "`audit` is 'off', but it should be 'fail' or 'warn'"),
        ("model: " + "[" * 5000, "nests deeper than 32"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("", "must be a YAML mapping"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(TrtqError) as error:
        load(text)
    assert message in str(error.value)


LOOKALIKES = [
    *("1.10", "2025_01", "04000", "0x1F", "0b11", "+1", "1.", ".5", "1:30", "1:30.5", "="),
    *("no", "No", "on", "OFF", "yes", "true", ".inf", ".NaN", "1e10", "1.0e+3", "0123456", "<<"),
    *("2025-01-02", "2025-1-2", "2025-13-01", "2025-01-02T03:04:05Z", "1234567890" * 4),
]


@pytest.mark.parametrize("typed", LOOKALIKES)
def test_text_that_looks_like_another_type_stays_as_typed(load, tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    text = "model: @\noutput: @\nrevision: @\nquantize:\n  calibration: @\n  exclude:\n  - @\n"
    text += "precision:\n  overrides:\n    @: fp8\n"
    settings = ["model=@", "output=@", "revision=@", "quantize={calibration: @, exclude: [@]}"]
    settings.append("precision.overrides={@: fp8}")
    for config in (
        load(text.replace("@", typed)),
        load("model: m", *(setting.replace("@", typed) for setting in settings)),
    ):
        assert {config.model, config.output, config.quantize.calibration} == {f"{tmp_path}/{typed}"}
        assert [config.revision] == config.quantize.exclude == [typed]
        assert config.precision.overrides == {typed: "fp8"}


@given(st.from_regex(r"[0-9][0-9a-fxoTZ_.:+-]{0,12}[0-9]", fullmatch=True))
def test_any_revision_that_starts_with_a_digit_stays_as_typed(load, typed):
    assert load(f"model: m\nrevision: {typed}").revision == typed


@pytest.mark.parametrize("typed", ["#12", "v1 #2", "a: b", "[x]", "*x", "!x", "'x'", "a=b", "---"])
def test_a_path_or_revision_in_a_setting_is_not_yaml(load, typed):
    config = load("model: m", f"revision={typed}", f"output={typed}")
    assert (config.revision, config.output.rpartition("/")[2]) == (typed, typed)


def test_null_gives_the_default_and_a_quoted_null_is_text(load):
    assert load("model: m\nrevision: v1", "revision=null").revision is None
    assert load("model: m\nrevision: ~").revision is None
    assert load("model: m\nrevision: 'null'").revision == "null"


def test_a_path_in_a_section_that_is_set_is_relative_to_the_working_folder(
    load, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.parent)
    config = load("model: m", "quantize={calibration: text.txt}")
    assert config.quantize.calibration == str(tmp_path.parent / "text.txt")


def test_a_version_keeps_its_last_zero(load):
    assert load("model: m\ntarget: {version: 1.10}").target.version == "1.10.0"


@pytest.mark.parametrize("typed", ["4000", "04000", "4_000", "+4000", "'4000'", "4000.0", "0xFA0"])
def test_a_number_is_read_as_a_person_would(load, typed):
    assert load(f"model: m\nlimits:\n  max_seq_len: {typed}").limits.max_seq_len == 4000
    assert load("model: m", f"limits.max_seq_len={typed}").limits.max_seq_len == 4000


@pytest.mark.parametrize("typed", ["1:30", "4.000", "4,000", "4 000", "4k", "1.5", "on", "9" * 30])
def test_a_doubtful_number_is_refused_by_its_key(load, typed):
    message = r"`limits.max_seq_len`: '.* should be a number"
    with pytest.raises(TrtqError, match=message):
        load(f"model: m\nlimits:\n  max_seq_len: {typed}")
    with pytest.raises(TrtqError, match=message):
        load("model: m", f"limits.max_seq_len={typed}")


@pytest.mark.parametrize("typed", ["#8", "---"])
def test_a_setting_that_is_empty_to_yaml_is_not_the_default(load, typed):
    with pytest.raises(TrtqError, match=f"'{typed}' should be a number"):
        load("model: m", f"limits.max_seq_len={typed}")


WORDS = [key.rpartition(".")[2] for key in known_keys()]
PIECES = [
    *WORDS,
    *":-[]{},&*!|>'\"#?%~\t\0",
    ": ",
    "\n",
    "\n  ",
    "1",
    "1e999",
    "2025-13-01",
    "!!int ",
    "!!binary ",
    "<<",
    "fp8",
    "é",
]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_gives_a_config_or_a_message(load, text):
    with suppress(TrtqError):
        assert load(f"model: m\n{text}").model
    with suppress(TrtqError):
        assert load("model: m", text).model


@pytest.mark.parametrize(
    "path", sorted((ROOT / "build_configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_the_example_configs_load_and_build_into_models(path):
    assert load_config(path).output.startswith(str(ROOT / "models"))


@pytest.mark.parametrize(
    ("local_sm", "version", "gpu", "backend"),
    [
        (None, "11.4.0", None, "tensorrt-rtx"),
        (None, None, "b200", "tensorrt"),
        (89, "11.4.0", None, "tensorrt"),
        (89, "11.4.0", "sm_120", "tensorrt-rtx"),
        (89, "10.9.0", None, "tensorrt-rtx"),
        (89, None, None, "tensorrt-rtx"),
    ],
)
def test_auto_takes_tensorrt_where_it_is_needed_or_at_hand(
    monkeypatch, local_sm, version, gpu, backend
):
    monkeypatch.setattr(gpus, "local_gpu", lambda: local_sm and gpus.Gpu("a stand-in", local_sm))
    monkeypatch.setattr(Backend, "installed_version", lambda backend: version)
    assert choose_target(TargetSection(gpu=gpu))[1].backend == backend


def test_a_no_break_space_is_named(tmp_path):
    (tmp_path / "build.yaml").write_text("model:\xa0a/b\nlimits:\n  max_seq_len: 9\n")
    with pytest.raises(TrtqError, match="no-break space"):
        load_config(tmp_path / "build.yaml")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{format: auto}", "needs the size to search for"),
        ("{bits: 6}", "needs `format: auto`"),
        ("{recipe: r.json, format: fp8}", "a recipe has its own formats"),
        ("{format: auto, bits: 4}", "greater than or equal to 4.5"),
        ("{format: auto, bits: '5,5'}", "plain digits, such as 5.5"),
        ("{format: auto, bits: nan}", "plain digits"),
    ],
)
def test_quantize_has_one_source_of_formats(load, section, message):
    with pytest.raises(TrtqError, match=message):
        load(f"model: m\nquantize: {section}")

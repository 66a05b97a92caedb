"""Every key of a quantization config is read, or known to be harmless, or a finding."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import AS_WRITTEN
from support.published import shared

import trtq
from devtools.helpers import build, editing_json, findings

GROUP = ("config_groups", "group_0")
WEIGHTS, INPUTS = (*GROUP, "weights"), (*GROUP, "input_activations")
FP8 = {"num_bits": 8, "type": "float"}
# Mappings whose keys are the user's own names, and those that trtq has no need to look into.
NAMED = ("config_groups", "extra_config", "quantized_layers", "kv_cache_quantized_layers")
OPAQUE = ("producer", "observer_kwargs")


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    """The errors and warnings of a config with one value set."""
    file = tmp_path_factory.mktemp("keys") / "quantization.json"

    def plan(dialect, place=(), value=None, **precision):
        section = document = copy.deepcopy(AS_WRITTEN[dialect])
        for key in place[:-1]:
            section = section[key]
        if place:
            section[place[-1]] = value
        file.write_text(json.dumps(document))
        result = trtq.plan({"model": file, "precision": precision, "target": {"gpu": "sm_120"}})
        return findings(result, "error"), findings(result, "warning")

    return plan


def sections(value, place=()):
    """The place of every mapping of options in a config."""
    if isinstance(value, dict) and not (place and place[-1] in NAMED):
        yield place
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in OPAQUE:
                yield from sections(item, (*place, key))


PLACES = [(dialect, place) for dialect in AS_WRITTEN for place in sections(AS_WRITTEN[dialect])]
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.dictionaries(st.sampled_from(["bits", "a"]), inner, min_size=1)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("dialect", AS_WRITTEN)
def test_what_a_producer_writes_is_no_problem(problems, dialect):
    assert problems(dialect) == ({}, {})


@pytest.mark.parametrize(("dialect", "place"), PLACES)
@settings(max_examples=5)
@given(key=st.text("abcxyz_", max_size=12).map("x".__add__), value=VALUES)
def test_an_unknown_key_anywhere_is_an_error_that_names_it(problems, dialect, place, key, value):
    errors, warnings = problems(dialect, (*place, key), value)
    assert (list(errors), warnings) == (["key-untrusted"], {})
    assert f"`{'.'.join(map(str, (*place, key)))}`" in errors["key-untrusted"]


@pytest.mark.parametrize("unset", [None, {}, []])
def test_an_option_that_is_not_set_is_no_problem(problems, unset):
    for key in ("rotation_config", "of_next_year"):
        assert problems("autoround", (key,), unset) == ({}, {})


@pytest.mark.parametrize("dialect", AS_WRITTEN)
def test_a_rotation_is_an_error_in_every_dialect(problems, dialect):
    errors, _ = problems(dialect, ("rotation_config",), {"algorithm": "hadamard"})
    assert "`rotation_config` asks for rotations" in errors["option-unsupported"]


@pytest.mark.parametrize(
    ("dialect", "place", "value", "setting"),
    [
        ("autoround", ("spinquant_config",), {"r4": True}, None),
        ("autoround", ("extra_config", "mlp.up_proj", "rotation_config"), {"block_size": 32}, None),
        ("autoround", ("extra_config", "mlp.up_proj", "group_size"), 32, None),
        ("autoround", ("super_bits",), 6, None),
        ("autoround", ("act_bits",), 8, "activations"),
        ("autoround", ("act_data_type",), "mx_fp", "activations"),
        ("autoround", ("act_group_size",), 32, "activations"),
        ("autoround", ("static_attention_dtype",), "fp8", "activations"),
        ("autoround", ("static_kv_granularity",), "head", "kv_cache"),
        ("compressed-tensors", (*WEIGHTS, "symmetric"), False, None),
        ("compressed-tensors", (*WEIGHTS, "actorder"), "group", None),
        ("compressed-tensors", (*WEIGHTS, "strategy"), "group", None),
        ("compressed-tensors", (*INPUTS, "symmetric"), False, "activations"),
        ("compressed-tensors", (*INPUTS, "strategy"), "group", "activations"),
        ("compressed-tensors", INPUTS, {"num_bits": 8, "type": "int"}, "activations"),
        ("compressed-tensors", (*GROUP, "output_activations"), FP8, None),
        ("compressed-tensors", ("config_groups", "q"), {"input_activations": FP8}, "activations"),
        ("compressed-tensors", ("kv_cache_scheme", "dynamic"), True, "kv_cache"),
        ("compressed-tensors", ("kv_cache_scheme", "symmetric"), False, "kv_cache"),
        ("compressed-tensors", ("kv_cache_scheme", "strategy"), "attn_head", "kv_cache"),
        ("compressed-tensors", ("sparsity_config", "format"), "sparse-24-bitmask", None),
        ("compressed-tensors", ("moe_sparsity_config",), {"method": "novice"}, None),
        (
            "compressed-tensors",
            ("transform_config", "config_groups", "R4"),
            {"apply": [{"location": "weight_input"}, {"location": "input"}]},
            None,
        ),
        ("modelopt", ("quantization", "has_zero_point"), True, None),
        ("modelopt", ("quantization", "clamp_val"), [-1200, 1200], None),
        ("modelopt", ("quantization", "quantized_layers", "lm_head", "group_size"), 32, None),
        ("modelopt", ("quantization", "quantized_layers", "lm_head", "lora_rank"), 32, None),
        (
            "modelopt",
            ("quantization", "kv_cache_quantized_layers", "model.layers.1.self_attn"),
            {"quant_algo": "NVFP4"},
            "kv_cache",
        ),
        ("modelopt, flat", (*INPUTS, "scale_dtype"), "torch.uint8", "activations"),
        ("transformers-fp8", ("fmt",), "e5m2", None),
        ("transformers-fp8", ("scale_fmt",), "ue5m3", None),
        ("transformers-fp8", ("activation_scheme",), "smooth", "activations"),
    ],
)
def test_a_key_that_is_not_implemented_is_an_error(problems, dialect, place, value, setting):
    """With the setting under which it builds, if there is one."""
    errors, warnings = problems(dialect, place, value)
    assert (list(errors), warnings) == (["option-unsupported"], {})
    assert f"`{'.'.join(place)}" in errors["option-unsupported"]
    assert (f"precision.{setting}: unquantized" in errors["option-unsupported"]) == bool(setting)
    for key in ("activations", "kv_cache"):
        errors, _ = problems(dialect, place, value, **{key: "unquantized"})
        assert bool(errors) == (key != setting)


def test_autorounds_sym_changes_nothing_in_nvfp4(problems):
    assert problems("autoround", ("sym",), False) == ({}, {})


def test_an_int8_kv_cache_is_not_taken_for_fp8(problems):
    errors, _ = problems("autoround", ("static_kv_dtype",), "int8")
    assert "KV cache in int8" in errors["option-unsupported"]


def test_blocks_of_two_sizes_are_refused(problems):
    layers = {f"layer{n}": {"quant_algo": "FP8_PB_WO", "group_size": n} for n in (64, 128)}
    errors, _ = problems("modelopt", ("quantization", "quantized_layers"), layers)
    assert "more than one size" in errors["option-unsupported"]


def test_a_key_that_every_layer_repeats_is_named_once(problems):
    layers = {f"layers.{n}": {"quant_algo": "FP8", "novel": n} for n in range(20)}
    errors, _ = problems("modelopt", ("quantization", "quantized_layers"), layers)
    assert errors["key-untrusted"].count("\n") == 1


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_config_that_does_not_decide_still_stops_the_build(fp8_llama, copy_of, tmp_path, key):
    folder = copy_of(fp8_llama)
    with editing_json(folder / "config.json") as config:
        config[key] = config["quantization_config"] | {"hadamard_config": {"block_size": 32}}
    with pytest.raises(trtq.TrtqError, match="`hadamard_config`"):
        build(folder, tmp_path / "bundle")


def test_the_keys_of_an_unknown_method_matter_only_if_its_tensors_build(fp8_llama, copy_of):
    folder = copy_of(fp8_llama)
    (folder / "hf_quant_config.json").unlink()
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 9}
    assert "activation_scale_ub" in findings(trtq.plan(folder), "error")["key-untrusted"]
    trusted = trtq.plan({"model": folder, "trust_keys": ["activation_scale_ub"]})
    assert findings(trusted, "error") == {}
    (folder / "model.safetensors").unlink()
    assert "key-untrusted" not in findings(trtq.plan(folder), "error")


@pytest.mark.parametrize("folder", shared("faults/*hadamard"))
def test_autorounds_own_rotated_export_is_refused(folder):
    assert "`rotation_config`" in findings(trtq.plan(folder), "error")["option-unsupported"]

"""What a failed audit does, and the audit on kernels and plugins that it may meet on a GPU.

No real layer report with a plugin can be had without a GPU. Those here are WRITTEN OUT, in the
builder's spelling, and prove the audit's reading of them and nothing about TensorRT.
"""

import re

import pytest

import trtq
from devtools import families, producers
from devtools.helpers import build, cli, cli_json, contents, editing_json, write_yaml
from trtq.backends.tensorrt.audit import audit, departures
from trtq.backends.tensorrt.engines import plugin_faults
from trtq.backends.tensorrt.layer_report import parse_report, stored_kernels
from trtq.bundle.layout import graph_path
from trtq.bundle.store import Bundle

pytestmark = pytest.mark.usefixtures("engines_only")

FAULT = "model.layers.1.mlp.down_proj: planned fp8, built bfloat16 (decode)"


def test_audit_warn_keeps_a_bundle_that_is_marked_as_failed(fp8_llama, tmp_path, one_16_bit_gemm):
    config, bundle = write_yaml(tmp_path, model=fp8_llama), tmp_path / "bundle"
    assert "set `audit: warn`" in cli("build", config, status=1).stderr

    for _ in ("packaged", "reused"):
        output = cli("build", config, "--until", "build", "--set", "audit=warn").stdout
        assert "audit failed" in output
        assert "audit passed" not in output
    for text in (output, cli("inspect", bundle).stdout, (bundle / "report.html").read_text()):
        assert "The audit failed" in text
        assert FAULT in text
    document = cli_json("inspect", bundle)
    assert (document["audit_status"], document["audit_faults"][-1]) == ("failed", FAULT)
    checks = cli_json("verify", bundle, status=1)["checks"]
    assert [check["status"] for check in checks if check["name"] == "audit"] == ["failed"]

    before = contents(bundle)
    assert FAULT in cli("build", config, status=1).stderr
    assert FAULT in cli("build", bundle, "--set", "audit=fail", status=1).stderr
    assert contents(bundle) == before
    with pytest.warns(UserWarning, match="The audit failed"):
        trtq.build(bundle, until="build")  # a bundle keeps its setting


def test_audit_warn_does_not_mark_a_good_bundle(fp8_llama, tmp_path):
    document = cli_json("build", write_yaml(tmp_path, model=fp8_llama, audit="Warn"))
    assert (document["audit_status"], document["audit_faults"]) == ("passed", [])
    assert "audit failed" not in (tmp_path / "bundle" / "report.html").read_text()


def test_a_manifest_without_the_newer_fields_opens(portable_bundle, copy_of):
    bundle = copy_of(portable_bundle)
    with editing_json(bundle / "manifest.json") as manifest:
        del manifest["audit_faults"]
        for built in (b for engine in manifest["engines"] for b in engine["built"].values()):
            del built["unknown_kernel"]
    assert cli_json("inspect", bundle)["audit_status"] == "passed"


def test_an_unknown_kind_of_kernel_is_named_and_not_called_float32(portable_bundle):
    contract = Bundle.open(portable_bundle).manifest.contract
    report = (portable_bundle / "engines" / "decode.layers.txt").read_text()
    renamed = re.sub(r"LayerType: \w*gemm", "LayerType: hopper_mma", report).replace("Fc", "Mma")
    renamed = re.sub(r"(Name: __myl_\w*Mma\S*, LayerType: )\w+", r"\1hopper_mma", renamed)
    built = audit(contract, parse_report(renamed))
    assert {result.precision for result in built.values()} == {"unknown"}
    found = departures(contract, "decode", built)
    assert len(found) == len(contract.products)
    assert re.search(
        r"does not know the kernel \S+, of kind hopper_mma, on .*fp8", found[0].message
    )
    assert not any("unquantized" in departure.remedy for departure in found)


def layer(name, kind, inputs, outputs=("y [-1,64] BFloat16",)):
    def operands(texts):
        form = "{{ Name: {}, Dimensions: {}, Format/Datatype: {} }}"
        return ", ".join(form.format(*text.split()) for text in texts)

    return (
        f"Name: {name}, LayerType: {kind}, Inputs: [ {operands(inputs)}], "
        f"Outputs: [ {operands(outputs)}], TacticName: , StreamId: 0, Metadata: \n"
    )


def lowered_for_an_h100(checkpoint, output, **sections):
    return Bundle.open(build(checkpoint, output, "lower", target={"gpu": "h100"}, **sections))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    checkpoint = producers.quantize(families.model("nemotron"), folder / "model")
    return lowered_for_an_h100(checkpoint, folder / "bundle")


@pytest.mark.filterwarnings("ignore:weight-only-on-target")
@pytest.mark.parametrize(
    ("kind", "x", "codes", "expected"),
    [
        ("PluginV3", "BFloat16", "Int32", "bfloat16"),
        ("custom_layer", "BFloat16", "Int32", "bfloat16"),
        ("PluginV3", "Float", "Int32", "float32 input"),
        ("PluginV3", "BFloat16", "Half", "float16 weight"),
        ("gemm", "BFloat16", "Int32", "no plugin"),
    ],
)
def test_a_plugins_precision_is_read_from_the_report(
    nvfp4_llama, tmp_path, kind, x, codes, expected
):
    contract = lowered_for_an_h100(nvfp4_llama, tmp_path / "bundle").manifest.contract
    node = "model.layers.0.mlp.down_proj"
    report = layer(node, kind, [f"x [-1,128] {x}", f"{node}.weight [64,16] {codes}"])
    built = audit(contract, parse_report(report))
    assert built[node].precision == expected
    assert built["model.layers.1.mlp.down_proj"].precision == "no plugin"
    messages = [departure.message for departure in departures(contract, "decode", built)]
    assert any(m.startswith(f"{node}:") for m in messages) == (expected != "bfloat16")


@pytest.mark.parametrize(
    ("x", "codes", "expected"),
    [
        ("BFloat16", "FP8", "fp8"),
        ("Half", "FP8", "float16 input"),
        ("BFloat16", "BFloat16", "bfloat16 weight"),
        ("BFloat16", "Int8", "integer weight"),
    ],
)
def test_fp8_experts_are_fp8_only_on_the_planned_operands(hybrid, x, codes, expected):
    node = "backbone.layers.1.mixer.experts"
    report = layer(node, "PluginV3", [f"x [-1,64] {x}", f"{node}.up_proj.weight [8,32,64] {codes}"])
    built = audit(hybrid.manifest.contract, parse_report(report))
    assert built[f"{node}.up_proj"].precision == expected
    assert built[f"{node}.down_proj"].precision == "no plugin"


def test_a_real_engine_without_plugins_does_not_pass_for_one_with_them(
    fp8_llama, portable_bundle, tmp_path
):
    settings = {"precision": {"activations": "unquantized"}}
    wanted = lowered_for_an_h100(fp8_llama, tmp_path / "bundle", **settings)
    contract, kernels = (
        wanted.manifest.contract,
        stored_kernels(Bundle.open(portable_bundle), "decode"),
    )
    built = audit(contract, kernels)
    assert [built[p.node].precision for p in contract.products if p.plugin] == ["no plugin"] * 8
    faults = plugin_faults(wanted.folder / graph_path("decode"), contract, kernels)
    assert sum("_cache" in fault.message for fault in faults) == 4


@pytest.mark.parametrize(
    ("node", "pools"),
    [
        ("backbone.layers.0.mixer", ["backbone.layers.0.mixer.state"]),
        (
            "backbone.layers.2.mixer",
            ["backbone.layers.2.mixer.k_cache", "backbone.layers.2.mixer.v_cache"],
        ),
    ],
    ids=["state", "pages"],
)
def test_a_copy_of_a_pool_is_caught_before_after_and_around_its_plugin(hybrid, node, pools):
    pool, *others = (f"{name} [-1,4,16,16] Float" for name in pools)
    copy = "temporary [-1,4,16,16] Float"
    copy_in = layer("copy_in", "Reformat", [pool], [copy])
    copy_back = layer("copy_back", "memcpy", [copy], [pool])

    def plugin(given):
        return layer(node, "PluginV3", ["x [-1,64] BFloat16", given, *others])

    def faults(*layers):
        graph, contract = hybrid.folder / graph_path("decode"), hybrid.manifest.contract
        found = plugin_faults(graph, contract, parse_report("".join(layers)))
        own = [
            fault
            for fault in found
            if fault.message.startswith(f"{node}:") and pools[0] in fault.message
        ]
        assert all(fault.spoils_results == pools[0].endswith("state") for fault in own)
        return [fault.message.removeprefix(f"{node}: ") for fault in own]

    def copied_by(name):
        return [f"{name} copies {pools[0]}, which only its plugin may touch"]

    assert faults(plugin(pool)) == []
    assert faults(plugin(copy)) == [f"its plugin does not read {pools[0]} directly"]
    assert faults(copy_in, plugin(copy)) == copied_by("copy_in")
    assert faults(plugin(pool), copy_in) == copied_by("copy_in")
    assert faults(plugin(pool), copy_back) == copied_by("copy_back")
    assert faults(copy_in, plugin(pool), copy_back) == copied_by("copy_in")

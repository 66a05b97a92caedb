import onnx
import pytest

from trtq.graph.tensor import Graph


def test_a_wrong_type_or_shape_raises_where_it_is_written():
    graph = Graph()
    x = graph.input("x", "bfloat16", ["tokens", 8])
    with pytest.raises(TypeError, match=r"bfloat16.*float32"):
        x + x.float()
    with pytest.raises(TypeError, match="Add"):
        x + graph.input("y", "bfloat16", [9])
    with pytest.raises(TypeError, match="cannot split"):
        x.split(4, 5)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_bundles_graphs_are_valid_onnx(fp8_bundle, phase):
    model = onnx.load(fp8_bundle / "graphs" / f"{phase}.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [function.domain for function in model.functions] == ["trtq"]

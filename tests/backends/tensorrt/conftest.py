import pytest

from trtq.graph.ops import linear
from trtq.graph.quantization import fp8_values


@pytest.fixture
def one_16_bit_gemm(monkeypatch, empty_cache):
    """A planted fault: the graph does not quantize the input of layer 1's down_proj."""
    planned = linear._fp8

    def forget_to_quantize_one_input(x, stack):
        if stack.name != "model.layers.1.mlp.down_proj":
            return planned(x, stack)
        return stack.gemm(x, fp8_values(stack.packed(x.dtype).codes, x.dtype))

    monkeypatch.setattr(linear, "_fp8", forget_to_quantize_one_input)

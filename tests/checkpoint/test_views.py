"""Parts of stored weights, against slices of the whole that ModelOpt dequantized."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools import producers
from trtq.checkpoint import views
from trtq.checkpoint.stored import read_modules
from trtq.checkpoint.tensors import open_tensors
from trtq.checkpoint.values import read_values, whole_view
from trtq.core.findings import Findings

MODULE = "model.layers.1.mlp.down_proj"  # 64 rows of 96


def runs(length, multiple=1):
    ends = st.lists(st.integers(0, length // multiple), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: range(min(pair) * multiple, max(pair) * multiple))


@pytest.fixture(scope="module", params=["plain_llama", "fp8_llama", "nvfp4_llama"])
def weight(request):
    folder = request.getfixturevalue(request.param)
    tensors = open_tensors(folder, Findings())
    exact = producers.dequantized_model(folder).get_parameter(f"{MODULE}.weight").detach().numpy()
    return read_modules(tensors, (128, 128), Findings())[MODULE], tensors, exact


@given(rows=runs(64), columns=runs(96, 2), transposed=st.booleans())
def test_a_view_and_its_pieces_hold_that_part_of_the_weight(weight, rows, columns, transposed):
    stored, tensors, exact = weight
    view = whole_view(stored)._replace(rows=rows, columns=columns, transposed=transposed)
    part = exact[rows.start : rows.stop, columns.start : columns.stop]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_PIECE", 1)
        pieces = [read_values(stored, tensors, piece) for piece in view.pieces()]
    assert all(len(piece) <= 16 for piece in pieces)
    for actual in (read_values(stored, tensors, view), np.concatenate(pieces)):
        np.testing.assert_allclose(actual, part.T if transposed else part, rtol=1e-6)


@pytest.mark.parametrize("columns", [range(8, 32), range(16, 40)])
def test_a_view_that_cuts_a_block_has_no_view_of_its_scales(columns):
    with pytest.raises(ValueError, match="cuts a block of 16"):
        views.WeightView("weight", range(4), columns).in_blocks("scales", 16)

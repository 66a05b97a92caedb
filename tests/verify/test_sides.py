"""The variants of a block must read rows that are stored by rank in their stacked order."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from trtq.checkpoint.tensors import open_tensors
from trtq.core.findings import Findings
from trtq.verify.sides import _Nudged

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def stacked(tmp_path):
    def write(name, values):
        (folder := tmp_path / name).mkdir()
        save_file({"w": values}, folder / "model.safetensors")
        rows = {"w": [("w", range(2, 4)), ("w", range(2))]}
        return open_tensors(folder, Findings()).with_rows(rows)

    return write


def test_a_nudged_side_keeps_the_order_of_rows(stacked):
    assert (_Nudged(stacked("own", ROWS), {}).array("w") == ROWS[[2, 3, 0, 1]]).all()


def test_a_side_with_anothers_weights_keeps_the_order_of_both(stacked):
    both = stacked("own", ROWS).with_tensors_of(stacked("other", ROWS + 10), {"given": "w"})
    assert (both.array("w") == ROWS[[2, 3, 0, 1]]).all()
    assert (both.array("given") == ROWS[[2, 3, 0, 1]] + 10).all()

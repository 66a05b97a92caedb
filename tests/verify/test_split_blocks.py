"""Verifying a split bundle block by block, against the whole model."""

import numpy as np
import onnx
import pytest

from devtools import producers, split
from devtools.helpers import cli_json
from devtools.verifying import faults, judged
from trtq.core.shard_spec import ShardSpec

pytestmark = pytest.mark.xdist_group("verify split")
LIMITS = {"max_batch_size": 2, "max_seq_len": 48}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = split.model("nemotron", layers_block_type=["linear_attention", "full_attention", "moe"])
    return producers.quantize(model, tmp_path_factory.mktemp("split") / "model")


@pytest.fixture
def bundle(checkpoint, tmp_path):
    return split.lowered(checkpoint, tmp_path / "bundle", 2, 2, precision={}, limits=LIMITS)


def test_a_right_split_passes(bundle):
    checks = {check["name"]: check for check in cli_json("verify", bundle.folder)["checks"]}
    assert checks["graph"]["status"] == checks["transformers"]["status"] == "passed"
    assert "3 blocks, the embedding and the head agree" in checks["graph"]["detail"]


def test_a_missing_all_reduce_is_named(bundle):
    path = bundle.of_rank(0).graph("prefill")
    graph = onnx.load(path)
    last = [node for node in graph.graph.node if node.op_type == "DistCollective"][-2]
    last.CopyFrom(onnx.helper.make_node("Identity", last.input, last.output))
    onnx.save(graph, path)
    assert list(faults(judged(bundle))) == ["backbone.layers.2.mixer"]


def test_a_rank_with_another_ranks_part_is_named(bundle, monkeypatch):
    take = ShardSpec.take

    def swapped(spec, values):  # only columns come through here
        return take(spec.for_rank(0) if np.shape(values) == (64, 128) else spec, values)

    monkeypatch.setattr(ShardSpec, "take", swapped)
    assert len(faults(judged(bundle))) == 3

import pytest
from support.edits import SHARD, offset_of, overwrite

import trtq
from devtools.helpers import build
from trtq.backends.tensorrt.segment_builder import SegmentsJob
from trtq.util.child import Children

pytestmark = pytest.mark.usefixtures("engines_only")


def test_an_engine_that_was_built_while_its_checkpoint_changed_is_not_kept(
    nvfp4_llama, copy_of, tmp_path, empty_cache, monkeypatch
):
    shard, run = copy_of(nvfp4_llama) / SHARD, Children.run

    def after_an_edit(*arguments):
        if isinstance(arguments[1], SegmentsJob):
            overwrite(shard, offset_of(shard, "model.layers.0.mlp.up_proj.weight_scale"), bytes(16))
        return run(*arguments)

    monkeypatch.setattr(Children, "run", after_an_edit)
    with pytest.raises(trtq.TrtqError, match="changed during the build"):
        build(shard.parent, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
    assert not list(empty_cache.glob("build/*"))

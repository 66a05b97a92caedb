"""Reading a checkpoint for a build, so that every stage works from the same bytes."""

import functools
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from trtq.building.copies import Copies
from trtq.building.plan import Pinned, buildable_plan
from trtq.building.sources import read_local
from trtq.checkpoint.folder import Checkpoint
from trtq.checkpoint.identity import Pin, changed
from trtq.checkpoint.shard import ShardChanged
from trtq.config import BuildConfig
from trtq.util.digests import digest_of
from trtq.util.stages import StageLog

_TRIES = 4  # another build that links the shards looks like a change, and passes


def read_pinned(
    config: BuildConfig,
    folder: Path,
    files: Collection[str] | None,
    stages: StageLog,
    check: Callable[[Checkpoint], None],
    copies: Copies | None = None,
) -> Pinned:
    """From here on, `stages` keeps nothing that was made while the checkpoint changed.

    `check` may refuse the checkpoint before its shards are read, which can take minutes. With
    `copies`, that read also copies them for the bundle.
    """
    start = time.perf_counter()
    for _ in range(_TRIES):
        pin = Pin(folder)
        with suppress(ShardChanged), stages.progress.task("read") as update:
            checkpoint = read_local(folder, files)
            decided = functools.cache(functools.partial(buildable_plan, checkpoint, config))
            tensors = checkpoint.tensors
            if tensors is None or checkpoint.findings.failed or not pin.is_known(tensors):
                decided()  # its errors, too, come before the shards are read
            assert tensors is not None
            check(checkpoint)
            shards = [checkpoint.folder / name for name in tensors.shards]
            if copies and (missing := [shard for shard in shards if not copies.find(shard)]):
                decided()
                copies.require_space(missing)
            if pin.settle(tensors, update, copies.take if copies else digest_of):
                stages.check_inputs = pin.require_unchanged
                return Pinned(checkpoint, pin.fingerprint, decided, time.perf_counter() - start)
    raise changed(folder)

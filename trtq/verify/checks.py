"""The checks of `trtq verify`, in order. docs/verification.md describes each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trtq.backends.registry import backend_of
from trtq.bundle.layout import CHECKPOINT
from trtq.bundle.manifest import Check
from trtq.bundle.store import Bundle
from trtq.core.gpus import local_gpu
from trtq.errors import NoRoomError, TrtqError
from trtq.runtime.executors.availability import why_no_engine
from trtq.util.cache import holding
from trtq.util.extras import install_command, installed
from trtq.util.progress import Progress
from trtq.verify.files import check_files
from trtq.verify.source import Source


class Against(NamedTuple):
    folder: Path
    label: str  # as the user named it


def verify(
    bundle: Bundle, against: Against | None = None, progress: Progress | None = None
) -> list[Check]:
    progress = progress or Progress()
    other = against and Source.open(against.folder, bundle.manifest, against.label)
    with progress.task("files"):
        files = check_files(bundle)
    if files.status == "failed":
        return [files]
    checks = [files, backend_of(bundle).check_audit(bundle)]
    names = ["graph", "engine", "transformers", *(["against"] if other else [])]
    if not installed("torch"):
        detail = f"torch is not installed; run {install_command('run')}"
        if other:  # it was asked for, so it must not pass for done
            raise TrtqError(f"--against cannot run: {detail}.")
        return checks + [Check(name=name, status="not run", detail=detail) for name in names]
    try:
        source = _own_source(bundle)
    except TrtqError as error:
        return [*checks, Check(name="graph", status="failed", detail=str(error))]

    from trtq.verify.against import Comparison
    from trtq.verify.graphs import check_graphs
    from trtq.verify.layers import check_layers

    comparison = Comparison(source, other) if other else None
    checks += [
        _within_memory("graph", lambda: check_graphs(bundle, source, comparison, progress)),
        check_engines(bundle, progress=progress, source=source),
        _within_memory("transformers", lambda: check_layers(bundle, source, progress)),
    ]
    if backend_of(bundle).has_own_runtime:
        detail = (
            "the other checks cover checkpoint/ and the graphs, and not the export that is served"
        )
        checks.append(Check(name="export", status="not run", detail=detail))
    return [*checks, comparison.check()] if comparison else checks


def check_engines(
    bundle: Bundle, *, progress: Progress | None = None, source: Source | None = None
) -> Check:
    if obstacle := why_no_engine(bundle):
        return Check(name="engine", status="not run", detail=obstacle)
    gpu = local_gpu()
    assert gpu is not None
    memory = bundle.manifest.memory  # its caches are for a full batch, and the probe's are small
    if memory.total - memory.cache_bytes > (gpu.memory or 0):
        return Check(name="engine", status="not run", detail=f"the model does not fit {gpu.name}")
    from trtq.verify.engines import check_every_call, check_on_gpu
    from trtq.verify.probe import probe_for

    if bundle.has_segments:
        return _within_memory("engine", lambda: check_every_call(bundle, progress or Progress()))
    own, probe = source or _own_source(bundle), probe_for(bundle, thorough=True)
    with holding():  # the twins, against pruning
        return _within_memory(
            "engine", lambda: check_on_gpu(bundle, own, probe, gpu.name, progress or Progress())
        )


def _own_source(bundle: Bundle) -> Source:
    source = Source.open(bundle.folder / CHECKPOINT, bundle.manifest, "The bundle's checkpoint")
    return source.as_built(bundle.manifest)


def _within_memory(name: str, check: Callable[[], Check]) -> Check:
    import torch

    try:
        return check()
    except NoRoomError as error:
        return Check(name=name, status="not run", detail=str(error))
    except torch.OutOfMemoryError:
        return Check(name=name, status="not run", detail="the GPU ran out of memory")
    except MemoryError:
        return Check(name=name, status="not run", detail="one block does not fit in host memory")

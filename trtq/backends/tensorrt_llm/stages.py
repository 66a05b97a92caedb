"""The stages of this backend: writing the export, and then `trtllm-build`."""

from collections.abc import Callable
from pathlib import Path

from trtq.backends.interface import BackendOutput, BuildJob
from trtq.backends.tensorrt_llm.build import run_builder
from trtq.backends.tensorrt_llm.export import ExportRecord, write_export
from trtq.bundle.layout import EXPORT, EXPORTED_ENGINES
from trtq.bundle.manifest import Export
from trtq.bundle.store import Bundle
from trtq.core.gpus import local_gpu
from trtq.core.target import Target
from trtq.util.cache import cache_folder, key_of
from trtq.util.collector import collector_paused
from trtq.util.digests import full_digests
from trtq.util.files import digest, is_sampled
from trtq.util.progress import Update

_CHECKPOINT = f"{EXPORT}/checkpoint/"


def export_and_build(job: BuildJob, why_no_build: Callable[[Export], str | None]) -> BackendOutput:
    def make(out: Path, update: Update) -> None:
        plan, inventory = job.plan()
        with collector_paused():
            write_export(plan, inventory, job.checkpoint, job.config.limits, out, update)

    stages = job.stages
    folder = stages.cached("export", job.key, make)
    record = ExportRecord.read(folder)
    export = record.export
    stages.entries[-1].detail = f"TensorRT-LLM {export.version}, {export.route} route"
    files = {_CHECKPOINT + name: job.checkpoint.folder / name for name in record.linked}
    files |= _files_in(folder, f"{EXPORT}/")

    wanted, old, obstacle = "build" in stages.wanted, job.previous, why_no_build(export)
    unfinished = None
    if (obstacle or not wanted) and old and _has_engines_for(old, job.target, export, files):
        stages.skip("build", "reused", "the bundle's engines are of the same checkpoint")
        files |= _files_in(old.folder / EXPORTED_ENGINES, EXPORTED_ENGINES)
    elif wanted and obstacle:
        stages.skip("build", "not run", obstacle)
        unfinished = obstacle
    elif wanted and export.route == "pytorch":
        stages.skip("build", "not needed", "the PyTorch runtime makes no engine file")
    elif wanted:
        log = cache_folder() / "logs" / f"trtllm-build-{job.key}.log"
        engines = stages.cached(
            "build",
            key_of(job.key, local_gpu()),
            lambda out, update: run_builder(export, folder / "checkpoint", out, log, update),
        )
        files |= _files_in(engines, EXPORTED_ENGINES)
    return BackendOutput(
        files, list(files), conversions=record.conversions, export=export, unfinished=unfinished
    )


def _files_in(folder: Path, place: str) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file())
    return {f"{place}{path.relative_to(folder)}": path for path in paths}


def _has_engines_for(old: Bundle, target: Target, export: Export, files: dict[str, Path]) -> bool:
    """Whether a bundle's engines, which a container may have built, still fit this export."""
    theirs, serving = old.manifest.tensorrt_llm, {"serve_arguments"}
    return (
        theirs is not None
        and old.manifest.target.sm == target.gpu.sm
        and theirs.model_dump(exclude=serving) == export.model_dump(exclude=serving)
        and len(old.exported_engines()) == export.gpus
        and not old.damage(EXPORTED_ENGINES)
        and _has_checkpoint(old, {n: p for n, p in files.items() if n.startswith(_CHECKPOINT)})
    )


def _has_checkpoint(old: Bundle, files: dict[str, Path]) -> bool:
    before = {n: file for n, file in old.manifest.files.items() if n.startswith(_CHECKPOINT)}
    if {n: file.digest for n, file in before.items()} != {n: digest(p) for n, p in files.items()}:
        return False
    shards = [name for name, path in files.items() if is_sampled(path)]
    # The first release recorded only samples, so the shards in its bundles are read.
    unrecorded = [name for name in shards if not before[name].full_digest]
    if not all((old.folder / name).is_file() for name in unrecorded):
        return False
    read = dict(zip(unrecorded, full_digests([old.folder / n for n in unrecorded]), strict=True))
    expected = [before[name].full_digest or read[name] for name in shards]
    return full_digests([files[name] for name in shards]) == expected

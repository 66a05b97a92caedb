"""The `compile` and `build` stages of the backends that build trtq's own graphs."""

import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from trtq.backends.interface import BackendOutput, BuildJob
from trtq.backends.tensorrt.engines import (
    AuditedEngines,
    Builder,
    build_engines,
    require_as_planned,
)
from trtq.backends.tensorrt.kernels import compile_kernels, programs_by_step, store_programs
from trtq.backends.tensorrt.segment_engines import build_segments
from trtq.bundle.layout import GRAPHS, KERNELS
from trtq.errors import as_kernels_error
from trtq.util.stages import Stage


def compile_and_build(job: BuildJob, builder: Builder, obstacle: str | None) -> BackendOutput:
    """`obstacle` is why this machine cannot run the builder, if it cannot."""
    output, stages = BackendOutput(), job.stages
    if "compile" not in stages.wanted:
        return output
    cubins = _compile(job, output)
    if "build" not in stages.wanted:
        return output
    if obstacle:
        stages.skip("build", "not run", obstacle)
        return replace(output, unfinished=obstacle)

    built = _build(job, builder, cubins)
    return BackendOutput(
        files=built.files | output.files,
        keys=output.keys + built.keys,
        engines=built.engines,
        call_lists=built.call_lists,
        version=builder.version,
        builder_seconds=built.seconds,
        audit_faults=[found.message for found in built.departures],
        doubt=next((found.message for found in built.departures if found.spoils_results), None),
    )


def _compile(job: BuildJob, output: BackendOutput) -> Path | None:
    """The folder of the cubins. It adds its files to `output`."""

    def add(folder: Path, place: str) -> None:
        output.files |= {f"{place}/{path.name}": path for path in sorted(folder.glob("[!.]*"))}
        output.keys.append(folder.name)

    if (kind := job.target.kernels or "portable") == "portable":
        job.stages.skip("compile", "not needed", "every fused op is portable, in plain ONNX")
        return None
    sm, source = job.target.gpu.sm, Path(job.config.model)
    with job.stages.timed("compile") as (stage, update):
        programs = programs_by_step(job.lowered, job.contract, sm, kind)
        folder, reused = compile_kernels(programs, sm, source, update)
        add(folder, KERNELS)
        if kind == "segments":
            add(store_programs(programs), GRAPHS)
        stage.status = "reused" if reused else "done"
        stage.detail = f"{len(list(folder.glob('*.cubin')))} kernels for sm_{sm}"
    return folder


def _build(job: BuildJob, builder: Builder, cubins: Path | None) -> AuditedEngines:
    start = time.perf_counter()  # each engine shows its own progress, so the stage shows none
    kind = job.target.kernels
    # A segment has no node that a portable graph lacks, so there no other kind would do better.
    with as_kernels_error() if kind == "plugins" else nullcontext():
        has_segments = kind == "segments"
        built = (
            build_segments(job, builder) if has_segments else build_engines(job, builder, cubins)
        )
        if job.config.audit == "fail":
            require_as_planned(built)
    verdict = "failed" if built.departures else "passed"
    job.stages.entries.append(
        Stage(
            "build",
            "reused" if built.reused else "done",
            f"{job.target.backend} {builder.version}; audit {verdict}",
            time.perf_counter() - start,
        )
    )
    return built

"""The `compile` and `build` stages of the backends that build trtq's own graphs."""

import time
from dataclasses import replace
from pathlib import Path

from trtq.backends.interface import BackendOutput, BuildJob
from trtq.backends.tensorrt.engines import Builder, BuiltEngine, build_engines, require_as_planned
from trtq.backends.tensorrt.kernels import compile_kernels
from trtq.bundle.layout import KERNELS
from trtq.util.stages import Stage


def compile_and_build(job: BuildJob, builder: Builder, obstacle: str | None) -> BackendOutput:
    """`obstacle` is why this machine cannot run the builder, if it cannot."""
    output, stages = BackendOutput(), job.stages
    if "compile" not in stages.wanted:
        return output
    if cubins := _compile(job):
        output.files |= {f"{KERNELS}/{path.name}": path for path in sorted(cubins.glob("[!.]*"))}
        output.keys.append(cubins.name)
    if "build" not in stages.wanted:
        return output
    if obstacle:
        stages.skip("build", "not run", obstacle)
        return replace(output, unfinished=obstacle)

    built = _build(job, builder, cubins)
    return BackendOutput(
        files={name: path for engine in built for name, path in engine.files.items()}
        | output.files,
        keys=output.keys + [engine.key for engine in built],
        engines=[engine.entry for engine in built],
        version=builder.version,
        builder_seconds=[engine.seconds for engine in built],
        audit_faults=[found.message for engine in built for found in engine.departures],
    )


def _compile(job: BuildJob) -> Path | None:
    if not job.target.has_plugins:
        job.stages.skip(
            "compile", "not needed", "no plugins: every fused op is portable, in plain ONNX"
        )
        return None
    sm, source = job.target.gpu.sm, Path(job.config.model)
    with job.stages.timed("compile") as (stage, update):
        folder, reused = compile_kernels(job.lowered, job.contract, sm, source, update)
        stage.status = "reused" if reused else "done"
        stage.detail = f"{len(list(folder.glob('*.cubin')))} kernels for sm_{sm}"
    return folder


def _build(job: BuildJob, builder: Builder, cubins: Path | None) -> list[BuiltEngine]:
    start = time.perf_counter()  # each engine shows its own progress, so the stage shows none
    built = build_engines(job, builder, cubins)
    if job.config.audit == "fail":
        require_as_planned(built)
    verdict = "failed" if any(engine.departures for engine in built) else "passed"
    job.stages.entries.append(
        Stage(
            "build",
            "reused" if all(engine.reused for engine in built) else "done",
            f"{job.target.backend} {builder.version}; audit {verdict}",
            time.perf_counter() - start,
        )
    )
    return built

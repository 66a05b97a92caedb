"""The `build` stage: each graph to an engine, in a child process, and then the audit."""

import json
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtq.backends.audit import BUILDER_REMEDY, Departure, audit, bypassed, departures, listed
from trtq.backends.report import Kernel, parse_report
from trtq.bundle import Engine
from trtq.cache import cache_folder, cached, key_of, source_key
from trtq.checkpoint.folder import fingerprint
from trtq.child import Children
from trtq.contract import PHASES, Contract, Phase
from trtq.dtypes import byte_size
from trtq.errors import TrtqError
from trtq.files import digest
from trtq.gpus import Target, backend_version, local_gpu, why_unusable
from trtq.graph.plugins import direct_operands
from trtq.progress import Progress
from trtq.threads import Workers


@dataclass(frozen=True)
class BuiltEngine:
    key: str
    reused: bool
    version: str
    entry: Engine
    files: dict[str, Path]  # by their place in the bundle
    seconds: float  # inside TensorRT's calls
    departures: list[Departure]  # what its audit found


def obstacle(target: Target) -> str | None:
    """Why this machine cannot build engines for the target, if it cannot."""
    if target.backend == "tensorrt" and not target.is_local:
        local = local_gpu()
        has = f"an sm_{local.sm}" if local else "none"
        return (
            f"tensorrt builds on the target GPU, an sm_{target.gpu.sm}, and this machine has {has}"
        )
    return why_unusable(target.backend)


def build_engines(
    target: Target,
    lowered: Path,
    contract: Contract,
    checkpoint: Path,
    cubins: Path | None,
    progress: Progress,
) -> list[BuiltEngine]:
    """Both engines, each with its audit. The caller decides what a departure means."""
    local = local_gpu() if target.backend == "tensorrt" else None
    version = backend_version(target.backend) or ""
    inputs = (
        source_key("trtq.backends.tensorrt", "trtq.graph.inline", "trtq.graph.plugins"),
        cubins and cubins.name,
        any(weight.embedded for weight in contract.weights) and fingerprint(checkpoint),
        (target.backend, version, target.gpu.sm, local and local.name),
    )
    job = {
        "backend": target.backend,
        "sm": target.gpu.sm,
        "lowered": str(lowered),
        "checkpoint": str(checkpoint),
        "cubins": cubins and str(cubins),
    }

    def build(phase: Phase) -> BuiltEngine:
        key = key_of(inputs, digest(lowered / f"{phase}.onnx"), contract.ranges(phase))

        def make(out: Path) -> None:
            with progress.task(f"{phase} engine") as update:
                children.run(
                    "trtq.backends.tensorrt",
                    job | {"phase": phase, "out": str(out)},
                    f"Building the {phase} engine",
                    cache_folder() / "logs" / f"build-{key}.log",
                    update,
                )

        folder, reused = cached("build", key, make)
        kernels = parse_report((folder / "layers.txt").read_text())
        entry = _describe(phase, folder, contract, kernels)
        found = departures(contract, phase, entry.built)
        if cubins:
            faults = plugin_faults(lowered / f"{phase}.onnx", contract, kernels)
            found += [Departure(f"{fault} ({phase})", BUILDER_REMEDY) for fault in faults]
        files = {
            entry.path: folder / "engine",
            f"engines/{phase}.layers.txt": folder / "layers.txt",
        }
        seconds = 0 if reused else json.loads((folder / "facts.json").read_text())["seconds"]
        return BuiltEngine(key, reused, version, entry, files, seconds, found)

    # TensorRT times its kernels on the GPU, so two of its builds would mislead each other.
    with Workers(1 if local else 2) as pool, Children() as children:
        return pool.map(build, PHASES)


def _describe(phase: Phase, folder: Path, contract: Contract, kernels: list[Kernel]) -> Engine:
    reserved = json.loads((folder / "facts.json").read_text())["scratch_bytes"]
    return Engine(
        phase=phase,
        path=f"engines/{phase}.engine",
        bytes=(folder / "engine").stat().st_size,
        scratch_bytes=reserved + allocated_bytes(kernels, contract, phase),
        kernels=sum(kernel.is_launch for kernel in kernels),
        built=audit(contract, kernels),
    )


def allocated_bytes(kernels: list[Kernel], contract: Contract, phase: Phase) -> int:
    """The most that a step allocates as it runs, which the builder's own total leaves out.

    It does that for its largest temporaries: unpacked experts, or a long context's keys and mask.
    The report hides the lengths that vary, so each is taken at its limit.
    """
    experts = {tuple(w.shape[1:]): w.shape[0] for w in contract.weights if len(w.shape) == 3}
    limits = [contract.max_seq_len, contract.ranges(phase)["batch"][2], contract.max_chunk]
    held = peak = 0
    for kernel in kernels:
        for tensor in () if kernel.is_launch else kernel.inputs:
            fixed = tuple(size for size in tensor.shape if size > 0)
            varying = [experts[fixed]] if fixed in experts else limits[: tensor.shape.count(-1)]
            size = byte_size(tensor.dtype or "float32", [*fixed, *varying])
            held += size if kernel.kind == "allocate" else -size
            peak = max(peak, held)
    return peak


def plugin_faults(graph: Path, contract: Contract, kernels: list[Kernel]) -> list[str]:
    return bypassed(direct_operands(onnx.load(graph), contract), kernels)


def require_as_planned(built: list[BuiltEngine]) -> None:
    found = [departure for engine in built for departure in engine.departures]
    if not found:
        return
    remedies = " ".join(dict.fromkeys(departure.remedy for departure in found))
    reports = [str(path) for e in built for path in e.files.values() if path.suffix == ".txt"]
    raise TrtqError(
        "The audit failed, so no bundle was written. The layer reports depart from the plan:"
        f"{listed([departure.message for departure in found])}\n{remedies} To keep the bundle, "
        "marked as failed, set `audit: warn` (--set audit=warn). "
        f"The layer reports are {' and '.join(reports)}"
    )

"""The stages of a build, in order."""

from dataclasses import dataclass, field
from pathlib import Path

from trtq.backends.interface import BuildJob
from trtq.backends.registry import backend_of, choose_target
from trtq.building.contents import gather
from trtq.building.fetch import fetch_stage
from trtq.building.lower import lower_stage
from trtq.building.package import check_output, check_space, package_stage
from trtq.building.plan import plan_stage
from trtq.building.quantize import check_ready, quantize_stage
from trtq.bundle.store import Bundle, find_bundle
from trtq.config import BuildConfig
from trtq.core.findings import Finding
from trtq.errors import TrtqError
from trtq.util.cache import locked
from trtq.util.progress import Progress
from trtq.util.stages import Stage, StageLog

STAGES = ("fetch", "quantize", "plan", "lower", "compile", "build", "verify", "package")


@dataclass(frozen=True)
class Outcome:
    stages: list[Stage]
    findings: list[Finding] = field(default_factory=list)
    bundle: Bundle | None = None
    builder_seconds: list[float] = field(default_factory=list)  # for each engine
    unfinished: str | None = None  # why there are no engines, though they were asked for

    def require_finished(self) -> None:
        if self.unfinished and self.bundle:
            raise TrtqError(backend_of(self.bundle).how_to_finish(self.bundle, self.unfinished))


def run(config: BuildConfig, until: str = "package", progress: Progress | None = None) -> Outcome:
    assert config.output is not None
    output = Path(config.output).resolve()
    try:
        with locked(output):
            wanted = STAGES[: STAGES.index(until) + 1]
            return _run(config, output, StageLog(wanted, progress or Progress()))
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise TrtqError(
            f"The build stopped: {error.strerror or error}{place}. Any previous bundle is intact. "
            "Check the free space and permissions of `output` and of the cache (TRTQ_CACHE)."
        ) from None


def _run(config: BuildConfig, output: Path, stages: StageLog) -> Outcome:
    backend, target = choose_target(config.target)
    if "lower" in stages.wanted:
        check_output(output)
    if config.quantize and "quantize" in stages.wanted:
        check_ready(config.quantize)

    checkpoint = fetch_stage(config, stages)
    if "quantize" in stages.wanted:
        checkpoint = quantize_stage(checkpoint, config, stages)
    if "plan" not in stages.wanted:
        return Outcome(stages.entries)
    planned = plan_stage(checkpoint, config, target, stages)
    findings = planned.overview.findings
    if "lower" not in stages.wanted:
        return Outcome(stages.entries, findings)

    check_space(output, checkpoint)
    lowered = lower_stage(checkpoint, planned, config.limits, stages)
    previous = find_bundle(output)
    job = BuildJob(
        config=config,
        target=target,
        checkpoint=checkpoint,
        key=planned.key,
        plan=planned.with_inventory,
        lowered=lowered.folder,
        contract=lowered.contract,
        previous=previous,
        stages=stages,
    )
    built = backend.build(job)
    contents = gather(job, planned, lowered, built)
    bundle = package_stage(output, contents, previous, built.unfinished, stages)
    return Outcome(stages.entries, findings, bundle, built.builder_seconds, built.unfinished)

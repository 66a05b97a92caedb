"""The stages of a build, in order."""

import functools
import json
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtq import __version__, package
from trtq.backends import engines as engine_stage
from trtq.backends.kernels import KERNELS, compile_kernels
from trtq.backends.tensorrt_llm import build as trtllm_build
from trtq.backends.tensorrt_llm.commands import in_container
from trtq.backends.tensorrt_llm.write import HandedOver, write
from trtq.bundle import (
    CHECKPOINT,
    BuiltFor,
    Bundle,
    Check,
    Engine,
    GpuMemory,
    Handover,
    Manifest,
    graph_path,
)
from trtq.cache import cache_folder, cached, key_of, locked, source_key
from trtq.checkpoint import quantize
from trtq.checkpoint.folder import Checkpoint, fingerprint
from trtq.config import BuildConfig
from trtq.contract import PHASES, Contract
from trtq.errors import TrtqError
from trtq.gpus import CARDS, local_gpu
from trtq.lower import lower
from trtq.models.layers import Decoder
from trtq.planning import (
    collector_paused,
    is_on_hub,
    plan_checkpoint,
    read_source,
)
from trtq.precision.convert import CONVERTED, Conversion, convert
from trtq.precision.folding import overview
from trtq.precision.plan import Plan
from trtq.progress import Progress, Update
from trtq.verify import check_engines

STAGES = ("fetch", "quantize", "plan", "lower", "compile", "build", "verify", "package")


@dataclass
class Stage:
    name: str
    status: str = "done"  # done | reused | not needed | not run
    detail: str = ""
    seconds: float = 0.0


@dataclass
class Outcome:
    stages: list[Stage] = field(default_factory=list)
    bundle: Bundle | None = None
    findings: list[dict[str, str]] = field(default_factory=list)
    builder_seconds: list[float] = field(default_factory=list)  # for each engine
    unfinished: str | None = None  # why there are no engines, though they were asked for

    def require_finished(self) -> None:
        if self.unfinished and self.bundle and (handover := self.bundle.manifest.tensorrt_llm):
            purpose, command = next(iter(in_container(self.bundle.folder, handover).items()))
            left = (
                "has no engines" if purpose == "build" else "needs no engines, and cannot run here"
            )
            raise TrtqError(
                f"The bundle {left}, because {self.unfinished}. To stop here on purpose, add "
                f"--until lower. To {purpose} it, run this on a host with the GPUs:\n{command}"
            )
        if self.unfinished and self.bundle:
            raise TrtqError(
                f"The bundle has no engines, because {self.unfinished}. To finish it, run "
                f"`trtq build {shlex.quote(str(self.bundle.folder))}` on a host with that GPU and "
                "backend. To stop here on purpose, add --until compile."
            )


def run(config: BuildConfig, until: str = "package", progress: Progress | None = None) -> Outcome:
    assert config.output is not None
    output = Path(config.output).resolve()
    try:
        with locked(output):
            return _Build(config, output, until, progress or Progress()).run()
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise TrtqError(
            f"The build stopped: {error.strerror or error}{place}. Any previous bundle is intact. "
            "Check the free space and permissions of `output` and of the cache (TRTQ_CACHE)."
        ) from None


class _Build:
    def __init__(self, config: BuildConfig, output: Path, until: str, progress: Progress) -> None:
        self.config, self.output, self.progress = config, output, progress
        self.stages = STAGES[: STAGES.index(until) + 1]
        self.target = config.target.resolved()
        self.source = None if is_on_hub(config) else package.previous(Path(config.model))
        self.outcome = Outcome()

    @functools.cached_property
    def previous(self) -> Bundle | None:
        """The bundle that this build replaces. Read once `check_output` has recovered it."""
        return package.previous(self.output)

    def run(self) -> Outcome:
        if "lower" in self.stages:
            package.check_output(self.output)
        if self.config.quantize and "quantize" in self.stages:
            quantize.check_ready(self.config.quantize)
        checkpoint = self._fetch()
        if "quantize" in self.stages:
            checkpoint = self._quantize(checkpoint)
        if "plan" not in self.stages:
            return self.outcome

        settings = self.config.model_dump(include={"precision", "limits"}, exclude_unset=True)
        key = key_of(
            source_key("trtq"),
            fingerprint(checkpoint.folder),
            settings,
            self.target,
            self.config.name,
        )
        planned = functools.cache(lambda: self._planned(checkpoint, quantized=True))
        plan_folder = self._cached("plan", key, lambda out, _: _write_plan(planned()[0], out))
        summary = json.loads((plan_folder / "summary.json").read_bytes())
        self.outcome.findings = summary["findings"]
        if "lower" not in self.stages:
            return self.outcome

        assert checkpoint.tensors is not None
        shards = checkpoint.tensors.shards
        package.check_space(self.output, [checkpoint.folder / shard for shard in shards])
        lowered = self._cached(
            "lower", key, lambda out, _: self._lower(*planned(), checkpoint, out)
        )
        contract = Contract.model_validate_json((lowered / "contract.json").read_bytes())
        cubins, built, handed = None, [], HandedOver()
        if self.target.is_tensorrt_llm:
            handed = self._hand_over(key, planned, checkpoint)
        elif "compile" in self.stages:
            cubins = self._compile(lowered, contract)
            if "build" in self.stages:
                built = self._build(lowered, contract, checkpoint, cubins)

        sources = {
            **{
                f"{CHECKPOINT}/{n}": checkpoint.folder / n for n in checkpoint.side_files() + shards
            },
            **{graph_path(phase): lowered / f"{phase}.onnx" for phase in PHASES},
            **{name: path for engine in built for name, path in engine.files.items()},
            **{path.name: path for path in lowered.glob(CONVERTED)},
            **{f"{KERNELS}/{p.name}": p for p in sorted(cubins.glob("[!.]*") if cubins else ())},
            **handed.files,
            "plan.json": plan_folder / "plan.json",
        }
        conversions = json.loads((lowered / "conversions.json").read_bytes())
        manifest = self._manifest(
            key_of(key, cubins and cubins.name, list(handed.files)),
            summary,
            contract,
            conversions + handed.conversions,
            handed.handover,
            built,
        )
        self._package(manifest, sources, summary)
        return self.outcome

    @contextmanager
    def _stage(self, name: str) -> Iterator[tuple[Stage, Update]]:
        stage, start = Stage(name), time.perf_counter()
        with self.progress.task(name) as update:
            yield stage, update
        stage.seconds = time.perf_counter() - start
        self.outcome.stages.append(stage)

    def _skip(self, name: str, status: str, detail: str) -> None:
        self.outcome.stages.append(Stage(name, status, detail))

    def _cached(self, name: str, key: str, make: Callable[[Path, Update], None]) -> Path:
        with self._stage(name) as (stage, update):
            folder, reused = cached(name.replace(" ", "-"), key, lambda out: make(out, update))
            stage.status = "reused" if reused else "done"
        return folder

    def _planned(self, checkpoint: Checkpoint, *, quantized: bool) -> tuple[Plan, Decoder]:
        config = self.config.model_copy(update={"quantize": None}) if quantized else self.config
        plan, model = plan_checkpoint(checkpoint, config)
        plan.raise_errors()
        if model is None or checkpoint.tensors is None:
            raise TrtqError(
                f"{self.config.model} has no weights to build. Set `model` to a folder with "
                "config.json and *.safetensors; `trtq plan` is what reads configs alone."
            )
        return plan, model

    def _read(self, folder: Path) -> Checkpoint:
        with collector_paused():
            return read_source(self.config.model_copy(update={"model": str(folder)}))

    def _fetch(self) -> Checkpoint:
        if not is_on_hub(self.config):
            self._skip("fetch", "not needed", "a local folder")
            if self.source:  # or damaged weights would get a new, valid manifest
                self.source.require_whole(f"{CHECKPOINT}/")
            return self._read(Path(self.config.model))
        from trtq.checkpoint.hub import Repository

        with self._stage("fetch") as (stage, update):
            repository = Repository(self.config.model)
            if repository.has_weights_locally():
                stage.status = "reused"
            else:  # find what is wrong with it before downloading it
                self._planned(repository.read_headers(update), quantized=False)
            stage.detail = self.config.model
            return self._read(repository.download(update))

    def _quantize(self, checkpoint: Checkpoint) -> Checkpoint:
        section = self.config.quantize
        if section is None:
            self._skip("quantize", "not needed", "no `quantize` section")
            return checkpoint

        def make(out: Path, update: Update) -> None:
            plan, _ = self._planned(checkpoint, quantized=False)
            quantize.run(section, checkpoint, plan, out, update)

        folder = self._cached("quantize", quantize.key(section, checkpoint.folder), make)
        self.outcome.stages[-1].detail = f"ModelOpt, {section.format}, {section.kv_cache} KV cache"
        return self._read(folder)

    def _lower(self, plan: Plan, model: Decoder, checkpoint: Checkpoint, out: Path) -> None:
        assert checkpoint.tensors is not None
        with collector_paused():
            plan, tensors, conversions = convert(plan, checkpoint.tensors, out)
            lowered = lower(model, plan, tensors, self.config.limits)
        (out / "conversions.json").write_text(json.dumps([c.model_dump() for c in conversions]))
        for phase, graph in lowered.graphs.items():
            (out / f"{phase}.onnx").write_bytes(graph.SerializeToString(deterministic=True))
        (out / "contract.json").write_text(lowered.contract.model_dump_json())

    def _compile(self, lowered: Path, contract: Contract) -> Path | None:
        if not self.target.has_plugins:
            self._skip("compile", "not needed", "every fused op uses its portable body")
            return None
        sm = self.target.gpu.sm
        with self._stage("compile") as (stage, update):
            folder, reused = compile_kernels(lowered, contract, sm, Path(self.config.model), update)
            stage.status = "reused" if reused else "done"
            stage.detail = f"{len(list(folder.glob('*.cubin')))} kernels for sm_{sm}"
        return folder

    def _build(
        self, lowered: Path, contract: Contract, checkpoint: Checkpoint, cubins: Path | None
    ) -> list[engine_stage.BuiltEngine]:
        if obstacle := engine_stage.obstacle(self.target):
            self._skip("build", "not run", obstacle)
            self.outcome.unfinished = obstacle
            return []
        start = time.perf_counter()
        built = engine_stage.build_engines(
            self.target, lowered, contract, checkpoint.folder, cubins, self.progress
        )
        status = "reused" if all(engine.reused for engine in built) else "done"
        if self.config.audit == "fail":
            engine_stage.require_as_planned(built)
        verdict = "failed" if any(engine.departures for engine in built) else "passed"
        detail = f"{self.target.backend} {built[0].version}; audit {verdict}"
        self.outcome.stages.append(Stage("build", status, detail, time.perf_counter() - start))
        self.outcome.builder_seconds = [engine.seconds for engine in built]
        return built

    def _hand_over(
        self, key: str, planned: Callable[[], tuple[Plan, Decoder]], checkpoint: Checkpoint
    ) -> HandedOver:
        def make(out: Path, update: Update) -> None:
            plan, model = planned()
            with collector_paused():
                write(plan, model.inventory, checkpoint, self.config.limits, out, update)

        folder = self._cached("hand over", key, make)
        handed = HandedOver.read(folder, checkpoint.folder)
        handover = handed.handover
        assert handover is not None
        self.outcome.stages[-1].detail = f"TensorRT-LLM {handover.version}, {handover.route} route"
        wanted, old = "build" in self.stages, self.previous
        obstacle = trtllm_build.obstacle(self.target, handover)
        may_keep = old and old.manifest.target.sm == self.target.gpu.sm and (obstacle or not wanted)
        if old and may_keep and handed.keep_engines(old):
            self._skip("build", "reused", "the bundle's engines are of the same checkpoint")
            return handed
        if not wanted:
            return handed
        if obstacle:
            self._skip("build", "not run", obstacle)
            self.outcome.unfinished = obstacle
        elif handover.route == "pytorch":
            self._skip("build", "not needed", "the PyTorch runtime makes no engine file")
        else:
            log = cache_folder() / "logs" / f"trtllm-build-{key}.log"
            engines = self._cached(
                "build",
                key_of(key, local_gpu()),
                lambda out, update: trtllm_build.run_builder(
                    handover, folder / "checkpoint", out, log, update
                ),
            )
            handed.add(engines, "engines/")
        return handed

    def _manifest(
        self,
        key: str,
        summary: dict[str, Any],
        contract: Contract,
        conversions: list[Conversion],
        handover: Handover | None,
        built: list[engine_stage.BuiltEngine],
    ) -> Manifest:
        gpu = self.target.gpu
        engines: list[Engine] = [engine.entry for engine in built]
        config = self.config.model_dump(
            include={"target", "precision", "limits", "audit"}, exclude_unset=True
        )
        name = gpu.name if gpu.name in CARDS else f"sm_{gpu.sm}"
        config["target"] = config.get("target", {}) | {"gpu": name}
        uploaded = {
            weight.content: weight.size for weight in contract.weights if not weight.embedded
        }
        rank: Any = max(summary["memory"]["ranks"], key=lambda r: r["total_bytes"], default={})
        return Manifest(
            trtq_version=__version__,
            key=key_of(
                key,
                [engine.key for engine in built],
                "verify" in self.stages and self.target.is_local,
                self.config.audit,
            ),
            model=self.source.manifest.model if self.source else self.config.name,
            architecture=summary["architecture"],
            layers=summary["layers"],
            config=config,
            target=BuiltFor(
                gpu=name,
                sm=gpu.sm,
                backend=self.target.backend,
                version=built[0].version if built else None,
            ),
            memory=GpuMemory(
                weights_bytes=rank.get("weights_bytes")
                or sum(uploaded.values()) + sum(engine.bytes for engine in engines),
                cache_bytes=(rank or summary["memory"])["cache_bytes"],
                # The engines never run at once, so they share their scratch.
                scratch_bytes=max((engine.scratch_bytes for engine in engines), default=None),
            ),
            verification=Check(
                name="engine", status="not run", detail="the build stopped before it"
            ),
            engines=engines,
            audit_faults=[found.message for engine in built for found in engine.departures],
            conversions=conversions,
            tensorrt_llm=handover,
            contract=contract,
            files={},
        )

    def _verify(self, bundle: Bundle) -> Check:
        if "verify" not in self.stages:
            return bundle.manifest.verification
        check = check_engines(bundle, patient=False)
        if check.status == "failed":
            raise TrtqError(
                f"The engines disagree with the reference executor, so no bundle was written: "
                f"{check.detail}. To keep them for study, use --until build."
            )
        return check

    def _package(
        self, manifest: Manifest, sources: dict[str, Path], summary: dict[str, Any]
    ) -> None:
        old, had_engines = self.previous, False
        if old and not manifest.engines and not any(n.endswith(".engine") for n in sources):
            had_engines = bool(old.manifest.engines or old.rank_engines())
        if had_engines and self.outcome.unfinished:
            raise TrtqError(
                f"The new bundle would have no engines, because {self.outcome.unfinished}. "
                f"{self.output} has some, so it was left as it is. Set `output` to another folder, "
                "or add --until compile to replace it."
            )
        with self._stage("package") as (stage, update):
            stage.detail = "the previous bundle's engines are gone" * had_engines
            bundle = old if old and package.is_up_to_date(old, manifest) else None
            stage.status = "reused" if bundle else "done"
            bundle = bundle or package.package(
                self.output, manifest, sources, summary, self._verify, update
            )
        if "verify" in self.stages:
            check = bundle.manifest.verification
            status = stage.status if check.status == "passed" else check.status
            self.outcome.stages.insert(-1, Stage("verify", status, check.detail))
        self.outcome.bundle = bundle


def _write_plan(plan: Plan, out: Path) -> None:
    with collector_paused():
        (out / "plan.json").write_text(json.dumps(plan.to_dict()))
    # What later stages need, so that a rebuild does not parse a list of 80,000 experts.
    (out / "summary.json").write_text(json.dumps(overview(plan)))

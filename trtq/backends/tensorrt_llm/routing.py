"""What TensorRT-LLM can take: the release and the route for a model, and each module's format.

docs/tensorrt-llm.md lists the versions whose source these rules come from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trtq.backends.tensorrt_llm import releases
from trtq.backends.tensorrt_llm.architectures import (
    ARCHITECTURES,
    ASSUMED,
    ENGINE_FAMILIES,
    FUSED,
    OTHER_ROOTS,
)
from trtq.backends.tensorrt_llm.changes import MAX_WEIGHT_RATIO, Changes
from trtq.backends.tensorrt_llm.prefill import STEP_TOKENS, why_unchunked
from trtq.backends.tensorrt_llm.releases import reaches
from trtq.backends.tensorrt_llm.route import LIBRARY, ExportRoute, SharedScale
from trtq.backends.tensorrt_llm.splitting import stages
from trtq.core.dtypes import UNQUANTIZED, byte_size
from trtq.core.findings import Findings
from trtq.core.gpus import FP4_SM
from trtq.formats import FORMATS
from trtq.formats.stored import Stored
from trtq.planning.plan import ModulePlan, ProvisionalPlan

DEFAULT_VERSIONS = ("1.2.1", "1.3.0")  # tried in turn, if none is configured or installed
_BLOCK = 128  # the rows and the columns under one scale of block FP8
_MARLIN = {89: releases.MARLIN_ON_ADA, 90: releases.MARLIN_ON_HOPPER}  # NVFP4 kernels, by sm
_FUSED_BY_FIRST = {leaves[0]: leaves for leaves in FUSED.values()}
_MIXED = {"nemotron_h": releases.MIXED_NEMOTRON, "deepseek_v3": releases.MIXED_DEEPSEEK}


def choose_route(
    plan: ProvisionalPlan, findings: Findings
) -> tuple[ExportRoute | None, dict[str, ModulePlan]]:
    """Take engines if they can be had, else the PyTorch runtime. Either may widen modules."""
    family, target = plan.family, plan.target
    versions = (target.version,) if target.version else DEFAULT_VERSIONS
    if family not in ARCHITECTURES or not reaches(versions[-1], ARCHITECTURES[family][1]):
        findings.add("architecture-unsupported", _lacks(family, versions[-1]))
        return None, plan.modules

    why = f"the engine path has no {family}" if family not in ENGINE_FAMILIES else ""
    for version in (v for v in versions if reaches(v, ARCHITECTURES[family][1])):
        if not why and reaches(version, releases.NO_ENGINES):
            why = f"{releases.NO_ENGINES} removed engines"
        for name in ("pytorch",) if why else ("engines", "pytorch"):
            attempt = _Attempt(plan, ExportRoute(name, LIBRARY, version, why))
            if not (obstacle := next(attempt.obstacles(), None)):
                attempt.report(findings)
                return attempt.route, attempt.modules
            why = why or f"the engine path cannot take {obstacle}"
    which = " or ".join(versions)
    findings.add("option-unsupported", f"TensorRT-LLM {which} cannot take {obstacle}.")
    return None, plan.modules


def _lacks(family: str, version: str) -> str:
    if family not in ARCHITECTURES:
        return f"trtq has no TensorRT-LLM export for {family}. The other backends build it."
    first = ARCHITECTURES[family][1]
    return (
        f"TensorRT-LLM {version} does not run {family}. It runs it from target.version {first} on."
    )


@dataclass
class _Attempt:
    plan: ProvisionalPlan
    route: ExportRoute
    widened: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.modules, self.family = dict(self.plan.modules), self.plan.family
        self.config, self.target = self.plan.config, self.plan.target
        self.is_engines = self.route.name == "engines"
        self._has_blocks = any(
            stored.block == (_BLOCK, _BLOCK) or stored.parts[-1].endswith(".weight_scale_inv")
            for module in self.modules.values()
            if (stored := module.stored)
        )
        algorithms = self.route.algorithms
        for name, module in self.modules.items():
            if module.weights not in UNQUANTIZED:
                algorithms[name] = self._algorithm(module)
        only_nvfp4 = all(
            algorithm == "NVFP4" or self.modules[name].kind in ("absorbed", "head", "router")
            for name, algorithm in algorithms.items()
        )
        for name in list(algorithms):
            if not self._keeps_its_scales(name, only_nvfp4):
                self._widen(name, "TensorRT-LLM's loader has no place for its scales")
        for group in self._groups():
            if self._cuts_a_block(group):
                for name in group:
                    self._widen(name, "TensorRT-LLM fuses it in the middle of a block of scales")
            elif self._has_distant_scales(group):
                for name in group:
                    self._widen(name, "TensorRT-LLM's one scale for it would lose weights")
            elif len({algorithms.get(name) for name in group}) == 1:
                self._share_scales(group)
            elif self.modules[group[0]].kind != "expert":
                for name in algorithms.keys() & group:
                    self._widen(name, "TensorRT-LLM fuses it with a module of another format")

    def _algorithm(self, module: ModulePlan) -> str:
        """ModelOpt's name for how a module is quantized, which is TensorRT-LLM's too."""
        stored, wanted = module.stored, self.config.precision.activations == "auto"
        scaled = stored.input_scale is not None if stored else not self.plan.dynamic
        if module.weights == "nvfp4":
            # Without FP4 tensor cores, its Marlin kernels read the same checkpoint.
            by_gpu = wanted and scaled and self.target.gpu.sm < FP4_SM
            return "NVFP4" if module.activations == "nvfp4" or by_gpu else "W4A16_NVFP4"
        if wanted and module.activations != "fp8" and (not stored or self._is_blocked(stored)):
            return "FP8_BLOCK_SCALES"
        if module.activations != "fp8":
            return "weight-only FP8"
        return "FP8" if scaled and not (stored and stored.scales) else "FP8_PER_CHANNEL_PER_TOKEN"

    def _is_blocked(self, stored: Stored) -> bool:
        """A matrix within one block has one scale, so it reads as one that is scaled by tensor."""
        if stored.block:
            return stored.block == (_BLOCK, _BLOCK)
        return self._has_blocks and max(stored.shape) <= _BLOCK

    def _cuts_a_block(self, group: list[str]) -> bool:
        """The loader stacks the parts' scales, so each part but the last must fill its blocks."""
        declared = self.plan.inventory.modules
        return (
            all(self.route.algorithms.get(name) == "FP8_BLOCK_SCALES" for name in group)
            and self.modules[group[0]].kind != "expert"
            and any(declared[name].shape[0] % _BLOCK for name in group[:-1] if name in declared)
        )

    def _has_distant_scales(self, group: list[str]) -> bool:
        """Under the largest, a part's weights would vanish. An expert cannot be widened alone."""
        parts = [self.modules[name].stored for name in group if name in self.route.algorithms]
        scales = [part.weight_scale for part in parts if part]
        return (
            len(scales) == len(group)
            and self.modules[group[0]].kind != "expert"
            and max(scales) > MAX_WEIGHT_RATIO * min(scales)
        )

    def _keeps_its_scales(self, name: str, only_nvfp4: bool) -> bool:
        kind, algorithm = self.modules[name].kind, self.route.algorithms[name]
        leaf = name.rpartition(".")[2]
        tensor, is_blocked = self.target.parallel.tensor, algorithm == "FP8_BLOCK_SCALES"
        if kind == "absorbed":
            return is_blocked
        if leaf in FUSED["kv_a_proj_with_mqa"]:
            return is_blocked or only_nvfp4
        if is_blocked or algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
            # It reorders Mamba's rows for each rank, and repeats KV heads, without such scales.
            if leaf == "in_proj" and tensor > 1:
                return False
            if tensor > (self.modules[name].declared.split.heads or tensor):
                return False
        return kind not in ("head", "router") and not leaf.startswith("in_proj_")

    def _groups(self) -> Iterator[list[str]]:
        for name in self.modules:
            parent, _, leaf = name.rpartition(".")
            if leaf in _FUSED_BY_FIRST and not (self.is_engines and leaf == "gate_proj"):
                group = [f"{parent}.{member}" for member in _FUSED_BY_FIRST[leaf]]
                if all(member in self.modules for member in group):
                    yield group

    def _widen(self, name: str, why: str) -> None:
        module, dtype = self.modules[name], self.plan.dtype
        shape = module.stored.shape if module.stored else self.plan.inventory.modules[name].shape
        self.modules[name] = module.converted(dtype, dtype, byte_size(dtype, shape), why)
        del self.route.algorithms[name]
        self.widened[name] = why

    def _share_scales(self, group: list[str]) -> None:
        algorithm = self.route.algorithms.get(group[0], "")
        parts = [stored for name in group if (stored := self.modules[name].stored)]
        scales = {(part.weight_scale, part.input_scale or 0.0) for part in parts}
        if len(scales) > 1 and (algorithm == "FP8" or "NVFP4" in algorithm):
            weight, inputs = map(max, zip(*scales, strict=True))
            # Its PyTorch runtime rounds FP8 parts to one scale as it loads them.
            by_loader = algorithm == "FP8" and not self.is_engines
            self.route.shared.update(dict.fromkeys(group, SharedScale(weight, inputs, by_loader)))

    def obstacles(self) -> Iterator[str]:
        algorithms, modules = self.route.algorithms, self.modules
        used, unknown = set(algorithms.values()), FORMATS.keys() - {"fp8", "nvfp4"}
        for name, module in modules.items():
            if module.weights in unknown and not module.left_out:
                yield f"{module.weights} weights"
            if module.stored and module.weights not in (module.stored.format, *UNQUANTIZED):
                yield f"{name} as precision.overrides would make it, weight-only {module.weights}"
            # A module that is widened has the factors multiplied into its weight.
            if module.stored and module.stored.pre_scale and name in algorithms:
                yield f"{module.stored.pre_scale}, which the other backends apply"
        if "weight-only FP8" in used:
            if self.config.precision.overrides or self.config.precision.activations != "auto":
                yield "the weight-only FP8 that precision.activations or precision.overrides makes"
            yield "weight-only FP8, or FP8 in blocks other than 128 by 128"
        if any("NVFP4" in algorithm for algorithm in used):
            yield from self._nvfp4_obstacles(used)
        yield from (
            self._engine_obstacles(used) if self.is_engines else self._runtime_obstacles(used)
        )
        yield from self._changes().obstacles()

    def _changes(self) -> Changes:
        return Changes(self.plan, self.route, self.modules, self.widened)

    def _has(self, feature: str) -> bool:
        return reaches(self.route.version, feature)

    def _nvfp4_obstacles(self, used: set[str]) -> Iterator[str]:
        sm, dtype = self.target.gpu.sm, self.plan.dtype
        if sm < FP4_SM:
            if sm not in _MARLIN:
                yield f"NVFP4 on sm_{sm}; it needs sm_89 or later"
            elif self.is_engines or not self._has(_MARLIN[sm]):
                yield f"NVFP4 on sm_{sm}; the PyTorch runtime takes it from {_MARLIN[sm]} on"
            if dtype != "bfloat16":
                yield f"NVFP4 with {dtype} on sm_{sm}; set precision.dtype: bfloat16"
        if "W4A16_NVFP4" in used and not self._has(releases.WEIGHT_ONLY_NVFP4):
            yield f"weight-only NVFP4; {DEFAULT_VERSIONS[-1]} takes it"
        if "qwen3_5" in self.family and not self._has(releases.QWEN3_5_NVFP4):
            yield f"Qwen3.5 in NVFP4; {releases.QWEN3_5_NVFP4} takes it"

    def _block_fp8_obstacles(self) -> Iterator[str]:
        sm, dtype = self.target.gpu.sm, self.plan.dtype
        if dtype != "bfloat16":
            yield f"block FP8 with {dtype}; set precision.dtype: bfloat16"
        has_experts = any(
            algorithm == "FP8_BLOCK_SCALES" and self.modules[name].kind == "expert"
            for name, algorithm in self.route.algorithms.items()
        )
        if has_experts and sm not in (90, 100, 103, 120):
            yield f"block FP8 experts on sm_{sm}; it runs them on sm_90, sm_100, sm_103 and sm_120"
        if has_experts and sm == 120 and not self._has(releases.BLOCK_FP8_ON_SM120):
            yield f"block FP8 experts on sm_120; {DEFAULT_VERSIONS[-1]} takes them"

    def _rope_obstacles(self, **also: object) -> Iterator[str]:
        """Keys that it does not read, unless they have the value that it assumes."""
        config = self.plan.model_config.get("text_config") or self.plan.model_config
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        assumed = {"attention_factor": None, "attn_factor": 1, "truncate": True, **also}
        yield from (f"RoPE's `{k}`" for k, usual in assumed.items() if rope.get(k, usual) != usual)

    def _engine_obstacles(self, used: set[str]) -> Iterator[str]:
        config, inventory = self.plan.model_config, self.plan.inventory
        yield from (f"{algorithm} weights" for algorithm in sorted(used - {"FP8", "NVFP4"}))
        if self.family == "qwen3" and inventory.caches[0].key[0] == config["num_attention_heads"]:
            yield "Qwen3 without grouped heads, whose q and k norms it gets wrong"
        if (
            "qwen" in self.family
            and f"{inventory.caches[0].name}.o_proj.bias" in inventory.parameters
        ):
            yield "a bias on Qwen's o_proj"
        yield from self._rope_obstacles(mscale=None)
        # Each stage numbers its layers from 0, and all stages read one list of exclusions.
        seen: dict[tuple[int, str], str | None] = {}
        for stage in stages(inventory.layers, self.target.parallel.pipeline):
            for name, declared in inventory.modules.items():
                if declared.layer is not None and declared.layer in stage:
                    algorithm = self.route.algorithms.get(name)
                    place = declared.layer - stage.start, declared.role
                    if seen.setdefault(place, algorithm) != algorithm:
                        yield f"pipeline stages whose formats differ, as at {name}"

    def _runtime_obstacles(self, used: set[str]) -> Iterator[str]:
        inventory, family = self.plan.inventory, self.family
        if len(used) > 1 and family in _MIXED and not self._has(_MIXED[family]):
            yield f"{family} in mixed formats; {_MIXED[family]} takes it"
        if "FP8_BLOCK_SCALES" in used:
            yield from self._block_fp8_obstacles()
        for key, (default, assumed) in ASSUMED.get(family, {}).items():
            value = self.plan.model_config.get(key, default)
            if (value or False) != assumed:
                yield f"{family} with `{key}` {value}, which it would ignore"
        yield from self._rope_obstacles()
        if family != "mistral" and any(cache.window for cache in inventory.caches):
            yield f"{family} with a sliding window"
        if inventory.root not in ("model.", OTHER_ROOTS.get(family)):
            yield f"{family} under the name {inventory.root}"
        groups: dict[str | None, str | None] = {}
        for name, declared in inventory.modules.items():
            kind, algorithm = declared.kind, self.route.algorithms.get(name)
            if kind == "expert" and declared.expert is None and (algorithm or "3_5" not in family):
                yield f"experts that are stored as one tensor, such as {name}"
            elif kind == "expert" and algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
                yield "FP8 experts that are scaled by row or by token"
            elif kind == "expert":
                if groups.setdefault(declared.group, algorithm) != algorithm:
                    yield f"experts whose projections differ in format, as {name} does"
            elif declared.fuses:
                yield f"a module that is stored fused, such as {name}"

    def _doubts(self) -> Iterator[str]:
        """What the runtime's source suggests it fails on, in releases that could not be read."""
        sm = self.target.gpu.sm
        experts = {
            self.route.algorithms.get(name, "unquantized")
            for name, module in self.modules.items()
            if module.kind == "expert" and not module.left_out
        }
        needs_its_own_backend = ("FP8_BLOCK_SCALES" in experts and sm in (100, 103)) or (
            sm < FP4_SM and any("NVFP4" in algorithm for algorithm in experts)
        )
        if len(experts) > 1 and needs_its_own_backend:
            yield (
                f"its layers' experts differ in format ({', '.join(sorted(experts))}), and on "
                f"sm_{sm} one MoE backend is chosen for them all"
            )
        has_dense_mlp = any(m.declared.role == "mixer.up_proj" for m in self.modules.values())
        if self.family == "nemotron_h" and has_dense_mlp and self._has("1.3"):
            yield "the transformers of 1.3 rejects Nemotron-H's dense MLP layers, which 1.2.1 takes"

    def report(self, findings: Findings) -> None:
        for doubt in self._doubts():
            findings.add(
                "may-not-load", f"TensorRT-LLM {self.route.version} may not load this: {doubt}."
            )
        if not self.is_engines:
            findings.add(
                "no-engine-file",
                f"TensorRT-LLM {self.route.version} runs this on its PyTorch runtime, which makes "
                f"no engine file, because {self.route.reason}.",
            )
        plan, sm, longest = (self.plan, self.target.gpu.sm, self.config.limits.max_seq_len)
        why = why_unchunked(self.route, self.family, sm, self.modules, plan.kv_cache.dtype)
        if why and longest > STEP_TOKENS:
            findings.add(
                "prefill-unchunked",
                f"TensorRT-LLM {self.route.version} cannot feed this model a prompt in chunks: "
                f"{why}. So it keeps activations for a step of {longest:,} tokens, which the "
                "ranks' memory does not count.",
            )
        for change in self._changes().all():
            findings.add("arithmetic-changed", change)

"""The plan: each module's precision and the reason for it. Every later stage obeys it."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from trtq.checkpoint.scheme import Rule, Scheme
from trtq.checkpoint.stored import Stored
from trtq.dtypes import UNQUANTIZED
from trtq.errors import TrtqError
from trtq.findings import Finding
from trtq.gpus import Target
from trtq.precision.memory import Memory


class ModulePlan(NamedTuple):
    name: str
    weights: str  # its format in GPU memory: as stored, unless an override converts it
    activations: str  # what its input is rounded to, which is also the precision of its GEMM
    reason: str
    kind: str
    size: int  # bytes, with its scales
    left_out: bool
    stored: Stored | None  # None if predicted from configs
    rule: Rule | None

    def converted(self, weights: str, dtype: str, size: int, why: str) -> "ModulePlan":
        """Held in another format than it is stored in, with inputs in `dtype`."""
        reason = f"stored as {self.weights}, and converted at build time: {why}"
        return self._replace(weights=weights, activations=dtype, reason=reason, size=size)

    def is_fused_op(self, target: Target) -> bool:
        if self.kind in ("conv", "expert"):
            return True
        if self.weights in UNQUANTIZED:
            return self.kind == "latent" and target.has_plugins
        return self.activations in UNQUANTIZED and self.kind != "absorbed"

    def implementation(self, target: Target) -> str:
        """`native` for a backend's own layers. A fused op is a `plugin` or its `portable` body."""
        return target.fused_ops if self.is_fused_op(target) else "native"

    def to_dict(self, target: Target) -> dict[str, Any]:
        return {
            "name": self.name,
            "weights": self.weights,
            "activations": self.activations,
            "implementation": self.implementation(target),
            "reason": self.reason,
            "kind": self.kind,
            "bytes": self.size,
            "left_out": self.left_out,
        }


@dataclass(frozen=True)
class KvPlan:
    dtype: str
    reason: str
    scales: dict[str, tuple[float, float]]  # attention module: K's and V's; empty unless FP8


class SharedScale(NamedTuple):
    """The global scales that the parts of a fused module end up with."""

    weight: float
    input: float  # 0 if it has none
    by_loader: bool  # TensorRT-LLM rounds the parts again itself, so they are written as stored


@dataclass(frozen=True)
class Route:
    """How TensorRT-LLM runs a model."""

    name: str  # engines | pytorch
    version: str
    reason: str  # why it is not engines
    algorithms: dict[str, str] = field(default_factory=dict)  # of each quantized module
    shared: dict[str, SharedScale] = field(default_factory=dict)


@dataclass(frozen=True)
class LeftOut:
    reason: str
    tensors: list[str]
    size: int


@dataclass(frozen=True)
class Plan:
    model: str
    architecture: str | None
    layers: int | None
    basis: str  # tensors | configs | quantization config
    target: Target
    dtype: str  # of everything that is not quantized
    scheme: Scheme | None
    weights: str | None
    modules: dict[str, ModulePlan]
    kv_cache: KvPlan
    left_out: list[LeftOut]
    memory: Memory
    findings: list[Finding]
    route: Route | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def raise_errors(self) -> None:
        if self.errors:
            lines = "".join(f"\n  {finding.code}: {finding}" for finding in self.errors)
            raise TrtqError(f"{self.model} cannot be built:{lines}")

    def to_dict(self) -> dict[str, Any]:
        """The document that `trtq plan --json` writes."""
        scheme, route = self.scheme, self.route
        return {
            "model": self.model,
            "architecture": self.architecture,
            "layers": self.layers,
            "basis": self.basis,
            "target": {
                "gpu": self.target.gpu.name,
                "sm": self.target.gpu.sm,
                "backend": self.target.backend,
                "fused_ops": self.target.fused_ops,
                **(self.target.parallel.settings() if self.target.is_tensorrt_llm else {}),
                **({"route": route.name, "version": route.version} if route else {}),
            },
            "dtype": self.dtype,
            "quantization": {
                "dialect": scheme.dialect if scheme else None,
                "weights": self.weights,
                "kv_cache": scheme.kv_cache if scheme else None,
                "file": scheme.file if scheme else None,
                "exclusions": [r.text for r in scheme.rules if not r.formats] if scheme else [],
            },
            "modules": [module.to_dict(self.target) for module in self.modules.values()],
            "kv_cache": {
                "dtype": self.kv_cache.dtype,
                "reason": self.kv_cache.reason,
                "scales": {name: {"k": k, "v": v} for name, (k, v) in self.kv_cache.scales.items()},
            },
            "left_out": [
                {"reason": part.reason, "tensors": part.tensors, "bytes": part.size}
                for part in self.left_out
            ],
            "memory": asdict(self.memory),
            "findings": [finding.to_dict() for finding in self.findings],
        }

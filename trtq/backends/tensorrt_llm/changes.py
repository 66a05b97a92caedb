"""Where TensorRT-LLM computes something else than a checkpoint says, and the error that adds.

A change that adds about one more rounding is reported. One that would lose values is an obstacle.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtq.backends.tensorrt_llm import releases
from trtq.backends.tensorrt_llm.route import ExportRoute
from trtq.formats.fp8 import FP8_MAX
from trtq.planning.plan import ModulePlan, ProvisionalPlan

_SMALLEST_FP8 = 2.0**-9
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
# How many times its own scale a tensor may be given. Past that, so much of it is among FP8's
# subnormals that its error is about twice the format's. Weights are known, so theirs is stricter.
MAX_WEIGHT_RATIO, _MAX_RATIO = 2.0**8, 2.0**13
_LATENT_PEAK = 4  # a latent's scale is the largest weight of its norm, and not its range
_ENGINE_EPSILON = 1e-5
_WITHOUT_FP8_CACHE = "set precision.kv_cache: unquantized"


@dataclass(frozen=True)
class Changes:
    plan: ProvisionalPlan
    route: ExportRoute
    modules: dict[str, ModulePlan]  # as TensorRT-LLM will hold them
    widened: dict[str, str]  # why each is held unquantized

    @property
    def is_engines(self) -> bool:
        return self.route.name == "engines"

    def all(self) -> list[str]:
        return [*self._weight_changes(), *self._activation_changes()]

    def obstacles(self) -> Iterator[str]:
        yield from self._kv_obstacles()
        for name, shared in self.route.shared.items():
            stored = self.modules[name].stored
            if stored and (ratio := shared.weight / stored.weight_scale) > MAX_WEIGHT_RATIO:
                yield f"{name}, whose weights would vanish under a scale {ratio:,.0f} times its own"
        ratio, name = self._largest_input_ratio()
        if ratio > _MAX_RATIO:
            yield f"{name}, whose inputs would vanish under a scale {ratio:,.0f} times its own"
        if self.is_engines:
            yield from self._engine_obstacles()

    def _kv_obstacles(self) -> Iterator[str]:
        for cache in self.plan.inventory.caches:
            k, v = self.plan.kv_cache.scales.get(cache.name, (1, 1))
            if cache.latent and v < 1:
                v *= _LATENT_PEAK / FP8_MAX
            used, low, high = max(k, v) if self.is_engines else 1, min(k, v), max(k, v)
            what = f"the FP8 KV cache of {cache.name}, whose values of up to"
            if high > used:
                yield f"{what} {high * FP8_MAX:,.0f} it would clip to 448; {_WITHOUT_FP8_CACHE}"
            if used / low > _MAX_RATIO:
                lost = f"would vanish under the scale {used:.3g}"
                yield f"{what} {low * FP8_MAX:.2g} {lost}; {_WITHOUT_FP8_CACHE}"

    def _engine_obstacles(self) -> Iterator[str]:
        if self.plan.family == "qwen3" and self._epsilon > 2 * _ENGINE_EPSILON:
            yield f"Qwen3 with rms_norm_eps {self._epsilon:g}, which its q and k norms would ignore"
        half = np.finfo(np.float16)
        low, high = float(half.smallest_normal) / 8, float(half.max)  # bfloat16's rounding
        for name, algorithm in self.route.algorithms.items():
            if algorithm == "FP8" and (stored := self.modules[name].stored):
                scales = stored.weight_scale, stored.input_scale or 1
                if self.plan.dtype == "float16" and not all(low <= s <= high for s in scales):
                    yield f"the scales of {name}, which it would round to float16"

    @property
    def _epsilon(self) -> float:
        return float(self.plan.model_config.get("rms_norm_eps") or 1e-6)

    def _largest_input_ratio(self) -> tuple[float, str]:
        """Find the module whose given input scale is furthest above its own, and the ratio."""
        groups: dict[object, dict[str, float]] = {}
        for name, algorithm in self.route.algorithms.items():
            module = self.modules[name]
            if module.stored and (scale := module.stored.input_scale) and "W4" not in algorithm:
                group: object = self.route.shared.get(name, name)
                if module.kind == "expert":  # gate and up read one input, and down another
                    group = module.declared.group, name.endswith("down_proj")
                groups.setdefault(group, {})[name] = scale
        ratios = (
            (max(own.values()) / min(own.values()), min(own, key=own.__getitem__))
            for own in groups.values()
        )
        return max(ratios, default=(1, ""))

    def _weight_changes(self) -> Iterator[str]:
        dtype, sm = self.plan.dtype, self.plan.target.gpu.sm
        if self.widened:
            name = min(self.widened)
            yield (
                f"{len(self.widened):,} modules become {dtype}, with unquantized inputs, such as "
                f"{name} ({self.widened[name]}). That changes each "
                f"weight by up to {_ROUNDING[dtype]:.2g} of itself."
            )
        rounded = [
            name
            for name, shared in self.route.shared.items()
            if (stored := self.modules[name].stored)
            and math.frexp(shared.weight / stored.weight_scale)[0] != 0.5  # a power of two is exact
        ]
        if rounded:
            yield (
                f"TensorRT-LLM has one scale for a fused module, so {len(rounded):,} modules, such "
                f"as {rounded[0]}, are rounded again to the largest. That changes their weights by "
                "about 2.7%; a build measures each."
            )
        is_late = releases.reaches(self.route.version, releases.BLOCK_FP8_ON_SM120)
        needs_powers_of_two = sm in (100, 103) or (sm == 120 and is_late)
        if needs_powers_of_two and "FP8_BLOCK_SCALES" in self.route.algorithms.values():
            yield (
                f"On sm_{sm}, TensorRT-LLM rounds block FP8 weights again as it loads them, "
                "to scales that are powers of two. That changes them by about 2.7%, unless their "
                "scales are powers of two already."
            )
        if self.is_engines and "FP8" in self.route.algorithms.values() and dtype != "float32":
            yield (
                f"An engine rounds FP8 scales to {dtype}, which changes each by up to "
                f"{_ROUNDING[dtype]:.2g} of itself."
            )

    def _activation_changes(self) -> Iterator[str]:
        if (ratio := self._largest_input_ratio()[0]) > 1:
            yield (
                "TensorRT-LLM has one input scale for a fused module, and for a layer's experts. "
                f"It takes the largest, up to {ratio:.4g} times a module's own, {_floor(ratio)}."
            )
        used = set(self.route.algorithms.values())
        by_row = "FP8_PER_CHANNEL_PER_TOKEN" in used and not self.plan.dynamic
        if "FP8_BLOCK_SCALES" in used or by_row:
            yield (
                "TensorRT-LLM finds FP8 input scales as it runs for weights that are scaled by "
                "block or by row, and rounds each input by about 2.7%."
            )
        if self.is_engines and self.plan.family == "qwen3" and self._epsilon != _ENGINE_EPSILON:
            yield (
                "An engine's q and k norms use epsilon 1e-5, whatever config.json says. That "
                "scales a head by up to 5e-6 over its mean square."
            )
        if change := self._kv_change():
            yield change

    def _kv_change(self) -> str | None:
        pairs = list(self.plan.kv_cache.scales.values())
        if self.is_engines:
            ratio = max((max(pair) / min(pair) for pair in pairs), default=1)
            if ratio == 1:
                return None
            return (
                f"An engine has one scale for K and V. It takes the larger, up to {ratio:.3g} "
                f"times the other, {_floor(ratio)}."
            )
        low, high = (f((s for pair in pairs for s in pair), default=1) for f in (min, max))
        if low == high == 1:
            return None
        return (
            "The PyTorch runtime ignores KV scales and uses 1.0. The stored ones are "
            f"{low:.3g} to {high:.3g}, {_floor(1 / low)}."
        )


def _floor(ratio: float) -> str:
    """A larger FP8 scale keeps the relative error, and loses more of the smallest values."""
    return (
        f"so a small value is off by up to {ratio * _SMALLEST_FP8 / 2 / FP8_MAX:.1g} "
        "of the calibrated range"
    )

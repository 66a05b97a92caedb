"""Every check that needs a GPU, with the most telling first. Listing them needs only torch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from devtools.gpu.cases import MAIN_CASES, OTHER_CASES, ModelCase
from devtools.gpu.isolated import Check
from devtools.kernels.cases import REFERENCE, SMALL, STORES
from devtools.kernels.checks import Device
from devtools.kernels.memcheck import find_sanitizer
from devtools.kernels.tuning import CASES, Tuning

_BACKENDS = ("tensorrt-rtx", "tensorrt")
_RTX_SMS = (75, 80, 86, 89, 120, 121)  # those that NVIDIA lists for it


class Catalogue:
    def __init__(
        self, device: Device, bundles: Sequence[Path], scratch: Path, tuning: Tuning | None = None
    ) -> None:
        """With a `tuning`, it holds the sweeps of the table of tiles, and nothing else."""
        self._device, self._bundles, self._scratch, self._tuning = device, bundles, scratch, tuning

    def select(self, only: Sequence[str], skip: Sequence[str]) -> list[Check]:
        """The checks that these parts of names choose, and those that they need."""
        checks = list(self._sweeps(self._tuning) if self._tuning else self._all())
        wanted = {c.name for c in checks if not only or any(text in c.name for text in only)}
        wanted -= {name for name in wanted if any(text in name for text in skip)}
        for check in reversed(checks):
            if check.name in wanted and check.needs:
                wanted.add(check.needs)
        return [check for check in checks if check.name in wanted]

    def _all(self) -> Iterator[Check]:
        yield from self._probes()
        yield from self._engines(MAIN_CASES[:1])
        yield from self._fallbacks(MAIN_CASES[0])
        yield from self._plugins(MAIN_CASES)
        for folder in self._bundles:
            yield self._check(f"bundle {folder}", "devtools.gpu.models:check_bundle", folder)
        yield from self._splits(MAIN_CASES[:1])
        yield from self._engines(MAIN_CASES[1:])
        yield from self._on_built("runtime on", "devtools.gpu.runtime:check_runtime", MAIN_CASES)
        for name in SMALL | STORES:
            yield self._check(f"kernel: {name}", "devtools.kernels.checks:check_small", name)
        yield from self._plugins(OTHER_CASES)
        yield from self._engines(OTHER_CASES)
        yield from self._splits([*MAIN_CASES[1:], ModelCase("llama", "NVFP4")])
        yield from self._memchecks()
        for name in REFERENCE:
            check = self._check(
                f"compile: {name}", "devtools.kernels.checks:compile_full_size", name
            )
            yield replace(check, environment={**check.environment, "TRITON_INTERPRET": "0"})
        yield from (replace(check, alone=True) for check in self._timed())

    def _sweeps(self, tuning: Tuning) -> Iterator[Check]:
        for entry in CASES:
            if entry == "experts_fp4" and not tuning.tiles.min_fp4_rows:
                continue  # no plan for this card has such experts
            given = tuning.tiles, entry, tuning.choice(entry)
            check = self._check(f"tune: {entry}", "devtools.kernels.tuning:tune", *given)
            yield replace(check, alone=True)

    def _check(self, name: str, function: str, *given: object, needs: str | None = None) -> Check:
        environment = {
            "TRITON_INTERPRET": str(int(self._device.is_rehearsal)),
            "TRTQ_CACHE": str(self._folder(name) / "cache"),
        }
        return Check(name, function, (self._device, *given), environment, needs)

    def _folder(self, name: str) -> Path:
        return self._scratch / "".join(c if c.isalnum() else "-" for c in name)[-100:]

    def _model(self, name: str) -> Path:
        return self._folder(name) / "model"

    def _probes(self) -> Iterator[Check]:
        """Where NVIDIA promises nothing, a no from TensorRT-RTX is an answer and not a failure."""
        sm, probe = self._device.sm, "devtools.gpu.probe:probe"
        yield replace(
            self._check("tensorrt-rtx works here", probe, "tensorrt_rtx", f"SM{sm}"),
            on_fault="failed" if sm in _RTX_SMS else "not run",
        )
        generic = self._check(
            "tensorrt-rtx's engine for any GPU works", probe, "tensorrt_rtx", None
        )
        yield replace(generic, on_fault="not run")
        # Its builder needs the GPU, so it cannot be rehearsed.
        check = self._check("tensorrt works here", probe, "tensorrt", None)
        yield replace(check, on_fault="not run") if self._device.is_rehearsal else check

    def _engines(self, cases: Sequence[ModelCase]) -> Iterator[Check]:
        for case in cases:
            for backend in _BACKENDS:
                name = f"{backend} {case.name}"
                given = case, self._model(name), backend
                needs = f"{backend} works here"
                yield self._check(name, "devtools.gpu.models:check_engines", *given, needs=needs)

    def _fallbacks(self, case: ModelCase) -> Iterator[Check]:
        for backend, kernels in (("tensorrt", "segments"), ("tensorrt-rtx", "portable")):
            name, needs = f"{backend} with {kernels} kernels", f"{backend} works here"
            given = case, self._model(name), backend, kernels
            yield self._check(name, "devtools.gpu.models:check_engines", *given, needs=needs)

    def _splits(self, cases: Sequence[ModelCase]) -> Iterator[Check]:
        for case, backend, kind in itertools.product(cases, _BACKENDS, ("tensor", "pipeline")):
            name, needs = f"{kind} split of {case.name} on {backend}", f"{backend} works here"
            given = case, self._model(name), backend, {f"{kind}_parallel": 2}
            yield self._check(name, "devtools.gpu.ranks:check_split", *given, needs=needs)

    def _plugins(self, cases: Sequence[ModelCase]) -> Iterator[Check]:
        for case in cases:
            name = f"plugins in {case.name}"
            yield self._check(name, "devtools.gpu.models:check_plugins", case, self._model(name))

    def _memchecks(self) -> Iterator[Check]:
        if self._device.is_rehearsal or not (sanitizer := find_sanitizer()):
            yield self._check("compute-sanitizer", "devtools.kernels.memcheck:not_run")
            return
        for name in SMALL | STORES:
            function = "devtools.kernels.memcheck:check_memory"
            yield self._check(f"compute-sanitizer: {name}", function, sanitizer, name)

    def _timed(self) -> Iterator[Check]:
        for folder in self._bundles:
            yield self._check(
                f"speed of bundle {folder}", "devtools.gpu.models:time_bundle", folder
            )
            name = f"speed of bundle {folder} in transformers"
            yield self._check(name, "devtools.gpu.models:time_transformers", folder)
        # Those with a target come first, and of those the ones that are quick to set up.
        for name in sorted(REFERENCE, key=lambda n: (not any(REFERENCE[n][1:]), "experts" in n)):
            function, needs = "devtools.kernels.checks:check_full_size", f"compile: {name}"
            yield self._check(f"full size: {name}", function, name, needs=needs)
        yield from self._on_built("speed of", "devtools.gpu.models:time_bundle", MAIN_CASES)
        function = "devtools.gpu.runtime:time_warm_up"
        yield from self._on_built("speed of warming up", function, MAIN_CASES[:1])

    def _on_built(self, prefix: str, function: str, cases: Sequence[ModelCase]) -> Iterator[Check]:
        """On the bundles that earlier checks have built."""
        for case in cases:
            for backend in _BACKENDS:
                built = f"{backend} {case.name}"
                bundle = self._model(built) / "bundle"
                yield self._check(f"{prefix} {built}", function, bundle, needs=built)

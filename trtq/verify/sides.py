"""One checkpoint's block in a comparison of two, and the variants of it that tell faults apart."""

import hashlib
import zlib

import numpy as np

from trtq.checkpoint.tensors import Tensors
from trtq.core.dtypes import UNQUANTIZED, Array
from trtq.formats import FORMATS
from trtq.planning.plan import ModulePlan
from trtq.verify.blocks import Passage
from trtq.verify.reference import Reference
from trtq.verify.source import Part, Source

_LARGEST_CODES = {"fp8": 0x7E, "fp4": 0x7}  # without the sign, which is the next bit


class Side:
    def __init__(self, source: Source, part: Part, passage: Passage) -> None:
        self.source, self.part, self._passage = source, part, passage
        self._codes: dict[str, str] = {}  # the tensors that hold rounded numbers, and their type
        names = []
        for stored in (module.stored for module in part.modules.values() if module.stored):
            names += [stored.weight, *([stored.scales] if stored.scales else [])]
            if format_ := FORMATS.get(stored.format):
                self._codes[stored.weight] = format_.codes
                if stored.scales and source.tensors.table[stored.scales].dtype == "fp8":
                    self._codes[stored.scales] = "fp8"
        self._digests = {name: _digest(source.tensors, name) for name in names}

    def _reference(self, part: Part, tensors: Tensors, **rounded: bool) -> Reference:
        plan, passage = self.source.in_float32(part, **rounded), self._passage
        return Reference(part, plan, tensors, passage.hidden.shape[1], passage.sequences)

    def reference(self, **rounded: bool) -> Reference:
        """`rounded` is as for `Source.in_float32`."""
        return self._reference(self.part, self.source.tensors, **rounded)

    def identity(self) -> object:
        """The result is equal only for two blocks with the same graph, scales and weights."""
        block = self.reference(activations=True, kv_cache=True)
        derived = {name: values.tobytes() for name, values in block.derived.items()}
        return block.model.SerializeToString(deterministic=True), derived, self._digests

    def rounded_anew(self, other: "Side") -> Reference | None:
        """Add the error of one more rounding in the codes that `other` lacks, if there are any."""
        shared = set(other._digests.values())
        own = {
            name: kind for name, kind in self._codes.items() if self._digests[name] not in shared
        }
        return self._reference(self.part, _Nudged(self.source.tensors, own)) if own else None

    def with_weights_of(self, donor: "Side") -> Reference | None:
        """Take the donor's weight for each module that either quantizes, if they have the same."""

        def by_place(side: Side) -> dict[object, ModulePlan]:
            modules = side.part.modules.values()
            return {(m.declared.role, m.declared.expert, m.declared.shape): m for m in modules}

        ours, theirs = by_place(self), by_place(donor)
        modules, given = dict(self.part.modules), {}
        for place in {p for side in (ours, theirs) for p, m in side.items() if _is_quantized(m)}:
            if place not in ours or place not in theirs or not (stored := theirs[place].stored):
                return None
            name, renamed = ours[place].name, {}
            for field in ("weight", "scales", "pre_scale"):
                if tensor := getattr(stored, field):
                    renamed[field] = f"{name}.given_{field}"
                    given[renamed[field]] = tensor
            modules[name] = ours[place]._replace(stored=stored._replace(**renamed))  # type: ignore[arg-type]
        tensors = self.source.tensors.with_tensors_of(donor.source.tensors, given)
        return self._reference(self.part._replace(modules=modules), tensors)

    def input_scales(self) -> list[tuple[str, float | None]]:
        """List the format and the scale of each module that rounds its inputs."""
        return [
            (module.activations, module.stored.input_scale)
            for module in self.part.modules.values()
            if module.stored and module.activations not in UNQUANTIZED
        ]

    def kv_scales(self) -> list[tuple[str, float | None]]:
        return [
            ("fp8", scale) for scale in self.source.plan.kv_cache.scales.get(self.part.name, ())
        ]


def _is_quantized(module: ModulePlan) -> bool:
    return module.stored is not None and module.stored.format not in UNQUANTIZED


def _digest(tensors: Tensors, name: str) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensors.chunks(name):
        digest.update(chunk.data)
    return digest.digest()


class _Nudged(Tensors):
    """One code in twelve moves to a neighbour. That has the variance of one rounding."""

    def __init__(self, tensors: Tensors, codes: dict[str, str]) -> None:
        vars(self).update(vars(tensors))
        self._codes = codes

    def raw(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        raw = super().raw(name, start, stop)
        if name not in self._codes:
            return raw
        generator = np.random.default_rng([zlib.crc32(name.encode()), start])
        largest = _LARGEST_CODES[self._codes[name]]
        bits = largest.bit_length()
        for shift in range(0, 8, bits + 1):
            moved = np.flatnonzero(generator.integers(12, size=raw.size, dtype=np.uint8) == 0)
            size = (raw[moved] >> shift & 2**bits - 1).astype(np.int16)
            change = np.clip(size + generator.choice([-1, 1], len(moved)), 0, largest) - size
            raw[moved] = raw[moved] + change * 2**shift
        return raw

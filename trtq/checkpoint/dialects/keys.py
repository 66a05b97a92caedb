"""Every key of a quantization config is read, or known to be harmless, or an objection."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import ConfigDict

from trtq.checkpoint.scheme import Objection, Waiver
from trtq.core.findings import Finding
from trtq.core.schema import Schema
from trtq.util.messages import brief

Place = tuple[object, ...]  # the keys that lead to a value

_ROTATION = "rotations of the activations, without which the weights give noise"
# What each key asks for when it is set. Producers write one another's dialects, so these are
# refused wherever they stand.
UNIMPLEMENTED = {
    "rotation_config": _ROTATION,
    "rotation_configs": _ROTATION,
    "hadamard_config": _ROTATION,
    "spinquant_config": _ROTATION,
    "transform_config": _ROTATION,
    "has_zero_point": "zero points",
    "lora_rank": "SVDQuant's low-rank branch",
    "clamp_val": "activations that are clamped",
    "super_bits": "scales that are quantized in their turn, as GGUF's are",
    "super_group_size": "scales that are quantized in their turn, as GGUF's are",
}


class QuantSection(Schema):
    """A mapping in a config. Its fields are the keys that trtq reads."""

    model_config = ConfigDict(extra="allow")
    # Keys that say who wrote the checkpoint, how it was calibrated, or what its tensors show.
    harmless: ClassVar[frozenset[str]] = frozenset()


class Review:
    """It collects the objections to one config, each once, however many layers repeat it."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._found: dict[object, Objection] = {}

    @property
    def objections(self) -> tuple[Objection, ...]:
        return tuple(self._found.values())

    def refuse(
        self,
        place: Place,
        what: str,
        waiver: Waiver | None = None,
        code: str = "option-unsupported",
    ) -> None:
        """`what` is what the key asks for, and `waiver` the setting under which that is moot."""
        if (place[-1], what) not in self._found:
            message = (
                f"{self._file}: {_spelled(place)} asks for {what}. trtq does not implement that."
            )
            self._found[place[-1], what] = Objection(Finding(code, message), waiver)

    def check_keys(self, section: QuantSection, place: Place = ()) -> None:
        """Object to the keys that are not read and not harmless, here and in nested sections."""
        for key, value in (section.model_extra or {}).items():
            # A new release of a producer writes its new options as null or empty while unused.
            if key in section.harmless or value in (None, {}, []):
                continue
            if key in UNIMPLEMENTED:
                if value:
                    self.refuse((*place, key), UNIMPLEMENTED[key])
            elif key not in self._found:
                message = (
                    f"The quantization config in {self._file} has {_spelled((*place, key))}, "
                    "which trtq does not know."
                )
                path = ".".join(map(str, (*place, key)))
                self._found[key] = Objection(Finding("key-untrusted", message, path), None)
        for keys, nested in _nested(section):
            self.check_keys(nested, place + keys)


def _nested(section: QuantSection) -> Iterator[tuple[Place, QuantSection]]:
    for key, value in vars(section).items():
        if isinstance(value, QuantSection):
            yield (key,), value
        elif isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from (
                ((key, name), item) for name, item in entries if isinstance(item, QuantSection)
            )


def _spelled(place: Place) -> str:
    return "`" + ".".join(brief(str(key)).strip("'\"") for key in place) + "`"

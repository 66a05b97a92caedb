"""The parts that several dialects share."""

from trtq.checkpoint.scheme import Formats, How, Rule
from trtq.core.schema import Count, Schema

_EXCLUSION_KEYS = (
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)


class Exclusions(Schema):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None

    def excluded(self, how: How) -> list[Rule]:
        return [
            listed(entry, how, None, key)
            for key in _EXCLUSION_KEYS
            for entry in getattr(self, key) or ()
        ]


def listed(entry: str, how: How, formats: Formats | None, key: str) -> Rule:
    if entry.startswith("re:"):
        return Rule(entry[3:], "match", formats, key)
    return Rule(entry, how, formats, key)


class Numbers(Schema):
    """How compressed-tensors, and ModelOpt after it, describe one quantizer."""

    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    dynamic: bool | str = False
    strategy: str | None = None
    block_structure: tuple[Count, Count] | None = None

    @property
    def name(self) -> str:
        if self.type.lower() != "float":
            return f"int{self.num_bits}"
        if self.group_size == 32:
            return f"mxfp{self.num_bits}"
        return "nvfp4" if self.num_bits == 4 else f"fp{self.num_bits}"


class Group(Schema):
    targets: list[str] = ["Linear"]  # noqa: RUF012
    weights: Numbers | None = None
    input_activations: Numbers | None = None

    @property
    def formats(self) -> Formats | None:
        if self.weights is None:
            return None
        inputs, blocked = self.input_activations, self.weights.block_structure is not None
        if inputs is None or inputs.num_bits >= 16:
            return Formats(self.weights.name, None, blocked=blocked)
        dynamic = inputs.name == "fp8" and bool(inputs.dynamic)
        return Formats(self.weights.name, inputs.name, dynamic, blocked)


def kv_format(value: Numbers | str | None) -> str | None:
    name = value.name if isinstance(value, Numbers) else (value or "").strip().lower()
    return None if name in ("", "none", "null") else name

"""The parts that several dialects share."""

from collections.abc import Mapping, Sequence

from trtq.checkpoint.dialects.keys import Place, QuantSection, Review
from trtq.checkpoint.scheme import Formats, How, Rule, Scheme, Waiver
from trtq.core.schema import Count
from trtq.formats import FORMATS
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.util.messages import brief


class Exclusions(QuantSection):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None

    def excluded(self, how: How) -> list[Rule]:
        return [
            listed(entry, how, None, key)
            for key in Exclusions.model_fields
            for entry in getattr(self, key) or ()
        ]


class Fp8Keys(Exclusions):
    """The keys of DeepSeek's FP8 configs, which other producers keep or copy."""

    weight_block_size: tuple[Count, Count] | None = None
    fmt: str | None = None
    scale_fmt: str | None = None

    def check_fp8_keys(self, review: Review, place: Place = ()) -> None:
        if self.fmt and not self.fmt.lower().endswith(("e4m3", "e4m3fn")):
            review.refuse((*place, "fmt"), f"the type {brief(self.fmt)}")
        if self.scale_fmt and self.scale_fmt.lower() not in ("float", "float32", "ue8m0", "e8m0"):
            review.refuse((*place, "scale_fmt"), f"scales of the type {brief(self.scale_fmt)}")


def one_block(blocks: Sequence[tuple[int, int]], key: str, review: Review) -> tuple[int, int]:
    """The block of FP8 weights. The shape of a weight's scales does not tell it."""
    if len(set(blocks)) > 1:
        review.refuse((key,), "FP8 blocks of more than one size")
    return blocks[0] if blocks else Scheme.fp8_block


def check_nvfp4_block(
    size: object, place: Place, review: Review, waiver: Waiver | None = None
) -> None:
    if size not in (None, -1, 0, NVFP4_BLOCK):
        review.refuse(place, f"NVFP4 in blocks of {size} instead of {NVFP4_BLOCK}", waiver)


def listed(entry: str, how: How, formats: Formats | None, key: str) -> Rule:
    if entry.startswith("re:"):
        return Rule(entry[3:], "match", formats, key)
    return Rule(entry, how, formats, key)


class Numbers(QuantSection):
    """How compressed-tensors, and ModelOpt after it, describe one quantizer."""

    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    dynamic: bool | str = False
    strategy: str | None = None
    block_structure: tuple[Count, Count] | None = None
    symmetric: bool | None = True
    actorder: bool | str | None = None
    scale_dtype: str | None = None
    harmless = frozenset(("observer", "observer_kwargs", "zp_dtype"))

    @property
    def name(self) -> str:
        if self.type.lower() != "float":
            return f"int{self.num_bits}"
        if self.group_size == 32:
            return f"mxfp{self.num_bits}"
        return "nvfp4" if self.num_bits == 4 else f"fp{self.num_bits}"


class ConfigGroup(QuantSection):
    targets: list[str] = ["Linear"]  # noqa: RUF012
    weights: Numbers | None = None
    input_activations: Numbers | None = None
    output_activations: Numbers | None = None
    harmless = frozenset(("format", "pre_quant_scale"))

    @property
    def formats(self) -> Formats | None:
        if self.weights is None:
            return None
        inputs, blocked = self.input_activations, self.weights.block_structure is not None
        if inputs is None or inputs.num_bits >= 16:
            return Formats(self.weights.name, None, blocked=blocked)
        dynamic = inputs.name == "fp8" and bool(inputs.dynamic)
        if block := self.weights.block_structure:
            dynamic = dynamic and inputs.group_size == block[1] and inputs.symmetric is not False
        return Formats(self.weights.name, inputs.name, dynamic, blocked)


def check_groups(groups: Mapping[str, ConfigGroup], review: Review, within: Place = ()) -> None:
    for name, group in groups.items():
        place, formats = (*within, "config_groups", name), group.formats
        if formats and formats.weights not in FORMATS:  # it is refused by its name
            continue
        if group.weights:
            _check_weights(group.weights, (*place, "weights"), review)
        inputs, outputs = group.input_activations, group.output_activations
        if inputs and inputs.num_bits < 16 and not (formats and formats.blocked):
            weights = formats.weights if formats else "unquantized"
            _check_inputs(inputs, weights, (*place, "input_activations"), review)
        # Early releases describe the KV cache as the outputs of these two.
        is_cache = all(t.rstrip("$").endswith(("k_proj", "v_proj")) for t in group.targets)
        if outputs and not (is_cache and outputs.name == "fp8" and not outputs.dynamic):
            waiver: Waiver | None = "activations" if outputs.dynamic is True else None
            review.refuse((*place, "output_activations"), "quantized outputs", waiver)


def _check_weights(weights: Numbers, place: Place, review: Review) -> None:
    if weights.symmetric is False:
        review.refuse((*place, "symmetric"), "weights with zero points")
    if weights.actorder not in (None, False, "weight", "static"):
        review.refuse((*place, "actorder"), "columns that are grouped out of order")
    if weights.name == "nvfp4":
        check_nvfp4_block(weights.group_size, (*place, "group_size"), review)
    elif weights.name == "fp8" and weights.strategy not in (None, "tensor", "channel", "block"):
        review.refuse((*place, "strategy"), f"FP8 weights scaled by {brief(weights.strategy)}")


def _check_inputs(inputs: Numbers, weights: str, place: Place, review: Review) -> None:
    # Stored zero points, and stored scales other than one for a module, cannot be left out.
    if_dynamic: Waiver | None = "activations" if inputs.dynamic is True else None
    if inputs.symmetric is False:
        review.refuse((*place, "symmetric"), "activations with zero points", if_dynamic)
    if inputs.name != weights:
        review.refuse(place, f"{inputs.name} activations with {weights} weights", "activations")
    elif inputs.name == "nvfp4":
        check_nvfp4_block(inputs.group_size, (*place, "group_size"), review, "activations")
        if inputs.scale_dtype and not inputs.scale_dtype.endswith("float8_e4m3fn"):
            what = f"block scales of the type {brief(inputs.scale_dtype)}"
            review.refuse((*place, "scale_dtype"), what, "activations")
    elif inputs.strategy not in (None, "tensor", "token"):
        what = f"activations scaled by {brief(inputs.strategy)}"
        review.refuse((*place, "strategy"), what, if_dynamic)


def check_kv_scheme(scheme: Numbers | str | None, review: Review, within: Place = ()) -> None:
    if not isinstance(scheme, Numbers) or scheme.name != "fp8":  # another is refused by its name
        return
    place = (*within, "kv_cache_scheme")
    if scheme.dynamic:
        review.refuse((*place, "dynamic"), "KV scales that are found at run time", "kv_cache")
    if scheme.symmetric is False:
        review.refuse((*place, "symmetric"), "a KV cache with zero points", "kv_cache")
    if scheme.strategy not in (None, "tensor"):
        review.refuse((*place, "strategy"), f"KV scales by {brief(scheme.strategy)}", "kv_cache")


def kv_format(value: Numbers | str | None) -> str | None:
    name = value.name if isinstance(value, Numbers) else (value or "").strip().lower()
    return None if name in ("", "none", "null") else name

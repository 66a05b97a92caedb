"""Intel AutoRound: an allow list of blocks, and overrides by name or unmarked regex."""

from typing import Any

from trtq.checkpoint.dialects.common import Fp8Keys, check_nvfp4_block, one_block
from trtq.checkpoint.dialects.keys import Place, QuantSection, Review
from trtq.checkpoint.scheme import Formats, Rule, Scheme, is_regex
from trtq.core.schema import Count, parse
from trtq.formats import FORMATS

_TUNING = frozenset(
    {"amp", "batch_size", "dataset", "gradient_accumulate_steps", "iters", "lr", "minmax_lr"}
    | {"enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext"}
    | {"low_gpu_mem_usage", "nsamples", "seqlen", "seed", "scale_dtype"}
    | {"sym", "act_sym"}  # its FP8 and NVFP4 have no zero points, whatever these say
)


class _Settings(QuantSection):
    bits: int | None = None
    data_type: str | None = None
    group_size: int | tuple[Count, Count] | None = None
    act_bits: int | None = None
    act_data_type: str | None = None
    act_group_size: int | None = None
    act_dynamic: bool | None = None
    harmless = _TUNING | {"in_blocks", "fixed_by_user"}


class _AutoRoundConfig(_Settings, Fp8Keys):
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, _Settings] | None = None
    static_kv_dtype: str | None = None
    static_kv_granularity: str | None = None
    static_attention_dtype: str | None = None
    harmless = (
        _TUNING
        | {"quant_method", "autoround_version", "provider", "packing_format", "backend"}
        | {"quant_block_list", "to_quant_block_names", "supported_types", "activation_scheme"}
        | {"static_attention_granularity"}
    )


def _name(kind: str, bits: int) -> str:
    kind = kind.lower()
    if "e5m2" in kind:
        return "fp8_e5m2"
    prefixes = {"nv_fp": "nvfp", "mx_fp": "mxfp", "fp": "fp", "float": "fp"}
    return next((new for old, new in prefixes.items() if kind.startswith(old)), "int") + str(bits)


def _formats(
    config: _AutoRoundConfig, override: _Settings, place: Place, review: Review
) -> Formats | None:
    stated = {key: value for key, value in vars(override).items() if value is not None}
    settings = config.model_copy(update=stated)
    bits, kind, act_bits = settings.bits or 4, settings.data_type or "int", settings.act_bits or 16
    if bits >= 16:
        return None
    weights = _name(kind, bits)
    inputs = _name(settings.act_data_type or kind, act_bits) if act_bits < 16 else None
    dynamic = inputs == "fp8" and bool(settings.act_dynamic)
    blocked = weights == "fp8" and isinstance(settings.group_size, tuple)
    if isinstance(settings.group_size, tuple):
        dynamic = dynamic and settings.act_group_size == settings.group_size[1]
    if weights not in FORMATS:  # it is refused by its name
        return Formats(weights, inputs)

    def at(key: str) -> Place:
        return (*place, key) if key in stated else (key,)

    if weights == "nvfp4":
        check_nvfp4_block(settings.group_size, at("group_size"), review)
    if inputs and not blocked:
        if inputs != weights:
            key = "act_bits" if act_bits != bits else "act_data_type"
            review.refuse(at(key), f"{inputs} activations with {weights} weights", "activations")
        elif inputs == "nvfp4":
            check_nvfp4_block(settings.act_group_size, at("act_group_size"), review, "activations")
        elif dynamic and (settings.act_group_size or 0) > 0:
            review.refuse(at("act_group_size"), "FP8 activations in groups", "activations")
    return Formats(weights, inputs, dynamic, blocked)


def _static_format(dtype: str | None) -> str | None:
    """The name is AutoRound's or torch's. A type that is not quantized gives None."""
    name = (dtype or "").lower().removeprefix("torch.")
    if name in ("fp8", "float8", "fp8_e4m3", "float8_e4m3fn"):
        return "fp8"
    return None if name in ("", "none") or name.endswith(("16", "32")) else name


def read(document: dict[str, Any], file: str) -> Scheme:
    config, review = parse(_AutoRoundConfig, document, file), Review(file)
    review.check_keys(config)
    config.check_fp8_keys(review)
    overall = _formats(config, _Settings(), (), review)
    overrides = config.extra_config or {}
    rules = [
        Rule(
            key,
            "search" if is_regex(key) else "component",
            _formats(config, override, ("extra_config", key), review),
            "extra_config",
        )
        for key, override in overrides.items()
    ]
    rules.sort(key=lambda rule: rule.how == "search")  # names win over regular expressions
    rules += config.excluded("skip")

    blocks = config.block_name_to_quantize or []
    blocks = blocks.split(",") if isinstance(blocks, str) else blocks
    rules += [Rule(block.strip(), "prefix", overall, "block_name_to_quantize") for block in blocks]

    kv_cache = _static_format(config.static_kv_dtype)
    if kv_cache and config.static_kv_granularity not in (None, "tensor"):
        review.refuse(("static_kv_granularity",), "several KV scales in a layer", "kv_cache")
    if _static_format(config.static_attention_dtype):
        review.refuse(("static_attention_dtype",), "quantized queries", "activations")
    sizes = [config.weight_block_size, *(s.group_size for s in (config, *overrides.values()))]
    return Scheme(
        "autoround",
        file,
        None if blocks else overall,
        tuple(rules),
        kv_cache,
        one_block([size for size in sizes if isinstance(size, tuple)], "group_size", review),
        unlisted="it is outside `block_name_to_quantize`",
        objections=review.objections,
    )

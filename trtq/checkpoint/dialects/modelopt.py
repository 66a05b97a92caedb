"""NVIDIA ModelOpt: the nested hf_quant_config.json, and the flat copy in config.json."""

from typing import Any

from trtq.checkpoint.dialects.common import (
    ConfigGroup,
    Fp8Keys,
    Numbers,
    check_groups,
    check_kv_scheme,
    check_nvfp4_block,
    kv_format,
    one_block,
)
from trtq.checkpoint.dialects.keys import Place, QuantSection, Review
from trtq.checkpoint.scheme import Formats, Rule, Scheme
from trtq.core.schema import parse
from trtq.formats.nvfp4 import NVFP4_BLOCK, W4A8

ALGORITHMS = {
    "fp8": Formats("fp8", "fp8"),
    "fp8_per_channel_per_token": Formats("fp8", "fp8", dynamic=True),
    "fp8_pb_wo": Formats("fp8", None, blocked=True),
    "fp8_pb_real": Formats("fp8", None, blocked=True),
    "fp8_block_scales": Formats("fp8", "fp8", dynamic=True, blocked=True),
    "nvfp4": Formats("nvfp4", "nvfp4"),
    "nvfp4_awq": Formats("nvfp4", "nvfp4"),
    "w4a16_nvfp4": Formats("nvfp4", None),
}
_GGML_KEYS = frozenset(("packing", "effective_bits", "block_payload_bytes"))  # refused by name


class _Layer(QuantSection):
    quant_algo: str | None = None
    group_size: int | None = None
    pre_quant_scale: bool | None = None
    harmless = _GGML_KEYS


class _Group(ConfigGroup):
    harmless = ConfigGroup.harmless | _GGML_KEYS | {"quant_algo", "group_size"}


class _ModelOptConfig(_Layer, Fp8Keys):
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Numbers | str | None = None
    kv_cache_quantized_layers: dict[str, _Layer] | None = None
    quantized_layers: dict[str, _Layer] | None = None
    config_groups: dict[str, _Group] | None = None
    harmless = (
        _Layer.harmless
        | {"quant_method", "producer", "moe_quant_algo", "activation_scheme", "smoothquant_val"}
        | {"kv_cache_schema_version", "kv_cache_deployment_supported", "mamba_ssm_cache_dtype"}
    )


class _Wrapper(QuantSection):
    """hf_quant_config.json has these keys around its settings."""

    harmless = frozenset(("quantization", "producer", "quant_method"))


def wrote(document: dict[str, Any], method: str) -> bool:
    nested = document.get("quantization")
    body = nested if isinstance(nested, dict) else document
    return method.startswith("modelopt") or "quant_algo" in body or "kv_cache_quant_algo" in body


def _formats(layer: _Layer, place: Place, review: Review) -> Formats | None:
    name = (layer.quant_algo or "").strip().lower()
    if name in ("", "none", "null", "mixed_precision"):
        return None
    place, code = (*place, "quant_algo"), "format-unsupported"
    if name == W4A8:  # its input scales are for FP8, and would be wrong for NVFP4
        what = "W4A8_NVFP4_FP8: FP8 activations, and FP4 weights"
        if layer.group_size == NVFP4_BLOCK:
            review.refuse(place, what, "activations", code)
            return Formats("nvfp4", "fp8")
        review.refuse(place, f"{what} in blocks of {layer.group_size or 32}", None, code)
    elif name == "nvfp4_svd":
        review.refuse(place, "NVFP4_SVD: a low-rank branch beside each weight", None, code)
    formats = ALGORITHMS.get(name) or Formats(name, None)
    if formats.weights == "nvfp4":
        check_nvfp4_block(layer.group_size, (*place[:-1], "group_size"), review)
    return formats


def _fp8_block(config: _ModelOptConfig, review: Review) -> tuple[int, int]:
    blocks = [
        (layer.group_size, layer.group_size)
        for layer in (config, *(config.quantized_layers or {}).values())
        if (layer.quant_algo or "").lower().startswith("fp8_pb") and layer.group_size
        if layer.group_size > 0
    ]
    if config.weight_block_size:
        blocks.append(config.weight_block_size)
    return one_block(blocks, "group_size", review)


def _kv_cache(config: _ModelOptConfig, place: Place, review: Review) -> str | None:
    check_kv_scheme(config.kv_cache_scheme, review, place)
    overall = kv_format(config.kv_cache_quant_algo) or kv_format(config.kv_cache_scheme)
    for name, layer in (config.kv_cache_quantized_layers or {}).items():
        if overall in (None, "fp8") and (own := kv_format(layer.quant_algo)) != "fp8":
            what = f"a layer whose KV cache is {own or 'unquantized'}"
            review.refuse((*place, "kv_cache_quantized_layers", name), what, "kv_cache")
    return overall


def read(document: dict[str, Any], file: str) -> Scheme:
    config, review = (
        parse(_ModelOptConfig, document.get("quantization", document), file),
        Review(file),
    )
    place = ("quantization",) if "quantization" in document else ()
    if place:
        review.check_keys(parse(_Wrapper, document, file))
    review.check_keys(config, place)
    config.check_fp8_keys(review, place)
    # To transformers 5, and so to ModelOpt, all the experts of a layer are one module.
    rules = [
        rule._replace(how="subtree")
        if rule.how == "glob" and rule.pattern.endswith(".experts")
        else rule
        for rule in config.excluded("glob")
    ]
    rules += [
        Rule(
            name,
            "parent",
            _formats(layer, (*place, "quantized_layers", name), review),
            "quantized_layers",
        )
        for name, layer in (config.quantized_layers or {}).items()
    ]
    default, groups = _formats(config, place, review), config.config_groups or {}
    if config.quant_algo is None and groups:
        default = next(iter(groups.values())).formats
    # ModelOpt derives the groups from the algorithms, and describes these ones wrongly or in part.
    layers = (config, *(config.quantized_layers or {}).values())
    if {(layer.quant_algo or "").lower() for layer in layers}.isdisjoint(("nvfp4_awq", W4A8)):
        check_groups(groups, review, place)
    return Scheme(
        "modelopt",
        file,
        default,
        tuple(rules),
        _kv_cache(config, place, review),
        _fp8_block(config, review),
        unlisted="`quantized_layers` does not list it",
        objections=review.objections,
        pre_scaled=any(layer.pre_quant_scale for layer in layers),
    )

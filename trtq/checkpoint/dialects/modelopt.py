"""NVIDIA ModelOpt: the nested hf_quant_config.json, and the flat copy in config.json."""

from typing import Any

from trtq.checkpoint.dialects.common import Exclusions, Group, Numbers, kv_format
from trtq.checkpoint.scheme import DEFAULT_EXCLUSIONS, Formats, Rule, Scheme
from trtq.core.schema import Schema, parse

_ALGORITHMS = {
    "fp8": Formats("fp8", "fp8"),
    "fp8_per_channel_per_token": Formats("fp8", "fp8", dynamic=True),
    "fp8_pb_wo": Formats("fp8", None, blocked=True),
    "fp8_block_scales": Formats("fp8", "fp8", dynamic=True, blocked=True),
    "nvfp4": Formats("nvfp4", "nvfp4"),
    "w4a16_nvfp4": Formats("nvfp4", None),
}
# ModelOpt's own defaults, and the one module that latent attention never runs as a GEMM.
_LEFT_ALONE = ("*lm_head", "*.linear_attn.in_proj_[ab]", "*.kv_b_proj")


class _Layer(Schema):
    quant_algo: str | None = None


class _Config(Exclusions):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Numbers | str | None = None
    quantized_layers: dict[str, _Layer] | None = None
    config_groups: dict[str, Group] | None = None


def wrote(document: dict[str, Any], method: str) -> bool:
    nested = document.get("quantization")
    body = nested if isinstance(nested, dict) else document
    return method.startswith("modelopt") or "quant_algo" in body or "kv_cache_quant_algo" in body


def _formats(algorithm: str | None) -> Formats | None:
    name = (algorithm or "").strip().lower()
    if name in ("", "none", "null", "mixed_precision"):
        return None
    return _ALGORITHMS.get(name, Formats(name, None))


def intended(format_: str, kv_cache: str, exclude: list[str]) -> Scheme:
    """What the `quantize` stage will write."""
    rules = [Rule(glob, "subtree", None, "quantize.exclude") for glob in exclude]
    rules += [Rule(glob, "glob", None, DEFAULT_EXCLUSIONS) for glob in _LEFT_ALONE]
    kv = "fp8" if kv_cache == "fp8" else None
    return Scheme("modelopt", "the `quantize` section", _ALGORITHMS[format_], tuple(rules), kv)


def read(document: dict[str, Any], file: str) -> Scheme:
    config = parse(_Config, document.get("quantization", document), file)
    # To transformers 5, and so to ModelOpt, all the experts of a layer are one module.
    rules = [
        rule._replace(how="subtree")
        if rule.how == "glob" and rule.pattern.endswith(".experts")
        else rule
        for rule in config.excluded("glob")
    ]
    rules += [
        Rule(name, "parent", _formats(layer.quant_algo), "quantized_layers")
        for name, layer in (config.quantized_layers or {}).items()
    ]
    default = _formats(config.quant_algo)
    if config.quant_algo is None and config.config_groups:
        default = next(iter(config.config_groups.values())).formats
    return Scheme(
        "modelopt",
        file,
        default,
        tuple(rules),
        kv_format(config.kv_cache_quant_algo) or kv_format(config.kv_cache_scheme),
        unlisted="`quantized_layers` does not list it",
    )

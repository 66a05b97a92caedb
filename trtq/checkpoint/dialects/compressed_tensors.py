"""compressed-tensors, which llm-compressor writes."""

from typing import Any

from trtq.checkpoint.dialects.common import (
    ConfigGroup,
    Exclusions,
    Numbers,
    check_groups,
    check_kv_scheme,
    kv_format,
    listed,
    one_block,
)
from trtq.checkpoint.dialects.keys import QuantSection, Review
from trtq.checkpoint.scheme import Scheme
from trtq.core.schema import parse


class _Application(QuantSection):
    location: str
    harmless = frozenset(("targets", "ignore", "inverse"))


class _Transform(QuantSection):
    apply: list[_Application] = []  # noqa: RUF012
    harmless = frozenset(
        ("type", "head_dim", "block_size", "precision", "randomize", "requires_grad")
    )


class _Transforms(QuantSection):
    config_groups: dict[str, _Transform] | None = None


class _Sparsity(QuantSection):
    format: str = "dense"
    harmless = frozenset(
        ("targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass")
    )


class _ExpertSparsity(QuantSection):
    method: str = "prune"
    harmless = frozenset(("num_experts",))


class _CompressedTensorsConfig(Exclusions):
    config_groups: dict[str, ConfigGroup] | None = None
    kv_cache_scheme: Numbers | str | None = None
    transform_config: _Transforms | None = None
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: _ExpertSparsity | None = None
    harmless = frozenset(
        {"quant_method", "version", "provider", "format", "quantization_status"}
        | {"global_compression_ratio", "run_compressed", "dequantize"}
    )


def _check_structure(config: _CompressedTensorsConfig, review: Review) -> None:
    transforms = config.transform_config.config_groups if config.transform_config else None
    for name, transform in (transforms or {}).items():
        # A rotation of the weights alone is already in the stored tensors.
        if any(use.location not in ("weight_input", "weight_output") for use in transform.apply):
            review.refuse(
                ("transform_config", "config_groups", name), "rotations of the activations"
            )
    if config.sparsity_config and config.sparsity_config.format != "dense":
        review.refuse(("sparsity_config", "format"), "weights that are stored sparse")
    if config.moe_sparsity_config and config.moe_sparsity_config.method != "prune":
        review.refuse(("moe_sparsity_config", "method"), "constants in the place of some experts")


def read(document: dict[str, Any], file: str) -> Scheme:
    config, review = parse(_CompressedTensorsConfig, document, file), Review(file)
    review.check_keys(config)
    _check_structure(config, review)
    check_groups(config.config_groups or {}, review)
    check_kv_scheme(config.kv_cache_scheme, review)
    groups = list((config.config_groups or {}).values())
    targets = [
        listed(target, "exact", group.formats, "targets")
        for group in groups
        for target in group.targets
        if target != "Linear"
    ]
    # The producer's priority: exact names, then regular expressions, then the class name.
    targets.sort(key=lambda rule: rule.how != "exact")
    blocks = [g.weights.block_structure for g in groups if g.weights and g.weights.block_structure]
    return Scheme(
        "compressed-tensors",
        file,
        next((group.formats for group in groups if "Linear" in group.targets), None),
        (*config.excluded("exact"), *targets),
        kv_format(config.kv_cache_scheme),
        one_block(blocks, "block_structure", review),
        unlisted="no group's `targets` names it",
        objections=review.objections,
    )

"""compressed-tensors, which llm-compressor writes."""

import re
from typing import Any

from trtq.checkpoint.dialects.common import Exclusions, Group, Numbers, kv_format, listed
from trtq.checkpoint.scheme import Scheme
from trtq.core.findings import Fault
from trtq.core.schema import parse


class _Config(Exclusions):
    config_groups: dict[str, Group] | None = None
    kv_cache_scheme: Numbers | str | None = None
    transform_config: dict[str, Any] | None = None


def read(document: dict[str, Any], file: str) -> Scheme:
    config = parse(_Config, document, file)
    # A rotation of the weights alone is already in the stored tensors.
    places = re.findall(r"'location': '(\w+)'", str(config.transform_config))
    if any(not place.startswith("weight_") for place in places):
        raise Fault(
            "option-unsupported",
            f"{file} has a `transform_config`: rotations that trtq does not apply to activations.",
        )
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
        blocks[0] if blocks else Scheme.fp8_block,
        unlisted="no group's `targets` names it",
    )

"""Intel AutoRound: an allow list of blocks, and overrides by name or unmarked regex."""

from typing import Any

from trtq.checkpoint.scheme import Formats, Rule, Scheme, is_regex
from trtq.core.schema import Schema, parse


class _Settings(Schema):
    bits: int | None = None
    data_type: str | None = None
    act_bits: int | None = None
    act_dynamic: bool | None = None


class _Config(_Settings):
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, _Settings] | None = None
    static_kv_dtype: str | None = None


def _formats(config: _Config, override: _Settings) -> Formats | None:
    settings = config.model_copy(update=override.model_dump(exclude_none=True))
    bits, kind = settings.bits or 4, (settings.data_type or "int").lower()
    if bits >= 16:
        return None
    prefixes = {"nv_fp": "nvfp", "mx_fp": "mxfp", "fp": "fp", "float": "fp"}
    name = next((new for old, new in prefixes.items() if kind.startswith(old)), "int") + str(bits)
    if (settings.act_bits or 16) >= 16:
        return Formats(name, None)
    return Formats(name, name, name == "fp8" and bool(settings.act_dynamic))


def read(document: dict[str, Any], file: str) -> Scheme:
    config = parse(_Config, document, file)
    rules = [
        Rule(
            key,
            "search" if is_regex(key) else "component",
            _formats(config, override),
            "extra_config",
        )
        for key, override in (config.extra_config or {}).items()
    ]
    rules.sort(key=lambda rule: rule.how == "search")  # names win over regular expressions

    overall = _formats(config, _Settings())
    blocks = config.block_name_to_quantize or []
    blocks = blocks.split(",") if isinstance(blocks, str) else blocks
    rules += [Rule(block.strip(), "prefix", overall, "block_name_to_quantize") for block in blocks]
    kv_cache = "fp8" if "8" in (config.static_kv_dtype or "") else None
    return Scheme(
        "autoround",
        file,
        None if blocks else overall,
        tuple(rules),
        kv_cache,
        unlisted="it is outside `block_name_to_quantize`",
    )

"""Quantization configs, told apart by their content and never by their file name."""

from typing import Any

from trtq.checkpoint.dialects import autoround, compressed_tensors, modelopt, others
from trtq.checkpoint.scheme import Scheme
from trtq.core.findings import Fault


def read_scheme(document: object, file: str) -> Scheme:
    if not isinstance(document, dict):
        raise Fault("config-invalid", f"{file}: the quantization config should be a mapping.")
    method = str(document.get("quant_method") or "").strip().lower().replace("_", "-")
    if modelopt.wrote(document, method):
        return modelopt.read(document, file)
    if "auto-round" in method or "autoround_version" in document:
        return autoround.read(document, file)
    if method == "compressed-tensors" or "config_groups" in document:
        return compressed_tensors.read(document, file)
    if method == "fp8":
        return others.read_transformers_fp8(document, file)
    return others.read_other(document, method, file)


def embedded_in(config: dict[str, Any]) -> object | None:
    """The quantization config inside a model's config.json."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(holder, dict) and holder.get(key):
                found: object = holder[key]
                return found
    return None

"""ModelOpt's settings for each format and calibration."""

import copy
from typing import Any

_PRESETS = {
    "fp8": "FP8_DEFAULT_CFG",
    "fp8_per_channel_per_token": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8_pb_wo": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "w4a16_nvfp4": "W4A16_NVFP4_CFG",
}
_NOTHING = {"quantizer_name": "*", "enable": False}
# These choose NVFP4's block scales, which must then be kept rather than found again at export.
_KEEP_BLOCK_SCALES = ("mse", "local_hessian", "gptq")


def quantizers(format_: str, algorithm: str = "max", block: int = 128) -> list[dict[str, Any]]:
    """The entries that give any module this format. A preset's others exclude modules by name."""
    import modelopt.torch.quantization as mtq

    entries = [
        copy.deepcopy(entry)
        for entry in getattr(mtq, _PRESETS[format_])["quant_cfg"]
        if entry.get("cfg")
    ]
    weights = next(e["cfg"] for e in entries if e["quantizer_name"] == "*weight_quantizer")
    if format_ == "fp8_pb_wo":
        weights["block_sizes"] = {-1: block, -2: block}
    elif "nvfp4" in format_ and algorithm in _KEEP_BLOCK_SCALES:
        weights["block_sizes"]["type"] = "static"
    return entries


def candidate(format_: str) -> dict[str, Any]:
    """A format as a search tries it."""
    return {"quant_cfg": [_NOTHING, *quantizers(format_)], "algorithm": "max"}


def settings(formats: dict[str, str], algorithm: str, block: int, kv_cache: bool) -> dict[str, Any]:
    """`formats` are by the loaded model's names."""
    import modelopt.torch.quantization as mtq

    entries = [_NOTHING]
    for name, format_ in formats.items():
        entries += [
            entry | {"quantizer_name": f"{name}.{entry['quantizer_name']}"}
            for entry in quantizers(format_, algorithm, block)
        ]
    if kv_cache:
        entries += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
        entries += [_NOTHING | {"quantizer_name": tower} for tower in ("*vis*", "*audio*")]
    # The sweep tries each FP8 value as a block's scale, and leaves FP8 modules as they are.
    sweep = {"fp8_scale_sweep": any("nvfp4" in format_ for format_ in formats.values())}
    methods = {
        "mse": {"method": "mse", **sweep},
        "local_hessian": {"method": "local_hessian", **sweep},
        "awq": "awq_lite",
    }
    return {"quant_cfg": entries, "algorithm": methods.get(algorithm, algorithm)}

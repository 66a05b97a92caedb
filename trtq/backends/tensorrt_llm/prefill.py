"""How many of a prompt's tokens TensorRT-LLM takes in one step, which sizes its activations."""

from collections.abc import Iterable

from trtq.backends.tensorrt_llm import releases
from trtq.backends.tensorrt_llm.route import ExportRoute

STEP_TOKENS = 8192


def has_fp8_attention(route: ExportRoute, modules: Iterable[str], kv_dtype: str) -> bool:
    """An engine's FP8 attention writes o_proj's quantized input, so each must take one."""
    outputs = [name for name in modules if name.endswith(".o_proj")]
    return (
        kv_dtype == "fp8"
        and len(set(route.algorithms.values())) == 1
        and all(name in route.algorithms for name in outputs)
    )


def why_unchunked(
    route: ExportRoute, family: str, sm: int, modules: Iterable[str], kv_dtype: str
) -> str | None:
    """Why a prompt cannot be fed in chunks, if it cannot."""
    if route.name == "engines":
        if kv_dtype == "fp8" and not has_fp8_attention(route, modules, kv_dtype):
            return "an engine with an FP8 KV cache needs one format, and every o_proj in it"
    elif family == "deepseek_v3":
        chunked = [100, 103]
        if releases.reaches(route.version, releases.CHUNKED_MLA_BEYOND_SM100):
            chunked += [90, 120]
        elif route.version.startswith("1.2."):  # the candidates of 1.3 lost it for a while
            chunked.append(90)
        if sm not in chunked:
            return f"this release does not list that for latent attention on sm_{sm}"
    elif "qwen3_5" in family and not releases.reaches(route.version, releases.CHUNKED_QWEN3_5):
        return f"it is listed for Qwen3.5 from {releases.CHUNKED_QWEN3_5} on"
    return None

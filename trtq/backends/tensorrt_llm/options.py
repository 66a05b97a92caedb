"""llm_api.yaml: arguments of `tensorrt_llm.LLM`, which `trtllm-serve` takes as a file."""

from typing import Any

from trtq.backends.tensorrt_llm import releases
from trtq.backends.tensorrt_llm.prefill import STEP_TOKENS, why_unchunked
from trtq.backends.tensorrt_llm.route import route_of
from trtq.config import LimitsSection
from trtq.core.declarations import Inventory
from trtq.core.gpus import FP4_SM
from trtq.planning.plan import Plan

_GUIDED = {"guided_decoding_backend": "xgrammar"}  # for JSON schemas


def is_chunked(plan: Plan) -> bool:
    family, sm = plan.architecture or "", plan.target.gpu.sm
    return not why_unchunked(route_of(plan), family, sm, plan.modules, plan.kv_cache.dtype)


def step_tokens(plan: Plan, limits: LimitsSection) -> int:
    """`max_num_tokens`. Without chunked prefill, a longer prompt would be refused."""
    return STEP_TOKENS if is_chunked(plan) else max(STEP_TOKENS, limits.max_seq_len)


def attention_windows(inventory: Inventory, limits: LimitsSection) -> list[int]:
    """List each layer's window, if any has one. An engine does not know its own."""
    if not any(cache.window for cache in inventory.caches):
        return []
    longest = limits.max_seq_len
    return [min(cache.window or longest, longest) for cache in inventory.caches]


def engine_options(plan: Plan, inventory: Inventory, limits: LimitsSection) -> dict[str, Any]:
    """The engines' own config has the rest."""
    chunked = is_chunked(plan)
    cache: dict[str, Any] = {"enable_block_reuse": chunked}  # both need paged context attention
    if windows := attention_windows(inventory, limits):
        cache["max_attention_window"] = windows
    return {"enable_chunked_prefill": chunked, "kv_cache_config": cache, **_GUIDED}


def runtime_options(plan: Plan, inventory: Inventory, limits: LimitsSection) -> dict[str, Any]:
    parallel, tokens = plan.target.parallel, step_tokens(plan, limits)
    cache: dict[str, Any] = {"dtype": "fp8" if plan.kv_cache.dtype == "fp8" else "auto"}
    if inventory.states:  # state cannot be shared by prefix, and `auto` may mean 16 bits
        cache |= {"enable_block_reuse": False, "mamba_ssm_cache_dtype": "float32"}
    options: dict[str, Any] = {
        "tensor_parallel_size": parallel.tensor,
        "pipeline_parallel_size": parallel.pipeline,
        "max_batch_size": limits.max_batch_size,
        "max_seq_len": limits.max_seq_len,
        "max_num_tokens": tokens,
        "kv_cache_config": cache,
        **_GUIDED,
    }
    if tokens < limits.max_seq_len:
        options["enable_chunked_prefill"] = True
    if not releases.reaches(route_of(plan).version, "1.1"):  # the default sampler of 1.0 is greedy
        options["enable_trtllm_sampler"] = True
    if any(module.kind == "expert" for module in inventory.modules.values()):
        options["moe_expert_parallel_size"] = parallel.expert
    return options | _kernels(plan)


def _kernels(plan: Plan) -> dict[str, Any]:
    """The backends that the runtime takes only when it is told to."""
    sm, options = plan.target.gpu.sm, {}
    packed = {module.kind for module in plan.modules.values() if module.weights == "nvfp4"}
    experts = {
        route_of(plan).algorithms.get(name)
        for name, module in plan.modules.items()
        if module.kind == "expert" and not module.left_out
    }
    if packed and sm < FP4_SM:
        options["nvfp4_gemm_config"] = {"allowed_backends": ["marlin"]}
    if "expert" in packed and sm < FP4_SM:
        return options | {"moe_config": {"backend": "MARLIN"}}
    if "FP8_BLOCK_SCALES" in experts and sm in (100, 103):
        # The default, CUTLASS, has no such kernel here. DEEPGEMM has no other, so mixed layers
        # have a better chance with TRTLLM, and the plan warns of them.
        return {"moe_config": {"backend": "DEEPGEMM" if len(experts) == 1 else "TRTLLM"}}
    return options

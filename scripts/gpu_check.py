"""Run every check that needs a GPU, and print a table.

    python scripts/gpu_check.py [--only TEXT] [--executor reference] [BUNDLE...]

It checks and times every kernel through its plugin, as scripts/kernel_check.py does.
For each installed backend it builds a small model of each family and format, runs the engines
against the reference executor, runs a ragged batch, and times decoding. It times both forms of the
portable decode attention. A bundle that is named is checked too, and timed beside transformers.
It needs no network. Exit status: 0 passed, 1 a check failed, 3 none could run.

`--executor reference` rehearses the script on the CPU, which says nothing about a GPU.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))  # runs from a checkout, installed or not

import kernel_check
import numpy as np
import torch
from synthetic_checkpoint import write_checkpoint

import trtq
from trtq import gpus, verify
from trtq.bundle import Bundle, Check
from trtq.cli.bundle_view import show_checks
from trtq.errors import installed
from trtq.graph import attention
from trtq.runtime.availability import why_no_cuda
from trtq.runtime.executor import Executor
from trtq.runtime.reference import ReferenceExecutor
from trtq.runtime.runner import Row, Runner
from trtq.runtime.session import open_executor

BASE = {
    **{"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64},
    **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 20},
    "qwen3_moe": {},
    "nemotron_h": {
        **{"hybrid_override_pattern": "ME*-", "moe_latent_size": 128, "n_groups": 2},
        **{"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 64},
    },
    "glm4_moe_lite": {
        **{"q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 64},
        **{"qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
    },
    "mimo_v2_flash": {
        **{"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window": 20},
        **{"head_dim": 192, "v_head_dim": 128},
    },
    "qwen3_5": {
        **{"full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 16},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    },
}
# Unquantized activations leave little rounding noise, so those cases are the sharpest.
CASES = [
    *(
        (family, "FP8", activations)
        for family in FAMILIES
        for activations in ("auto", "unquantized")
    ),
    *(("llama", algorithm, "auto") for algorithm in ("NVFP4", "W4A16_NVFP4", "NONE")),
    ("mistral", "FP8 without KV scales", "auto"),  # a plugin gets one constant as two inputs
    *((family, "NVFP4", "auto") for family in ("mimo_v2_flash", "qwen3_5")),
]


def build_case(
    folder: Path, backend: str, family: str, algorithm: str, activations: str, **sizes: int
) -> Path:
    configs = folder / "configs"
    configs.mkdir(parents=True)
    kv_cache = (
        "FP8" if activations == "auto" and algorithm in ("FP8", "NVFP4", "W4A16_NVFP4") else None
    )
    quantization = {
        "quant_algo": algorithm.split()[0],
        "kv_cache_quant_algo": kv_cache,
        "ignore": ["lm_head"],
    }
    config = (
        BASE
        | FAMILIES[family]
        | sizes
        | {"model_type": family, "quantization_config": quantization}
    )
    (configs / "config.json").write_text(json.dumps(config))
    write_checkpoint(configs, folder / "model")
    forced = {"kv_cache": "fp8"} if " " in algorithm else {}
    settings: dict[str, Any] = {
        "target": {"backend": backend},
        "precision": {"activations": activations} | forced,
    }
    settings["limits"] = {"max_seq_len": 8448}
    return trtq.build(
        {"model": folder / "model", "output": folder / "bundle"} | settings, until="build"
    )


def ragged_logits(bundle: Bundle, executor: Executor, *, widen: bool = False) -> Any:
    """Three sequences of different lengths: prefilled with padding, then decoded together."""
    contract = bundle.manifest.contract
    count = min(3, contract.max_batch_size)
    runner = Runner(contract, executor, count, widen=widen)
    tokens = np.random.default_rng(0).integers(contract.vocab_size, size=(count, 48)).tolist()
    leases = [runner.pools.reserve(48) for _ in tokens]
    prompts = [
        Row(lease, ids[:n], n) for lease, ids, n in zip(leases, tokens, (37, 5, 2), strict=False)
    ]
    size = contract.max_prefill_batch
    steps = [runner.step(prompts[start : start + size]) for start in range(0, count, size)]
    for index in range(40, 44):
        steps.append(
            runner.step(
                [Row(lease, [ids[index]]) for lease, ids in zip(leases, tokens, strict=True)]
            )
        )
    return torch.cat(steps).cpu().numpy()


def tokens_per_second(step: Callable[[], object], steps: int, batch: int = 1) -> str:
    for _ in range(2):  # the first round warms up, and compiles TensorRT-RTX's kernels
        start = time.perf_counter()
        for _ in range(steps):
            step()
    return f"{batch * steps / (time.perf_counter() - start):,.0f} tokens/s at batch {batch}"


def decode_speed(
    bundle: Bundle, executor: Executor, steps: int, batch: int = 1, context: int = 0
) -> str:
    runner = Runner(bundle.manifest.contract, executor, batch)
    rows = [Row(runner.pools.reserve(context + 2 * steps), [1]) for _ in range(batch)]
    for row in rows:
        row.lease.position = context
    speed = tokens_per_second(lambda: runner.step(rows).argmax(-1).tolist(), steps, batch)
    return f"{speed} after {context:,} tokens"


def transformers_speed(bundle: Path, executor: str) -> Check:
    """The same architecture in bfloat16, with random weights, which cost the same time."""
    name = f"{bundle.name} in transformers"
    if not installed("transformers"):
        return Check(name=name, status="not run", detail="transformers is not installed")
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(bundle / "checkpoint", trust_remote_code=False)
    config.__dict__.pop("quantization_config", None)
    with torch.device("cuda" if executor == "engine" else "cpu"), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        token = torch.ones(1, 1, dtype=torch.long)
        cache = model(token, use_cache=True).past_key_values

        def step() -> int:
            return int(model(token, past_key_values=cache, use_cache=True).logits.argmax())

        speed = tokens_per_second(step, 64 if executor == "engine" else 2)
    return Check(name=name, status="passed", detail=speed)


def check_bundle(label: str, bundle: Bundle, executor_name: str) -> Iterator[Check]:
    if executor_name == "engine":
        yield verify.check_engines(bundle, patient=True).model_copy(update={"name": label})
    executor = open_executor(bundle, executor_name)
    exact = ragged_logits(bundle, ReferenceExecutor(bundle, "float32"), widen=True)
    noise = ragged_logits(bundle, ReferenceExecutor(bundle, verify.noisy_mode(bundle)))
    yield verify.judge(label, "a ragged batch", ragged_logits(bundle, executor), exact, noise)
    speed = decode_speed(bundle, executor, 64 if executor_name == "engine" else 2)
    yield Check(name=label, status="passed", detail=f"{speed} on the {executor_name} executor")


def check_kernels(only: str) -> Iterator[Check]:
    if not (installed("triton") and installed("cuda")):
        yield Check(name="kernels", status="not run", detail="install triton and cuda-bindings")
        return
    for name, status, detail in kernel_check.check_kernels(only):
        yield Check.model_validate({"name": name, "status": status, "detail": detail})


def time_attention(folder: Path, executor: str) -> Iterator[Check]:
    """Decode attention as a sum over FP8 pages, beside the fused kernel on a 16-bit copy."""
    on_gpu = executor == "engine"
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128} if on_gpu else {}
    loads = ((1, 1024), (8, 8192)) if on_gpu else ((2, 40),)
    for form, heads in (("summed", attention.MOST_SUMMED_HEADS), ("fused", 0)):
        with (
            mock.patch.object(attention, "MOST_SUMMED_HEADS", heads),
            mock.patch.dict(os.environ, TRTQ_CACHE=str(folder / f"cache-{form}")),
        ):
            path = build_case(folder / form, "tensorrt-rtx", "llama", "FP8", "auto", **sizes)
        bundle = Bundle.open(path)
        for load in loads:
            speed = decode_speed(
                bundle, open_executor(bundle, executor), 64 if on_gpu else 2, *load
            )
            yield Check(name=f"tensorrt-rtx attention, {form}", status="passed", detail=speed)


def run_checks(bundles: list[Path], only: str, executor: str, folder: Path) -> Iterator[Check]:
    gpu = gpus.local_gpu()
    obstacle = why_no_cuda() if gpu else "this machine has no NVIDIA GPU"
    if obstacle and executor == "engine":
        yield Check(name="everything", status="not run", detail=obstacle)
        return
    if executor == "engine":
        yield from check_kernels(only)
    sm = gpu.sm if gpu else gpus.DEFAULT_SM
    # TensorRT-RTX does not list data-centre GPUs. Find out whether it runs on this one anyway:
    # last, in case it takes the process down, and without counting a no as a failure.
    unlisted = sm not in gpus.BACKEND_SMS["tensorrt-rtx"]
    gpus.BACKEND_SMS["tensorrt-rtx"] += (sm,)

    for backend in ("tensorrt", "tensorrt-rtx"):
        if obstacle := gpus.why_unusable(backend):
            yield Check(name=backend, status="not run", detail=obstacle)
            continue
        for case in CASES:
            label = f"{backend} {case[0]} {case[1]}" + " weight-only" * (case[2] != "auto")
            if only not in label:
                continue
            try:
                bundle = Bundle.open(build_case(folder / label, backend, *case))
                yield from check_bundle(label, bundle, executor)
            except (trtq.TrtqError, RuntimeError) as error:
                lacking = "target-unsupported" in str(error) or (unlisted and "rtx" in backend)
                yield Check(
                    name=label, status="not run" if lacking else "failed", detail=str(error)
                )
    try:
        if only in "tensorrt-rtx attention":
            yield from time_attention(folder, executor)
    except (trtq.TrtqError, RuntimeError) as error:
        status: Any = "not run" if unlisted else "failed"
        yield Check(name="tensorrt-rtx attention", status=status, detail=str(error))
    for path in bundles:
        try:
            yield from check_bundle(path.name, Bundle.open(path), executor)
            yield transformers_speed(path, executor)
        except (trtq.TrtqError, RuntimeError, ValueError) as error:
            yield Check(name=path.name, status="failed", detail=str(error))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bundles", nargs="*", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--executor", choices=["engine", "reference"], default="engine")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)

    checks = []
    with tempfile.TemporaryDirectory() as folder:
        for check in run_checks(
            arguments.bundles, arguments.only, arguments.executor, Path(folder)
        ):
            print(f"{check.name}: {check.status}: {check.detail}", file=sys.stderr)
            checks.append(check)
    gpu = gpus.local_gpu()
    where = f"{gpu.name}, sm_{gpu.sm}" if gpu else "No GPU"
    where = where if arguments.executor == "engine" else "A rehearsal on the CPU"
    print(f"{where}; torch {torch.__version__}")
    show_checks(checks)
    statuses = {check.status for check in checks}
    return 1 if "failed" in statuses else 0 if "passed" in statuses else 3


if __name__ == "__main__":
    sys.exit(main())

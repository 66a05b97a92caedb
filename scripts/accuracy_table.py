"""Quantize one model in several ways, and compare each with the original.

    python scripts/accuracy_table.py [--only TEXT] [--text FILE] [--tokens N] [--model MODEL]

It prints the tables of docs/accuracy.md. It needs the `quantize` extra and no GPU, and builds no
engines. For SmolLM2-135M it takes about an hour of one core.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trtq

ROWS: dict[str, dict[str, object]] = {
    "auto, 6 bits": {"format": "auto", "bits": 6},
    "nvfp4, plain": {"format": "nvfp4"},
    "nvfp4, attention excluded": {"format": "nvfp4", "exclude": ["*.self_attn"]},
    "fp8": {"format": "fp8"},
    "w4a16_nvfp4": {"format": "w4a16_nvfp4"},
    "auto, 5 bits": {"format": "auto", "bits": 5},
    "auto, 7 bits": {"format": "auto", "bits": 7},
    **{
        f"nvfp4 with {algorithm}": {"format": "nvfp4", "algorithm": algorithm}
        for algorithm in ("gptq", "awq", "mse", "local_hessian")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", action="append", help="a part of a row's name")
    parser.add_argument("--text", help="by default, the built-in one")
    parser.add_argument("--tokens", default="1024")
    given = parser.parse_args()
    options = ["--against", given.model, "--tokens", given.tokens, "--json"]
    options += ["--text", given.text] if given.text else []
    print("| quantize | Bits | KL | Same top token | Perplexity | Original's | Seconds |")
    for name, section in ROWS.items():
        if not any(part in name for part in given.only or [""]):
            continue
        with tempfile.TemporaryDirectory(prefix="trtq-") as scratch:
            config = {"model": given.model, "output": Path(scratch, "bundle")}
            config |= {"target": {"gpu": "sm_120"}, "quantize": section | {"eval_tokens": 0}}
            start = time.perf_counter()
            bundle = trtq.build(config, until="lower")
            seconds = time.perf_counter() - start
            command = [sys.executable, "-m", "trtq", "eval", str(bundle), *options]
            found = json.loads(subprocess.check_output([*command, "--executor", "reference"]))
            bits = json.loads((bundle / "manifest.json").read_text())["quantized"]["bits"]
        print(
            f"| {name} | {bits:.2f} | {found['kl']:.3f} ± {found['kl_error']:.3f} "
            f"| {found['top1_agreement']:.1%} | {found['perplexity']:.2f} "
            f"| {found['reference_perplexity']:.2f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

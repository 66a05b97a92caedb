"""Compile the kernels for each GPU generation, and show what the compiler made. Needs no GPU.

    python scripts/kernel_report.py [--sm 90 ...] [--only TEXT] [BUNDLE...]

It takes the kernels of the reference models' shapes, and those of any bundle that was lowered for
the tensorrt backend. It exits with 1 if one spills registers, loads weights, pages or state in
less than 128 bits, or multiplies matrices without tensor cores.
"""

import argparse
import functools
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import onnx
import torch
from support.kernels.cases import REFERENCE

from trtq.backends.tensorrt.plugins import with_plugins
from trtq.bundle.layout import graph_path
from trtq.bundle.store import Bundle
from trtq.core.contract import PHASES
from trtq_plugins.compiler import compile_kernel
from trtq_plugins.program import Kernel

PRODUCTS = ("linear", "experts", "attend", "scan_chunk", "delta_mixing", "delta_chunk")
STREAMING = ("linear", "experts", "attend", "conv1d", "scan_token", "delta_token")


def kernels(bundles: list[Path]) -> Iterator[tuple[str, Kernel]]:
    for name, (make, *_) in REFERENCE.items():
        with torch.device("meta"):
            program = make(dtype=torch.bfloat16).program()
        yield from ((name, kernel) for kernel in program.kernels.values())
    for bundle in map(Bundle.open, bundles):
        for phase in PHASES:
            graph = onnx.load(bundle.folder / graph_path(phase))
            for kernel in with_plugins(graph, bundle.manifest.contract, phase)[1].values():
                yield f"{bundle.manifest.model}, {phase}", kernel


def faults(kernel: Kernel, report: dict[str, Any]) -> list[str]:
    function, cores = kernel.function.partition(".")[2], " ".join(report["tensor_cores"])
    # A tile of a latent cache's rotary keys has only 64 bits for each thread.
    wanted_bits = 64 if kernel.constants.get("LATENT") else 128
    found = {
        "SPILLS": report["spilled_bytes"],
        "NARROW LOADS": function in STREAMING and (report["bulk_load_bits"] or 0) < wanted_bits,
        "NO TENSOR CORES": function in PRODUCTS and not cores,
        "NO FP8 TENSOR CORES": kernel.constants.get("FP8_INPUT")
        and not re.search("e4m3|f8f6f4", cores),
    }
    return [fault for fault, is_found in found.items() if is_found]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bundles", nargs="*", type=Path)
    parser.add_argument("--sm", type=int, action="append", help="default: 89, 90, 100 and 120")
    parser.add_argument("--only", default="", help="take the cases whose name holds this text")
    arguments = parser.parse_args()
    unique = {k.name: (case, k) for case, k in kernels(arguments.bundles) if arguments.only in case}
    jobs = [
        (case, k, sm) for sm in arguments.sm or (89, 90, 100, 120) for case, k in unique.values()
    ]

    print(f"{'sm':>3} {'case':36} {'kernel':12} registers spilled shared load  tensor cores")
    failed = 0
    with ProcessPoolExecutor() as pool:
        traced = functools.partial(compile_kernel, traced=True)
        cubins = pool.map(traced, *zip(*(job[1:] for job in jobs), strict=True))
        for (case, kernel, sm), cubin in zip(jobs, cubins, strict=True):
            report, found = cubin.report, faults(kernel, cubin.report)
            cores = {
                re.sub(r"\.(sync|aligned|m\d\w+|row|col|cta_group::1)", "", c)
                for c in report["tensor_cores"]
            }
            print(
                f"{sm:3} {case[:36]:36} {cubin.symbol:12} {report['registers']:9}",
                f"{report['spilled_bytes']:7} {cubin.shared_bytes:6}",
                f"{report['bulk_load_bits'] or '':4} ",
                *sorted(cores),
                *found,
                flush=True,
            )
            failed += bool(found)
    print(f"{len(jobs)} cubins of {len(unique)} kernels; {failed} with a fault")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

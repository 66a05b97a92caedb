"""Check each kernel on a GPU through its plugin's `enqueue`, and time it.

    python scripts/kernel_check.py [--only TEXT]

It needs only torch, triton and cuda-bindings, and runs in one process. scripts/gpu_check.py runs
the same checks side by side, each in a process of its own.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "plugins"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from support.gpu.isolated import Result
from support.kernels.cases import REFERENCE, SMALL, STORES
from support.kernels.checks import Device, check_full_size, check_small


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        print("not run: torch finds no GPU")
        return 3
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}")
    major, minor = torch.cuda.get_device_capability()
    checks = dict.fromkeys(SMALL | STORES, check_small)
    checks |= dict.fromkeys(REFERENCE, check_full_size)
    statuses = set()
    for name in (name for name in checks if only in name):
        try:
            results = list(checks[name](Device(major * 10 + minor), name))
        except Exception as fault:  # Triton's errors have no narrower base
            results = [Result("", "failed", str(fault).partition("\n")[0])]
        for result in results:
            print(result.under(name), flush=True)
            statuses.add(result.status)
    return 1 if "failed" in statuses else 0 if statuses else 3


if __name__ == "__main__":
    sys.exit(main())

"""Check each kernel on a GPU through its plugin's `enqueue`, and time it.

    python scripts/kernel_check.py [--only TEXT] [--sanitize [--sm 90 ...]]

It needs only torch, triton and cuda-bindings, and runs in one process. scripts/gpu_check.py runs
the same checks side by side, each in a process of its own.

--sanitize needs no GPU. It runs the small cases in Triton's interpreter, and fails on a race
between programs, a stray access, a load of scratch that nothing wrote, or a false alignment hint.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "plugins"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from devtools.gpu.isolated import Result
from devtools.kernels.cases import REFERENCE, SMALL, STORES
from devtools.kernels.checks import Device, check_full_size, check_small
from trtq_plugins.tiles import read_table


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", default="", help="run the cases whose name holds this text")
    add("--sanitize", action="store_true", help="check each load and store, on the CPU")
    add("--sm", type=int, action="append", help="whose tiles to sanitize; default: each row's")
    arguments = parser.parse_args()
    checks = dict.fromkeys(SMALL | STORES, check_small)
    if arguments.sanitize:
        os.environ["TRITON_INTERPRET"] = "1"  # nothing has imported triton yet
        sms = arguments.sm or read_table()
        devices = [Device(sm, is_rehearsal=True, is_sanitized=True) for sm in sms]
    elif arguments.sm:
        parser.error("--sm needs --sanitize. A GPU takes the tiles of its own generation.")
    elif torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        devices = [Device(major * 10 + minor)]
        checks |= dict.fromkeys(REFERENCE, check_full_size)
    else:
        print("not run: torch finds no GPU")
        return 3
    statuses = set()
    for device in devices:
        where = "The interpreter" if device.is_rehearsal else torch.cuda.get_device_name()
        print(f"{where}, sm_{device.sm}; torch {torch.__version__}")
        for name in (name for name in checks if arguments.only in name):
            try:
                results = list(checks[name](device, name))
            except Exception as fault:  # Triton's errors have no narrower base
                results = [Result("", "failed", str(fault).partition("\n")[0])]
            for result in results:
                print(result.under(name), flush=True)
                statuses.add(result.status)
    return 1 if "failed" in statuses else 0 if statuses else 3


if __name__ == "__main__":
    sys.exit(main())

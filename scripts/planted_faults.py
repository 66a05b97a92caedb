"""Plant faults in a bundle of a Llama model, one at a time, and see whether `verify` names each.

    python scripts/planted_faults.py BUNDLE [--layers 15] [--fault TEXT]

Each fault is built into a bundle of its own, and judged in two ways. As `engine`, its graphs stand
for engines that do not compute the right checkpoint. As `against`, it goes through the comparison
of `trtq verify --against`. A fault counts as caught if its block is named, and no other.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

import trtq
from trtq.bundle.layout import CHECKPOINT
from trtq.bundle.store import Bundle
from trtq.util.progress import silent
from trtq.verify.against import Comparison
from trtq.verify.blocks import judge_trace
from trtq.verify.probe import probe_for
from trtq.verify.trace import streams_of, trace_graphs

sys.path.insert(0, str(Path(__file__).parents[1]))

from devtools.planted import LLAMA_FAULTS, Fault
from devtools.verifying import faults, source_of


def is_caught(right: Bundle, fault: Fault, layers: list[int], scratch: Path) -> bool:
    folder = scratch / "model"
    shutil.copytree(right.folder / CHECKPOINT, folder, copy_function=shutil.copyfile)
    (shard,) = folder.glob("*.safetensors")
    tensors = load_file(right.folder / CHECKPOINT / shard.name)
    blocks = [f"model.layers.{layer}.{fault.block}" for layer in layers]
    for block in blocks:
        fault.plant(tensors, block)
    save_file(tensors, shard)
    config = right.manifest.config | {"model": folder, "output": scratch / "bundle"}
    wrong = Bundle.open(trtq.build(config, until="lower"))

    probe, comparison = probe_for(wrong), Comparison(source_of(wrong), source_of(right))
    trace = trace_graphs(probe, wrong, streams_of(wrong))
    tally = judge_trace(source_of(right), probe, trace, silent, comparison.passage)
    found = {"engine": faults(tally), "against": faults(comparison.tally)}
    for check, named in found.items():
        for block in sorted({*blocks, *named}):
            print(f"  {check:8}{block}: {named.get(block, 'MISSED')}", flush=True)
    return all(named.keys() == set(blocks) for named in found.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--layers", type=int, nargs="+", default=[15])
    parser.add_argument("--fault", default="", help="only those whose name holds this text")
    arguments = parser.parse_args()
    right, results = Bundle.open(arguments.bundle), []
    for name, fault in LLAMA_FAULTS.items():
        if arguments.fault in name:
            print(name)
            with tempfile.TemporaryDirectory() as scratch:
                results.append(is_caught(right, fault, arguments.layers, Path(scratch)))
    print(f"{sum(results)} of {len(results)} faults were caught and named.")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

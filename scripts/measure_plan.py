"""Time `trtq plan` on each checkpoint, beside parsing its index and headers with `json` alone.

    python scripts/measure_plan.py CHECKPOINT...

Both are whole processes, run in turn five times; each figure is the median.
"""

import statistics
import subprocess
import sys
import time

PARSE_ONLY = """
import json, pathlib, sys
folder, count = pathlib.Path(sys.argv[1]), 0
json.loads((folder / "model.safetensors.index.json").read_bytes())
for shard in folder.glob("*.safetensors"):
    with shard.open("rb") as file:
        count += len(json.loads(file.read(int.from_bytes(file.read(8), "little")))) - 1
print(count)
"""


def timed(*arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    return time.perf_counter() - start, output


def main() -> None:
    print(f"{'tensors':>9} {'json':>7} {'plan':>7} {'ratio':>6}")
    for folder in sys.argv[1:]:
        runs = [
            (timed("-c", PARSE_ONLY, folder), timed("-m", "trtq", "plan", folder)) for _ in range(5)
        ]
        parse, plan = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        print(f"{int(runs[0][0][1]):9,} {parse:6.2f}s {plan:6.2f}s {plan / parse:6.1f}  {folder}")


if __name__ == "__main__":
    main()

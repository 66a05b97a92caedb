"""Time a cold `trtq build`, and find the most anonymous memory that any one of its processes took.

python scripts/measure_build.py CONFIG [trtq build's options]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trtq.text import human_bytes


def anonymous_bytes(process: psutil.Process) -> int:
    """Mapped checkpoint files are the page cache's, and do not count."""
    with suppress(OSError):
        if found := re.search(
            r"RssAnon:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()
        ):
            return int(found[1]) * 1024
    return 0


def main() -> int:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "trtq", "build", "--json", *sys.argv[1:]]
        start, peak = time.perf_counter(), 0
        build = psutil.Popen(
            command, env=os.environ | {"TRTQ_CACHE": cache}, stdout=output, stdin=subprocess.DEVNULL
        )
        while build.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, *map(anonymous_bytes, [build, *build.children(recursive=True)]))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        output.seek(0)
        report = json.load(output)
    stages = ", ".join(
        f"{s['name']} {s['seconds']:.1f} s" for s in report.get("stages", ()) if s["seconds"]
    )
    print(f"{seconds:.0f} s ({stages}); largest process {human_bytes(peak)}")
    if "memory" in report:
        print(
            "GPU memory:", {part: human_bytes(size or 0) for part, size in report["memory"].items()}
        )
        print("Kernels:", {engine["phase"]: engine["kernels"] for engine in report["engines"]})
    return int(build.returncode)


if __name__ == "__main__":
    sys.exit(main())

"""Checkpoints with made-up weights, from the script that users run."""

import subprocess
import sys
from pathlib import Path

_SCRIPT = Path(__file__).parents[1] / "scripts" / "synthetic_checkpoint.py"


def write_checkpoint(configs: Path, out: Path, *, hollow: bool = False) -> None:
    options = ["--hollow"] if hollow else []
    subprocess.run([sys.executable, _SCRIPT, configs, out, *options], check=True)

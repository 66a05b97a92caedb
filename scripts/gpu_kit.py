"""Pack what an offline PyTorch host lacks for scripts/gpu_check.py, which unpacks it with --kit.

    python scripts/gpu_kit.py [--python 3.12] [FOLDER]

It writes archives of at most 60 MiB. The first has the small wheels, and with it every check runs
that needs no TensorRT. The others hold TensorRT-RTX. Versions are those that are installed here.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from devtools.gpu.kit import GROUPS, download, pack


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    default = Path(__file__).parents[1] / "build" / "gpu-kit"
    parser.add_argument("folder", nargs="?", type=Path, default=default)
    parser.add_argument("--python", default="3.12", help="the host's version (default: 3.12)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        groups = {group: Path(scratch, group) for group in GROUPS}
        try:
            for group, folder in groups.items():
                download(GROUPS[group], arguments.python, folder)
        except (subprocess.CalledProcessError, metadata.PackageNotFoundError) as error:
            sys.exit(f"A wheel is not to be had. Check --python and the network.\n{error}")
        for archive in pack(groups, arguments.python, arguments.folder):
            print(f"{archive}  {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()

"""Run every check that needs a GPU, the most telling first. It needs no network.

    python scripts/gpu_check.py [--kit FOLDER] [--minutes N] [--json FILE] [BUNDLE...]
    python scripts/gpu_check.py --tune

Each check has a process of its own, and each result goes into the JSON file at once.
docs/gpu-checks.md describes them.

Exit status: 0 if an engine ran on the GPU and nothing failed; 1 if a check failed; 3 if nothing
failed but no engine ran, as in every rehearsal.

--tune runs no checks. It times tile sizes, and rewrites this card's row of the table in
plugins/trtq_plugins/tiles.json. Its status is 0 if it did, and 3 if not, as in every rehearsal.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from devtools.gpu import kit as gpu_kit
from devtools.gpu.isolated import Schedule
from devtools.gpu.report import Report, exit_status

ROOT = Path(__file__).resolve().parents[1]
_REHEARSED_SM = 120  # TensorRT-RTX builds for it with no GPU
_PACKAGES = ("torch", "triton", "cuda-bindings", "numpy", "onnx", "tensorrt-rtx", "tensorrt")
# Not triton, which reads TRITON_INTERPRET as it is imported.
_PRELOADED = ("devtools.kernels.checks", "devtools.gpu.models", "trtq.building.pipeline")


def _arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("bundles", nargs="*", type=Path, help="bundles of your own, to check and to time")
    add("--kit", type=Path, help="the folder with the archives of `make gpu-kit`")
    add("--minutes", type=float, default=60, help="stop after so long (default: 60)")
    add("--patience", type=float, default=300, help="the seconds that one check may take (300)")
    add("--json", type=Path, default=ROOT / "build" / "gpu-check.json", help="for the results")
    add("--only", action="append", default=[], help="run the checks whose name holds this text")
    add("--skip", action="append", default=[], help="leave out those whose name holds this text")
    add("--list", action="store_true", help="name the checks, and run none")
    add("--tune", action="store_true", help="sweep the table of tile sizes, and rewrite it")
    add("--jobs", type=int, default=min(12, len(os.sched_getaffinity(0))), help="checks at once")
    add(
        "--executor",
        choices=["engine", "reference"],
        default="engine",
        help="`reference` rehearses on the CPU, which says nothing about a GPU",
    )
    arguments = parser.parse_args()
    if not all(value > 0 for value in (arguments.minutes, arguments.patience, arguments.jobs)):
        parser.error("--minutes, --patience and --jobs must be above 0")
    if arguments.tune and arguments.bundles:
        parser.error("--tune takes no bundles: it times the reference models' shapes")
    return parser, arguments


def _prepare_environment(kit: Path | None, jobs: int) -> None:
    """For this process and those that it starts. It runs from a checkout, installed or not."""
    paths = [str(ROOT), str(ROOT / "plugins")]
    if kit:
        paths += map(str, gpu_kit.unpack(kit))
    sys.path[:0] = paths
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *inherited])
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, str(max(1, len(os.sched_getaffinity(0)) // jobs)))
    # One for all the checks, and for the next visit.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in found.items() if package}
    return {"python": platform.python_version()} | versions


def main() -> int:
    start = time.monotonic()
    parser, arguments = _arguments()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        _prepare_environment(arguments.kit, arguments.jobs)
        import torch
    except (gpu_kit.KitError, ModuleNotFoundError) as error:
        parser.error(str(error))
    from devtools.gpu.catalogue import Catalogue
    from devtools.kernels.checks import Device
    from devtools.kernels.tuning import Tuning

    if arguments.executor == "reference" or arguments.list:
        device, name = Device(_REHEARSED_SM, is_rehearsal=True), "A rehearsal on the CPU"
        multiprocessors = device.tiles.multiprocessors
    elif torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        device, name = Device(major * 10 + minor), torch.cuda.get_device_name()
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    else:
        print(f"not run: torch {torch.__version__} finds no GPU. --executor reference rehearses.")
        return 3

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        tuning = Tuning(device, name, multiprocessors, Path(scratch)) if arguments.tune else None
        catalogue = Catalogue(device, arguments.bundles, Path(scratch), tuning)
        checks = catalogue.select(arguments.only, arguments.skip)
        if not checks:
            parser.error("no check has such a name; --list gives them")
        if arguments.list:
            print(*(check.name for check in checks), sep="\n")
            return 0
        machine = {"device": f"{name}, sm_{device.sm}", "rehearsal": device.is_rehearsal}
        report = Report(arguments.json, machine | {"versions": _versions()})
        schedule = Schedule(checks, arguments.jobs, arguments.patience, Path(scratch))
        report.save(schedule.unfinished())
        for result in schedule.results(start + 60 * arguments.minutes, _PRELOADED):
            report.add(result)
            report.save(schedule.unfinished())
            if tuning:
                tuning.save()
        report.save(schedule.unfinished())
        tuned = tuning.save() if tuning else []
    report.summarize(schedule.unfinished())
    status = exit_status(report.results)
    if tuning:
        print(
            f"{tuning.table} has {len(tuned)} tuned entries."
            if tuned
            else "The table is as it was."
        )
    return 0 if tuned and status != 1 else status


if __name__ == "__main__":
    sys.exit(main())

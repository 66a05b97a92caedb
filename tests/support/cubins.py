"""Real cubins, compiled once for all of a run's tests, whatever cache each of those has."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtq.backends.tensorrt.kernels import CompileJob
from trtq.util import child
from trtq_plugins.program import Kernel


def remember_in(folder: Path) -> None:
    run = child.Children.run

    def run_once(children: child.Children, job: Any, *rest: Any) -> None:
        if not isinstance(job, CompileJob):
            return run(children, job, *rest)
        (kept := folder / f"sm_{job.sm}").mkdir(parents=True, exist_ok=True)
        names = {Kernel(**fields).name: fields for fields in job.kernels}
        if missing := [names[name] for name in names if not (kept / f"{name}.json").exists()]:
            with tempfile.TemporaryDirectory(dir=folder) as out:
                run(children, replace(job, kernels=missing, out=out), *rest)
                for path in sorted(Path(out).iterdir()):  # a cubin comes before its facts
                    path.rename(kept / path.name)
        for name in (f"{name}.{suffix}" for name in names for suffix in ("cubin", "json")):
            shutil.copyfile(kept / name, Path(job.out, name))

    child.Children.run = run_once  # type: ignore[method-assign,assignment]

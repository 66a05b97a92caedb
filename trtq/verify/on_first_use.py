"""The first-use check as a `Check`. A build runs it in a child, so that a crash is only a fault."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from trtq.bundle.manifest import Check
from trtq.bundle.store import Bundle
from trtq.core import gpus
from trtq.errors import KernelsError, NoRoomError, TrtqError, as_kernels_error
from trtq.util import child
from trtq.util.cache import cache_folder
from trtq.util.extras import install_command, installed
from trtq.util.progress import Update


@dataclass(frozen=True)
class FirstUseJob(child.ChildJob):
    bundle: str
    out: str

    def run(self) -> None:
        from torch.distributed import DistError

        from trtq.runtime.executors.availability import why_no_engine
        from trtq.runtime.session import open_executor

        bundle = Bundle.open(self.bundle)
        try:
            if obstacle := why_no_engine(bundle):
                raise TrtqError(obstacle)
            executor = open_executor(bundle, "engine")
            check = passed(executor.checked)
            executor.close()
        except KernelsError:
            raise
        except (TrtqError, DistError) as error:  # of memory or links, which no other kernels mend
            check = _not_run(str(error).partition("\n")[0])
        Path(self.out).write_text(check.model_dump_json())


def passed(detail: str | None) -> Check:
    gpu = gpus.local_gpu()
    return Check(name="engine", status="passed", detail=f"on {gpu and gpu.name}, {detail}")


def _not_run(why: str) -> Check:
    return Check(name="engine", status="not run", detail=why)


def check_in_child(bundle: Bundle, obstacle: str | None, update: Update) -> Check:
    """`obstacle` is why its backend cannot run it here. A failure raises `KernelsError`."""
    if obstacle or not installed("torch"):
        return _not_run(obstacle or f"torch is not installed; run {install_command('run')}")
    log = cache_folder() / "logs" / f"first-use-{bundle.manifest.key}.log"
    with tempfile.TemporaryDirectory(prefix="trtq-") as work:
        job = FirstUseJob(str(bundle.folder), str(Path(work, "check.json")))
        try:
            with as_kernels_error(), child.Children(repeatable=False) as children:
                children.run(job, "The check on the GPU", log, update)
        except NoRoomError as error:
            return _not_run(str(error).partition("\n")[0])
        return Check.model_validate_json(Path(job.out).read_bytes())


if __name__ == "__main__":
    child.serve(FirstUseJob)

"""Each stage's output, kept under a hash of its inputs."""

import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtq.util.files import recover, staged

_SEAL = ".seal"


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtq"
    return Path(os.environ.get("TRTQ_CACHE") or base).expanduser().absolute()


def key_of(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


@functools.cache
def source_key(first: str, *others: str) -> str:
    """A hash of these modules or packages, so that changed code never reuses what older code made.

    A name that matches nothing raises, because its key would never change again.
    """
    paths: list[Path] = []
    for name in (first, *others):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{name} is part of a cache key, and is not a module")
        file = Path(spec.origin)
        files = file.parent.rglob("*") if spec.submodule_search_locations else [file]
        paths += sorted(path for path in files if path.suffix in (".py", ".html"))
    return key_of(*(path.read_bytes() for path in paths))


@contextmanager
def locked(folder: Path, timeout: float = -1) -> Iterator[None]:
    """Hold `folder` against other trtq processes."""
    from filelock import FileLock  # `trtq plan` locks nothing, and starts sooner without it

    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / key_of(str(folder.resolve())), timeout=timeout):
        yield


def cached(stage: str, key: str, make: Callable[[Path], None]) -> tuple[Path, bool]:
    """The folder that `make` fills, and whether it was there already."""
    entry = cache_folder() / stage / key
    for partial in entry.parent.glob(".*.trtq-partial"):
        abandoned = entry.with_name(partial.name.split(".")[1])
        with suppress(TimeoutError), locked(abandoned, timeout=0):
            recover(abandoned)
    with locked(entry):
        with suppress(OSError):
            if (entry / _SEAL).read_text() == _seal(entry):
                return entry, True
        with staged(entry) as staging:
            make(staging)
            (staging / _SEAL).write_text(_seal(staging))
    return entry, False


def _seal(entry: Path) -> str:
    """Notices a file that was removed, or changed through a bundle's hard link."""
    paths = [path for path in sorted(entry.rglob("*")) if path.name != _SEAL and path.is_file()]
    files = {str(path.relative_to(entry)): path.stat() for path in paths}
    return json.dumps({name: [file.st_size, file.st_mtime_ns] for name, file in files.items()})

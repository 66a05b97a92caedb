"""Each stage's output, kept under a hash of its inputs."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trtq.files import recover, staged

_SEAL = ".seal"
_PACKAGE = Path(__file__).parent


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtq"
    return Path(os.environ.get("TRTQ_CACHE") or base).expanduser().absolute()


def key_of(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


@functools.cache
def source_key(*patterns: str) -> str:
    """A hash of trtq's own code, so that a changed trtq never reuses what another one made."""
    paths = [
        path for pattern in patterns or ("**/*.py", "**/*.html") for path in _PACKAGE.glob(pattern)
    ]
    return key_of(*(path.read_bytes() for path in sorted(paths)))


@contextmanager
def locked(folder: Path, timeout: float = -1) -> Iterator[None]:
    """Hold `folder` against other trtq processes."""
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / key_of(str(folder.resolve())), timeout=timeout):
        yield


def cached(stage: str, key: str, make: Callable[[Path], None]) -> tuple[Path, bool]:
    """The folder that `make` fills, and whether it was there already."""
    entry = cache_folder() / stage / key
    for partial in entry.parent.glob(".*.trtq-partial"):
        abandoned = entry.with_name(partial.name.split(".")[1])
        with suppress(Timeout), locked(abandoned, timeout=0):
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

"""Each stage's output, kept under a hash of its inputs."""

import fcntl
import functools
import hashlib
import importlib.util
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from trtq.util.files import recover, sibling, staged

SEAL = ".seal"  # lists the files of an entry. Its modification time is the entry's last use.


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtq"
    return Path(os.environ.get("TRTQ_CACHE") or base).expanduser().absolute()


def private_folder(folder: Path) -> Path:
    """Make a folder of the cache private, because it holds weights or calibration text.

    The cache's own folder is left as it is, because it may hold other things.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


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


def cached(stage: str, key: str, make: Callable[[Path], None]) -> tuple[Path, bool]:
    """The folder that `make` fills, and whether it was there already.

    Nothing prunes it until the enclosing `holding` ends, or without one until this process does.
    """
    entry = private_folder(cache_folder() / stage) / key
    _HOLDS.take(lock_file(entry, "use"))
    for partial in entry.parent.glob(".*.trtq-partial"):
        abandoned = entry.with_name(partial.name.split(".")[1])
        with suppress(TimeoutError), making(abandoned, timeout=0):
            recover(abandoned)
    with making(entry):
        if _is_sealed(entry):
            os.utime(entry / SEAL)
            return entry, True
        with staged(entry) as staging:
            make(staging)
            (staging / SEAL).write_bytes(_seal(staging))
    return entry, False


@contextmanager
def working_folder(stage: str, key: str) -> Iterator[Path]:
    """Yield a folder for making several entries at once. `cached` cleans up after a kill."""
    entry = private_folder(cache_folder() / stage) / key
    with making(entry):
        recover(entry)
        (folder := sibling(entry, "partial")).mkdir(parents=True)
        try:
            yield folder
        finally:
            recover(entry)


def is_cached(stage: str, key: str) -> bool:
    """It may be pruned a moment later, so only `cached` can be relied on."""
    return _is_sealed(cache_folder() / stage / key)


def is_in_entry(path: Path) -> bool:
    root = cache_folder()
    return any((f / SEAL).is_file() for f in path.parents if f.parent.parent == root)


def replace(stage: str, key: str, make: Callable[[Path], object]) -> None:
    """Write an entry that changes over time. It raises TimeoutError if another process is at it."""
    entry = private_folder(cache_folder() / stage) / key
    _HOLDS.take(lock_file(entry, "use"))
    with making(entry, timeout=0), staged(entry) as staging:
        make(staging)
        (staging / SEAL).write_bytes(_seal(staging))


def lock_file(entry: Path, purpose: Literal["make", "use"]) -> Path:
    """Its name leaves out the cache's own path, which differs between containers that mount it."""
    return entry.parents[1] / "locks" / f"{key_of(entry.parent.name, entry.name)}.{purpose}"


@contextmanager
def making(entry: Path, timeout: float = -1) -> Iterator[None]:
    """Nobody else writes `entry` during the block."""
    from filelock import FileLock  # `trtq plan` locks nothing, and starts sooner without it

    lock = lock_file(entry, "make")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock, timeout=timeout):
        yield


class _Holds:
    """This process's shared locks on the entries that it uses. A kill releases them too.

    They belong to the process and not to a thread, because stages call `cached` from workers.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._scopes = 0
        self._scoped: dict[Path, int] = {}
        self._lasting: dict[Path, int] = {}

    def take(self, lock: Path) -> None:
        lock.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDONLY | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        with self._mutex:
            held = self._scoped if self._scopes else self._lasting
            if lock in held:
                os.close(held[lock])
            held[lock] = descriptor

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Keep every entry that `cached` returns in this block from being pruned until it ends."""
        with self._mutex:
            self._scopes += 1
        try:
            yield
        finally:
            with self._mutex:
                self._scopes -= 1
                while self._scoped and not self._scopes:
                    os.close(self._scoped.popitem()[1])


_HOLDS = _Holds()
holding = _HOLDS.scope


def _is_sealed(entry: Path) -> bool:
    try:
        size, expected = (entry / SEAL).stat().st_size, _seal(entry)
        return size == len(expected) and (entry / SEAL).read_bytes() == expected
    except OSError:
        return False


def _seal(entry: Path) -> bytes:
    """The seal shows that a file was removed, or changed through a bundle's hard link."""
    paths = [path for path in sorted(entry.rglob("*")) if path.name != SEAL and path.is_file()]
    files = {str(path.relative_to(entry)): path.stat() for path in paths}
    return json.dumps({name: [s.st_size, s.st_mtime_ns] for name, s in files.items()}).encode()

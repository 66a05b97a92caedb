"""Listing the cache's entries, and pruning them.

The cache's folder may hold other things, such as a bundle. So an entry is known by its seal, only
the files that the seal lists are removed, and no symbolic link is followed.
"""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from trtq.util.cache import SEAL, cache_folder, lock_file, making

# abandoned: what a killed build left. damaged: its seal no longer says which files are trtq's.
Status = Literal["ready", "in use", "abandoned", "damaged"]

_UNFINISHED = re.compile(r"\.([0-9a-f]{32})\.trtq-(partial|previous)")
_MAX_SEAL_BYTES = 2**24


class CacheEntry(NamedTuple):
    stage: str
    key: str
    path: Path
    status: Status
    bytes: int
    shared_bytes: int  # in files with another hard link, as in a bundle; pruning does not free them
    last_used: float  # seconds since the epoch


def entries() -> list[CacheEntry]:
    found = []
    for folder in _candidates():
        with suppress(FileNotFoundError):  # a build has just renamed it
            with _unless_in_use(folder, create=False) as is_idle:
                entry = _describe(folder)
            found.append(entry if is_idle else entry._replace(status="in use"))
    return found


def prune(unused_seconds: float = 0) -> list[CacheEntry]:
    """Remove the idle entries that were last used at least so long ago, and all abandoned ones."""
    removed = []
    for folder in _candidates():
        with suppress(FileNotFoundError), _unless_in_use(folder, create=True) as is_idle:
            entry = _describe(folder)  # under the lock, because a build may have just used it
            is_old = not unused_seconds or time.time() - entry.last_used >= unused_seconds
            if is_idle and (entry.status == "abandoned" or (entry.status == "ready" and is_old)):
                with making(_published(folder)):
                    _remove(folder)
                removed.append(entry)
    return removed


def used_bytes() -> int:
    """Everything in the cache's folder counts, its logs too."""
    return sum(status.st_size for _, status in _files(cache_folder()))


def _candidates() -> list[Path]:
    return [
        folder
        for stage in _folders(cache_folder())
        for folder in _folders(stage)
        if _UNFINISHED.fullmatch(folder.name) or os.path.lexists(folder / SEAL)
    ]


def _folders(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as items:
            return sorted(Path(item) for item in items if item.is_dir(follow_symlinks=False))
    except (FileNotFoundError, PermissionError):  # as for a volume's lost+found
        return []


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                yield Path(parent, name), Path(parent, name).lstat()


def _published(folder: Path) -> Path:
    """The entry that an unfinished folder would have become."""
    unfinished = _UNFINISHED.fullmatch(folder.name)
    return folder.with_name(unfinished[1]) if unfinished else folder


@contextmanager
def _unless_in_use(folder: Path, *, create: bool) -> Iterator[bool]:
    """Yield whether no process holds the entry. If none does, none can during the block."""
    lock = lock_file(_published(folder), "use")
    if create:
        lock.parent.mkdir(exist_ok=True)
    elif not lock.exists():
        yield True
        return
    with lock.open("ab" if create else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_idle = False
        else:
            is_idle = True
        yield is_idle


def _sealed_names(folder: Path) -> set[str] | None:
    seal = folder / SEAL
    if seal.is_symlink() or not seal.is_file() or seal.stat().st_size > _MAX_SEAL_BYTES:
        return None
    try:
        listed = json.loads(seal.read_bytes())
    except (ValueError, RecursionError, PermissionError):
        return None
    if isinstance(listed, dict) and all(isinstance(facts, list) for facts in listed.values()):
        return {*listed, SEAL}
    return None


def _own_files(folder: Path) -> dict[Path, os.stat_result] | None:
    """The files that trtq wrote there, or None if that cannot be told."""
    files = dict(_files(folder))
    if _UNFINISHED.fullmatch(folder.name):
        return files
    if (names := _sealed_names(folder)) is None:
        return None
    return {path: s for path, s in files.items() if str(path.relative_to(folder)) in names}


def _describe(folder: Path) -> CacheEntry:
    own, published = _own_files(folder), _published(folder)
    files = (dict(_files(folder)) if own is None else own).values()
    status: Status = "abandoned" if folder != published else "damaged" if own is None else "ready"
    return CacheEntry(
        stage=folder.parent.name,
        key=published.name,
        path=folder,
        status=status,
        bytes=sum(file.st_size for file in files),
        shared_bytes=sum(file.st_size for file in files if file.st_nlink > 1),
        last_used=(folder if status == "abandoned" else folder / SEAL).lstat().st_mtime,
    )


def _remove(folder: Path) -> None:
    """The seal goes last, so that the next prune finishes one that was interrupted."""
    for path in sorted(_own_files(folder) or (), key=lambda path: path.name == SEAL):
        path.unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):  # it holds a file that is not trtq's
            Path(parent).rmdir()

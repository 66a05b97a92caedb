"""Writing folders so that a crash, a kill or a full disk leaves the old one or the new one."""

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trtq.errors import TrtqError
from trtq.util.messages import human_bytes

_FICLONE = 0x40049409
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SAMPLE = 2**16


class Stamp(NamedTuple):
    """No write leaves a file's stamp the same, because nobody can set a ctime."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    links: int

    @staticmethod
    def of(s: os.stat_result) -> "Stamp":
        return Stamp(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_nlink)

    def may_hold_the_same(self, other: "Stamp") -> bool:
        """Whether a link, a rename or a change of mode could be all the difference."""
        return self._replace(ctime_ns=other.ctime_ns, links=other.links) == other


def sibling(folder: Path, purpose: str) -> Path:
    return folder.with_name(f".{folder.name}.trtq-{purpose}")


def _remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(folder: Path, remove: Callable[[Path], None] = _remove_tree) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block succeeds.

    The caller holds a lock on `folder`, so whatever a killed run left beside it can go.
    """
    recover(folder, remove)
    staging = sibling(folder, "partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        sync_files(staging)
        _publish(staging, folder)
    finally:
        recover(folder, remove)


def sync_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def recover(folder: Path, remove: Callable[[Path], None] = _remove_tree) -> None:
    """Undo what a killed run left."""
    previous = sibling(folder, "previous")
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    for leftover in (previous, sibling(folder, "partial")):
        remove(leftover)


def _publish(staging: Path, folder: Path) -> None:
    if not folder.exists():
        staging.rename(folder)
    elif not _exchange(staging, folder):  # NFS, for one, cannot
        folder.rename(sibling(folder, "previous"))
        staging.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        renameat2 is not None
        and renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0
    )


def reflink(reader: BinaryIO, writer: BinaryIO) -> bool:
    """Whether the file system made a copy that takes no room until one of the two changes."""
    try:
        fcntl.ioctl(writer, _FICLONE, reader.fileno())
    except OSError:
        return False
    return True


def can_reflink(source: Path, folder: Path) -> bool:
    with source.open("rb") as reader, tempfile.TemporaryFile(dir=folder) as writer:
        return reflink(reader, writer)


def copy_file(source: Path, target: Path, *, link: bool = False) -> None:
    """Reflink the file, else hard-link it if `link` allows, else copy it. Holes stay holes."""
    source = source.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("xb") as writer:
        if reflink(reader, writer):
            return
    target.unlink()
    if link:
        with suppress(OSError):
            target.hardlink_to(source)
            return
    require_space(target.parent, source.stat().st_blocks * 512)
    with source.open("rb") as reader, target.open("xb") as writer:
        for position, end in data_extents(reader.fileno()):
            os.lseek(writer.fileno(), position, os.SEEK_SET)
            while position < end:
                sent = os.sendfile(writer.fileno(), reader.fileno(), position, end - position)
                if not sent:
                    raise TrtqError(f"{source} shrank while it was being copied. Build again.")
                position += sent
        writer.truncate(os.fstat(reader.fileno()).st_size)


def default_mode() -> int:
    """The permissions that the umask gives a new file."""
    umask = os.umask(0o077)  # it cannot be read without being set
    os.umask(umask)
    return 0o666 & ~umask


def data_extents(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of a file that is not a hole."""
    end = 0
    try:
        while True:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # no data follows
            raise


def existing_parent(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def require_space(folder: Path, needed: int, hint: str = "") -> None:
    free = shutil.disk_usage(existing_parent(folder)).free
    if needed > free:
        raise TrtqError(
            f"{folder} needs {human_bytes(needed)}, and its disk has {human_bytes(free)} free. "
            f"Make room, or choose a folder on another disk.{hint}"
        )


def digest(path: Path) -> str:
    """SHA-256 of a file; of a shard's header, first scales and 16 samples.

    Format 1 freezes it. It notices another export in a shard's place, and not a small edit.
    """
    with path.open("rb") as file:
        if not is_sampled(path):
            return hashlib.file_digest(file, "sha256").hexdigest()
        return sampled_digest(file.fileno())


def is_sampled(path: Path) -> bool:
    return path.suffix == ".safetensors"


def sampled_digest(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    header = min(int.from_bytes(os.pread(descriptor, 8, 0), "little"), 2**27)
    result = hashlib.sha256(os.pread(descriptor, header + _SAMPLE, 8))
    for index in range(1, 17):
        result.update(os.pread(descriptor, _SAMPLE, max(0, size * index // 16 - _SAMPLE)))
    return result.hexdigest()

"""Digests of every byte of a large file, and the cache's record of them."""

import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trtq.util.cache import cache_folder, key_of, private_folder
from trtq.util.files import Stamp, data_extents, reflink
from trtq.util.progress import Update, silent
from trtq.util.threads import Workers

_BLOCK = 2**18  # manifests store these digests, so it can never change
_ZEROS = bytes(_BLOCK)
_CLOCK_TICK = 0.01  # seconds, within which a kernel may give two writes the same time
_MAX_THREADS = 16


def full_digest(descriptor: int, copy: BinaryIO | None = None) -> str:
    """SHA-256 of the size, and of the index and SHA-256 of each block that is not all zeros.

    So a hole is never read, and counts the same as zeros. What is read is written to `copy`.
    """
    size = os.fstat(descriptor).st_size
    result, unread, block = hashlib.sha256(size.to_bytes(8, "little")), 0, b""
    for start, end in data_extents(descriptor):
        for index in range(start // _BLOCK, -(-end // _BLOCK)):
            offset = index * _BLOCK
            if index >= unread:  # two extents may lie in one block
                block, unread = os.pread(descriptor, _BLOCK, offset), index + 1
                if not _ZEROS.startswith(block):
                    result.update(index.to_bytes(8, "little") + hashlib.sha256(block).digest())
            if copy:
                copy.write(memoryview(block)[copy.seek(max(start, offset)) - offset : end - offset])
    if copy:
        copy.truncate(size)
    return result.hexdigest()


def remembered_digest(descriptor: int) -> str:
    """A file that nothing has touched since its last `full_digest` is not read."""
    return recall(Stamp.of(os.fstat(descriptor))) or _read_and_remember(descriptor)


def _read_and_remember(descriptor: int, copy: BinaryIO | None = None) -> str:
    stamp = Stamp.of(os.fstat(descriptor))
    if abs(time.time() - stamp.ctime_ns / 1e9) < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK)  # or a write that follows might leave the stamp as it is
    digest = full_digest(descriptor, copy)
    if Stamp.of(os.fstat(descriptor)) == stamp:
        _remember(stamp, digest)
    return digest


def copy_with_digest(source: Path, folder: Path) -> str:
    """Copy a file into `folder` with at most one read. The copy is named by the digest returned."""
    partial = folder / uuid.uuid4().hex
    with source.open("rb") as reader, partial.open("xb") as writer:
        before = Stamp.of(os.fstat(reader.fileno()))
        if reflink(reader, writer):
            digest = remembered_digest(reader.fileno())
        else:
            digest = _read_and_remember(reader.fileno(), writer)
        is_same = Stamp.of(os.fstat(reader.fileno())) == before
    if is_same:
        _remember(Stamp.of(partial.rename(folder / digest).stat()), digest)
    else:
        partial.unlink()
    return digest


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return remembered_digest(file.fileno())


def fresh_digest_of(path: Path) -> str:
    """The file is read, whatever the cache remembers."""
    with path.open("rb") as file:
        return full_digest(file.fileno())


def full_digests(
    paths: Sequence[Path], update: Update = silent, digest: Callable[[Path], str] = digest_of
) -> list[str]:
    finished: list[Path] = []

    def one(path: Path) -> str:
        result = digest(path)
        finished.append(path)
        update("reading shards", len(finished), len(paths))
        return result

    return Workers(min(_MAX_THREADS, len(os.sched_getaffinity(0)))).map(one, paths)


@contextmanager
def carrying_digest(source: Path, target: Path) -> Iterator[None]:
    """The block links or copies `source` to `target`, and neither has to be read again."""
    before = Stamp.of(source.stat())
    digest = recall(before)
    yield
    after, placed = Stamp.of(source.stat()), Stamp.of(target.stat())
    linked = placed == after and after.may_hold_the_same(before)  # a link moves the ctime
    if digest and (linked or after == before):
        _remember(placed, digest)


def unlink_keeping_digest(path: Path) -> None:
    """Remove one name of a file. That moves the ctime of its other names, too."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        before = Stamp.of(os.fstat(descriptor))
        digest = recall(before)
        path.unlink()
        after = Stamp.of(os.fstat(descriptor))
    finally:
        os.close(descriptor)
    if digest and after.links and after.may_hold_the_same(before):
        _remember(after, digest)
    elif digest:
        _record(before).unlink(missing_ok=True)


def recall(stamp: Stamp) -> str | None:
    """The digest that was taken of the file with this stamp, if one was."""
    with suppress(OSError, ValueError):
        digest, key = _record(stamp).read_text().split()
        if key == key_of(stamp, digest):
            return digest
    return None


def _remember(stamp: Stamp, digest: str) -> None:
    with suppress(OSError):  # a server may have no cache to write to, and then reads again
        private_folder(_record(stamp).parent)
        _record(stamp).write_text(f"{digest} {key_of(stamp, digest)}")


def _record(stamp: Stamp) -> Path:
    return cache_folder() / "digests" / key_of(stamp.device, stamp.inode)

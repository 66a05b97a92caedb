"""One safetensors file, which gives the bytes that it had when it was opened or an error.

It is read with `pread` and never mapped. A mapped file that shrinks is a SIGBUS, one that is
overwritten changes under its reader, and mapped pages count against a memory limit.
"""

import os
import resource
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trtq.core.dtypes import Array
from trtq.errors import TrtqError
from trtq.util.files import Stamp

_held: set[int] = set()  # the descriptors of all shards in this process


class ShardChanged(TrtqError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed while it was in use. Wait until nothing writes to it, or to a file "
            "that is hard-linked to it, and then build or load the model again."
        )


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_intact: Callable[[int], bool] | None = None
        descriptor = os.open(path, os.O_RDONLY)
        self.stamp = Stamp.of(os.fstat(descriptor))
        self._descriptor: int | None = None
        # Shards take at most half of the process's descriptors. The rest are opened for each read.
        if len(_held) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._descriptor = descriptor
            _held.add(descriptor)
            weakref.finalize(self, _release, descriptor)
        else:
            os.close(descriptor)

    def expect(self, digest: str, digest_of: Callable[[int], str]) -> None:
        """Let the open file's digest tell whether it still holds what it should."""
        self._is_intact = lambda descriptor: digest_of(descriptor) == digest

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor to read from. Leaving the block raises if the file has changed."""
        try:
            descriptor = self._descriptor
            if descriptor is None:
                descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield descriptor
                self._require_unchanged(descriptor)  # a write sets the times before the bytes
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        except OSError as error:
            raise TrtqError(
                f"Cannot read {self.path}: {error.strerror}. Check the file and its disk."
            ) from None

    def read(self, offset: int, count: int) -> Array:
        data = np.empty(count, np.uint8)
        with self.opened() as descriptor:
            done = 0
            while done < count:  # one call gives at most 2 GiB
                if not (received := os.preadv(descriptor, [data[done:].data], offset + done)):
                    raise ShardChanged(self.path)
                done += received
        return data

    def _require_unchanged(self, descriptor: int) -> None:
        now, before = Stamp.of(os.fstat(descriptor)), self.stamp
        if now == before:
            return
        if not now.may_hold_the_same(before):
            raise ShardChanged(self.path)
        # An edit whose mtime was set back moves only the ctime, but so does a new hard link.
        if not (self._is_intact(descriptor) if self._is_intact else now.links != before.links):
            raise ShardChanged(self.path)
        self.stamp = now


def _release(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)

"""A new bundle's large files, which share their bytes with no file that anyone may overwrite.

A hard link would: `cp` over either name changes both. So the checkpoint's shards are copied, in the
same pass that takes their digests. Only what is trtq's alone is linked.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trtq.bundle.store import Bundle
from trtq.util.cache import is_in_entry
from trtq.util.digests import copy_with_digest, digest_of, recall
from trtq.util.files import Stamp, can_reflink, require_space


class Copies:
    def __init__(self, folder: Path, previous: Bundle | None) -> None:
        """`folder` is on the output's disk. `previous` is the bundle that is being replaced."""
        self._folder = folder
        files = previous.manifest.files.items() if previous else ()
        self._previous = {previous.folder / n: f.full_digest for n, f in files if previous}
        self._by_digest = {digest: path for path, digest in self._previous.items()}

    def find(self, source: Path) -> Path | None:
        """A file with the same bytes that the new bundle may link, if one is known unread."""
        with suppress(FileNotFoundError):
            if self._is_ours_alone(source):
                return source
            if (digest := _recalled(source)) is None:
                return None
            if (self._folder / digest).exists():
                return self._folder / digest
            kept = self._by_digest.get(digest)
            if kept and _recalled(kept) == digest and self._is_ours_alone(kept):
                return kept
        return None

    def require_space(self, missing: Sequence[Path]) -> None:
        if not can_reflink(missing[0], self._folder):
            require_space(
                self._folder.parent,
                sum(shard.stat().st_blocks * 512 for shard in missing),
                " `weights: link` needs no room for a checkpoint on the same disk.",
            )

    def take(self, shard: Path) -> str:
        """Return the shard's digest. Afterwards `find` knows a copy of it."""
        if self.find(shard):
            return digest_of(shard)
        return copy_with_digest(shard, self._folder)

    def _is_ours_alone(self, path: Path) -> bool:
        """Whether each of its names is in the cache or in the bundle that is about to go."""
        status = path.lstat()
        names = sum(_is_name_of(other, status) for other in self._previous)
        if path not in self._previous:
            if not is_in_entry(path):
                return False
            names += 1
        return status.st_nlink == names and not path.is_symlink()


def _is_name_of(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), file)
    except OSError:
        return False


def _recalled(path: Path) -> str | None:
    return recall(Stamp.of(path.stat()))

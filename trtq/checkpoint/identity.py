"""Telling one checkpoint from another, and noticing that one has changed."""

import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from trtq.checkpoint.folder import SIDE_FILES
from trtq.checkpoint.tensors import Tensors
from trtq.errors import TrtqError
from trtq.util.cache import key_of
from trtq.util.digests import digest_of, full_digests, recall, remembered_digest
from trtq.util.files import Stamp
from trtq.util.progress import Update


class Pin:
    """The bytes that a build is made from.

    Make it before anything is read from the folder, and call `settle` afterwards.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps = _stamps(folder)
        self._listed_at = _listed_at(folder)
        self._digests: dict[str, str] = {}

    @property
    def fingerprint(self) -> str:
        """This hash covers every byte of the checkpoint's configs, tokenizer and shards."""
        return key_of(list(self._digests), list(self._digests.values()))

    def is_known(self, tensors: Tensors) -> bool:
        """Whether `settle` will be quick, because no shard has to be read."""
        return all(name in self._stamps and recall(self._stamps[name]) for name in tensors.shards)

    def settle(self, tensors: Tensors, update: Update, read_shard: Callable[[Path], str]) -> bool:
        """Take the files' digests. It is False if a file was touched since the pin was made."""

        def read(path: Path) -> str:
            return read_shard(path) if path.name in tensors.shards else digest_of(path)

        names = _names(self._stamps, tensors.shards)
        digests = full_digests([self._folder / name for name in names], update, read)
        now = _stamps(self._folder)
        if names != _names(now, tensors.shards) or any(now[n] != self._stamps[n] for n in names):
            return False
        self._digests = dict(zip(names, digests, strict=True))
        for name, shard in tensors.files.items():
            shard.expect(self._digests[name], remembered_digest)
        return True

    def require_unchanged(self) -> None:
        """Call it before anything that was made from the checkpoint is kept."""
        listed_at, now = _listed_at(self._folder), _stamps(self._folder)
        renamed = listed_at != self._listed_at
        for name in sorted({*self._digests, *_names(now, ())}):
            if not self._is_same(name, now.get(name), renamed=renamed):
                raise changed(self._folder / name)
        self._listed_at, self._stamps = listed_at, now

    def _is_same(self, name: str, now: Stamp | None, *, renamed: bool) -> bool:
        if now is None or name not in self._digests:
            return False
        before = self._stamps[name]
        if now == before:
            return True
        if not now.may_hold_the_same(before):
            return False
        if renamed and now.links == before.links:  # another file may have stood in for a while
            return False
        # Only the contents tell a new hard link from an edit whose mtime was set back.
        return full_digests([self._folder / name]) == [self._digests[name]]


def changed(path: Path) -> TrtqError:
    return TrtqError(
        f"{path} changed during the build, so no bundle was written. Any previous bundle is "
        "intact. Build again when nothing is writing to the checkpoint."
    )


def _names(files: Collection[str], shards: Collection[str]) -> list[str]:
    return sorted(name for name in {*SIDE_FILES, *shards} if name in files)


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    for path in folder.glob("*"):
        with suppress(OSError):  # a broken link, or a file that has just gone
            if stat.S_ISREG((status := path.stat()).st_mode):
                stamps[path.name] = Stamp.of(status)
    return stamps


def _listed_at(folder: Path) -> int | None:
    """A folder's mtime moves when a name in it is added, removed or renamed."""
    return folder.stat().st_mtime_ns if folder.is_dir() else None

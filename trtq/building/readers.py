"""Who can read a bundle. Its folder says so, and its files follow the folder.

So a server may run as another user, unless the checkpoint itself is private.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trtq.errors import TrtqError
from trtq.util.files import default_mode


class Readers(NamedTuple):
    """All who can read the bundle's folder, and all who can read a new file."""

    bits: int
    group: int | None  # the folder's, if its members can read and others cannot

    @staticmethod
    def of(output: Path) -> "Readers":
        if not output.exists():
            return Readers(default_mode() & 0o444, None)
        folder = output.stat()
        bits = (default_mode() | folder.st_mode) & 0o444
        return Readers(bits, folder.st_gid if bits & 0o044 == stat.S_IRGRP else None)

    def can_read(self, path: Path) -> bool:
        file = path.stat()
        in_group = self.group in (None, file.st_gid) or bool(file.st_mode & stat.S_IROTH)
        return in_group and not self.bits & ~file.st_mode

    def admit(self, path: Path) -> None:
        """`path` must be no hard link that they cannot read, which shares its source's mode."""
        if self.can_read(path):
            return
        search = self.bits >> 2 if path.is_dir() else 0
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(path.stat().st_mode | self.bits | search)
            if self.group is not None:
                os.chown(path, -1, self.group)


def closed_bits(sources: Iterable[Path], bundle: Path) -> int:
    """The bits of the folder `bundle`'s mode that would admit someone who cannot reach `sources`.

    A folder that holds both guards both, so it does not count.
    """
    above = {
        folder for source in sources for folder in (*source.parents, *source.resolve().parents)
    }
    closed = 0
    for guard in (folder.stat() for folder in {f.resolve() for f in above} - {*bundle.parents}):
        if not guard.st_mode & stat.S_IXOTH:
            has_group = guard.st_mode & stat.S_IXGRP and guard.st_gid == bundle.stat().st_gid
            closed |= stat.S_IRWXO if has_group else stat.S_IRWXO | stat.S_IRWXG
    return closed


def close(bundle: Path, bits: int) -> None:
    try:
        bundle.chmod(bundle.stat().st_mode & ~bits)
    except PermissionError:
        raise TrtqError(
            f"The checkpoint is private, and {bundle} is open to other users and is not yours to "
            "close. Set `output` to a new folder inside it, or elsewhere."
        ) from None

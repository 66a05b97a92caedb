"""Carrying what the user added to a bundle, or edited in it, into the one that replaces it."""

import filecmp
import itertools
import os
import shutil
from pathlib import Path

from trtq.building.output import copy_folder_settings, replaced_entries
from trtq.bundle.layout import EXPORTED_ENGINES, TRITON_CONFIG
from trtq.bundle.store import listed_files
from trtq.util.files import digest

# A change to any other file of trtq's is damage, which the rebuild mends.
_TEXT_SUFFIXES = (".html", ".jinja", ".json", ".pbtxt", ".py", ".txt", ".yaml")


def keep_users_files(old: Path, new: Path) -> list[str]:
    """Return the new names of the files that had to make way for a file of the new bundle."""
    carrier = _Carrier(old, new)
    for path in replaced_entries(old, new):
        carrier.carry(path)
    return carrier.renamed


class _Carrier:
    def __init__(self, old: Path, new: Path) -> None:
        self._old, self._new = old, new
        self._listed = listed_files(old)
        self._our_folders = {folder for name in self._listed for folder in (old / name).parents}
        self._exported_engines = old / EXPORTED_ENGINES
        self._our_folders.add(self._exported_engines)  # a container made it, so it is not listed
        self.renamed: list[str] = []

    def carry(self, path: Path) -> None:
        name = path.relative_to(self._old).as_posix()
        target = self._new / name
        is_folder = path.is_dir() and not path.is_symlink()
        is_file = path.is_file() and not path.is_symlink()
        if is_folder and (path in self._our_folders or target.is_dir()):
            for entry in sorted(path.iterdir()):
                self.carry(entry)
            return
        if is_file and self._is_ours(name, path):
            return
        if is_file and target.is_file() and filecmp.cmp(path, target, shallow=False):
            return
        if name == TRITON_CONFIG and path.is_file():  # it never depends on the build
            target.unlink()
        elif name in self._listed or os.path.lexists(target) or self._may_be_stale(path):
            self.renamed.append(self._free_name(name))
            target = self._new / self.renamed[-1]
        target.parent.mkdir(parents=True, exist_ok=True)
        _duplicate(path, target)

    def _is_ours(self, name: str, path: Path) -> bool:
        if name in self._listed:
            return path.suffix not in _TEXT_SUFFIXES or digest(path) == self._listed[name]
        # A container built these. Those that fit the new weights are in the new bundle already.
        is_built = path.suffix == ".engine" or path.name == "config.json"
        return is_built and name.startswith(EXPORTED_ENGINES)

    def _may_be_stale(self, path: Path) -> bool:
        """A link to engines elsewhere must not pass for the engines of the new weights."""
        is_engine = path.parent == self._exported_engines and path.suffix == ".engine"
        return is_engine or path == self._exported_engines

    def _free_name(self, name: str) -> str:
        names = (f"{name}.edited{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        folders = (self._old, self._new)
        return next(n for n in names if not any(os.path.lexists(f / n) for f in folders))


def _duplicate(source: Path, target: Path) -> None:
    """A hard link keeps the owner, mode and times, and a log that is open goes on growing."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for entry in source.iterdir():
            _duplicate(entry, target / entry.name)
        copy_folder_settings(source, target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # another user's file, or a file system without links
        shutil.copy2(source, target, follow_symlinks=False)

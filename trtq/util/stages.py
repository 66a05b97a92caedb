"""The record of a build's stages: which are wanted, which ran, and for how long."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trtq.util.cache import cached
from trtq.util.digests import full_digests
from trtq.util.progress import Progress, Update

Status = Literal["done", "reused", "not needed", "not run", "failed"]
_SHARDS = ".shards"


@dataclass
class Stage:
    name: str
    status: Status = "done"
    detail: str = ""
    seconds: float = 0.0


@dataclass
class StageLog:
    wanted: Sequence[str]
    progress: Progress
    entries: list[Stage] = field(default_factory=list)
    # Raises if the checkpoint has changed. Call it before keeping anything that was made from it.
    check_inputs: Callable[[], None] = lambda: None

    @contextmanager
    def timed(self, name: str) -> Iterator[tuple[Stage, Update]]:
        stage, start = Stage(name), time.perf_counter()
        with self.progress.task(name) as update:
            yield stage, update
        stage.seconds = time.perf_counter() - start
        self.entries.append(stage)

    def skip(self, name: str, status: Status, detail: str) -> None:
        self.entries.append(Stage(name, status, detail))

    def cached(self, name: str, key: str, make: Callable[[Path, Update], None]) -> Path:
        """Run a stage that fills a folder, unless the cache has that folder under `key`."""

        def make_and_check(out: Path) -> None:
            make(out, update)
            self.check_inputs()
            (out / _SHARDS).write_text(_shard_digests(out, update))

        with self.timed(name) as (stage, update):
            folder, reused = cached(name, key, make_and_check)
            # Bundles link these shards, and the cache's seal misses an edit that keeps the mtime.
            if reused and not _has_its_shards(folder, update):
                (folder / _SHARDS).write_text("")  # which breaks the seal
                folder, reused = cached(name, key, make_and_check)
            stage.status = "reused" if reused else "done"
        return folder


def _shard_digests(folder: Path, update: Update) -> str:
    return f"{full_digests(sorted(folder.rglob('*.safetensors')), update)}"


def _has_its_shards(folder: Path, update: Update) -> bool:
    record = folder / _SHARDS
    return record.is_file() and record.read_text() == _shard_digests(folder, update)

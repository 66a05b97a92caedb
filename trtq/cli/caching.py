"""`trtq cache`: the cache's entries and their sizes, and pruning them."""

from datetime import datetime
from typing import Any

from trtq.cli.output import print_json, say, table
from trtq.util.cache import cache_folder
from trtq.util.cache_entries import CacheEntry, entries, prune, used_bytes
from trtq.util.messages import human_bytes

_SECONDS_A_DAY = 86_400


def cache(*, pruning: bool, days: float, as_json: bool) -> None:
    removed = prune(days * _SECONDS_A_DAY) if pruning else []
    kept, total = entries(), used_bytes()
    freed = sum(entry.bytes - entry.shared_bytes for entry in removed)
    if as_json:
        print_json(
            {
                "path": str(cache_folder()),
                "bytes": total,
                "entries": [_document(entry) for entry in kept],
                "removed": [_document(entry) for entry in removed],
                "freed_bytes": freed,
            }
        )
        return
    if pruning:
        say(f"Removed {_counted(removed)}, which freed {human_bytes(freed)}.")
        if shared := sum(entry.shared_bytes for entry in removed):
            say(f"Another {human_bytes(shared)} stay on disk, because bundles link to them.")
    _show(kept, total)


def _counted(found: list[CacheEntry]) -> str:
    return "1 entry" if len(found) == 1 else f"{len(found):,} entries"


def _last_used(entry: CacheEntry) -> datetime:
    return datetime.fromtimestamp(int(entry.last_used)).astimezone()


def _document(entry: CacheEntry) -> dict[str, Any]:
    return entry._asdict() | {"path": str(entry.path), "last_used": _last_used(entry).isoformat()}


def _show(kept: list[CacheEntry], total: int) -> None:
    say(f"{cache_folder()}: {_counted(kept)}, {human_bytes(total)} in all", "bold")
    rows = [
        (e.stage, e.key, human_bytes(e.bytes), f"{_last_used(e):%Y-%m-%d %H:%M}", e.status)
        for e in kept
    ]
    table(rows, "stage", "key", "size>", "last used", "status")
    if (other := total - sum(entry.bytes for entry in kept)) > 0:
        say(f"Logs and other files take {human_bytes(other)}. Pruning leaves them.", "dim")
    for entry in kept:
        if entry.status == "damaged":
            say(
                f"{entry.path} has a damaged seal, so pruning cannot tell which of its files are "
                "trtq's. Delete it yourself; a build that needs it makes it again.",
                "yellow",
            )

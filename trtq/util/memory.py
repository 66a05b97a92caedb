"""How much more host memory this process may take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for cgroup v2 and v1: the file with the limit, and the use in memory.stat.
_CONTROLLERS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def available_memory() -> int:
    """The machine's memory, the container's limit, and `ulimit -d` and `-v` all bound it."""
    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    used = psutil.Process().memory_info()
    for limit, taken in ((resource.RLIMIT_DATA, used.data), (resource.RLIMIT_AS, used.vms)):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            room.append(allowed - taken)
    return max(0, min(room))


def _room_in_cgroups() -> Iterator[int]:
    """The process's own group, and each one above it. A container sees only the top one."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, place = line.split(":", 2)
        group = Path(place.lstrip("/"))
        for folder in (_MOUNT / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # no such group, or a limit of "max"
                limit, use = _CONTROLLERS[controller]
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(counts[use])

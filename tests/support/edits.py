"""Changes to a shard that are hard to notice."""

import json
import os

import torch

from devtools.helpers import editing_tensors

SHARD = "model.safetensors"


def pad(folder):
    """Make the shard too large for its samples to cover, with a tensor that a build leaves out."""
    with editing_tensors(folder) as tensors:
        tensors["mtp.padding"] = torch.ones(2**23, dtype=torch.uint8)
    return folder


def offset_of(shard, tensor):
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length + json.loads(file.read(length))[tensor]["data_offsets"][0]


def overwrite(path, offset, data, *, keep_mtime=True):
    """In place, and by default leaving no trace but the ctime."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock is coarse
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)
    if keep_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_between_samples(shard):
    """Samples end at each sixteenth of the file, so this is halfway between two."""
    overwrite(shard, shard.stat().st_size * 17 // 32, bytes(4096))

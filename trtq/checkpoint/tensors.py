"""The tensors of a safetensors checkpoint: headers up front, contents read on demand.

The safetensors library gives neither file offsets nor the headers of a remote or broken file, and
planning needs all three, so the header is read here.
"""

import copy
import functools
import math
import operator
import struct
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json  # faster than json, on 70 MB of headers and index

from trtq.checkpoint.shard import Shard
from trtq.core.declarations import Interleaved
from trtq.core.dtypes import Array, from_bytes
from trtq.core.findings import Fault, Findings
from trtq.core.parsing import MAX_JSON_BYTES, read_json
from trtq.util.messages import brief

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

STORED_TYPES = {
    "F64": ("float64", 64),
    "F32": ("float32", 32),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F8_E4M3": ("fp8", 8),
    "F8_E5M2": ("fp8_e5m2", 8),
    "F8_E8M0": ("e8m0", 8),
    "F4": ("fp4", 4),
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}
_WINDOW = 2**12  # bytes that are read around a scalar
_CHUNK = 2**24  # bytes
_FLOAT32 = struct.Struct("<f")
_new = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    shard: str
    offset: int  # from the start of the file
    size: int

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


# (shard, byte count) -> (at most that many bytes from its start, the file's size)
ReadStart = Callable[[str, int], tuple[bytes, int]]


class Tensors:
    def __init__(
        self, folder: Path | None, table: dict[str, TensorInfo], shards: list[str]
    ) -> None:
        self.folder = folder  # None if only the headers are at hand
        self.table = table
        self.shards = shards
        self.files: dict[str, Shard] = {}  # by `TensorInfo.shard`; those whose headers were read
        self._window = "", 0, b""
        self._arrays: Mapping[str, Array] = {}  # those that lie in no file
        self._pieces: Mapping[str, list[TensorInfo]] = {}  # those that lie in several places
        self.interleaved: dict[str, Interleaved] = {}  # the modules that are shown stacked

    def with_arrays(self, arrays: Mapping[str, Array]) -> "Tensors":
        """The arrays are in float32."""
        tensors = copy.copy(self)
        added = {
            name: TensorInfo("float32", x.shape, "", 0, x.nbytes) for name, x in arrays.items()
        }
        tensors.table, tensors._arrays = ChainMap(added, self.table), arrays  # type: ignore[assignment]
        return tensors

    def with_file(self, path: Path) -> "Tensors":
        files = dict(self.files)
        header = _read_header(str(path.absolute()), functools.partial(_read_start, Path(), files))
        tensors = copy.copy(self)
        tensors.table, tensors.files = {**self.table, **header}, files
        return tensors

    def with_rows(self, rows: Mapping[str, Sequence[tuple[str, range]]]) -> "Tensors":
        """Each named tensor of the result holds the given rows of stored ones, end to end."""

        def piece(name: str, own: range) -> TensorInfo:
            info = self.table[name]
            row = info.size // info.shape[0]
            return info._replace(offset=info.offset + own.start * row, size=len(own) * row)

        tensors, changed = copy.copy(self), {}
        pieces = {name: [piece(*part) for part in parts] for name, parts in rows.items()}
        for name, parts in rows.items():
            shape = sum(len(own) for _, own in parts), *self.table[name].shape[1:]
            size = sum(part.size for part in pieces[name])
            changed[name] = self.table[name]._replace(shape=shape, size=size)
        tensors.table = ChainMap(changed, self.table)  # type: ignore[assignment]
        tensors._pieces = {**self._pieces, **pieces}
        return tensors

    def with_tensors_of(self, other: "Tensors", names: Mapping[str, str]) -> "Tensors":
        """Each of `names` gives a new name to a tensor of another checkpoint."""
        tensors = copy.copy(self)
        tensors.files = self.files | {f"/{shard}": file for shard, file in other.files.items()}
        tensors.table = {**self.table, **{new: other.table[old] for new, old in names.items()}}
        tensors._pieces = dict(self._pieces)
        for new, old in names.items():
            pieces = other._pieces.get(old, [other.table[old]])
            tensors._pieces[new] = [piece._replace(shard=f"/{piece.shard}") for piece in pieces]
        return tensors

    def raw(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """A copy of the stored bytes, or of the slice `[start:stop]` of them."""
        if name in self._arrays:
            return self._arrays[name].reshape(-1).view(np.uint8)[start:stop].copy()
        info = self.table[name]
        part = range(info.size)[start:stop]
        if name not in self._pieces:
            return self.files[info.shard].read(info.offset + part.start, len(part))
        found, at = [np.empty(0, np.uint8)], 0
        for piece in self._pieces[name]:
            if own := range(max(part.start - at, 0), min(part.stop - at, piece.size)):
                found.append(self.files[piece.shard].read(piece.offset + own.start, len(own)))
            at += piece.size
        return np.concatenate(found)

    def chunks(self, name: str) -> Iterator[Array]:
        for start in range(0, self.table[name].size, _CHUNK):
            yield self.raw(name, start, start + _CHUNK)

    def array(self, name: str) -> Array:
        info = self.table[name]
        return from_bytes(self.raw(name), info.dtype, info.shape)

    def scalar(self, name: str) -> float:
        info = self.table[name]
        if info.dtype != "float32":
            return float(self.array(name).astype(np.float32).item())
        # Writers sort tensors by type, so one read gives the scales of hundreds of modules.
        shard, start, data = self._window
        if shard != info.shard or not start <= info.offset <= start + len(data) - 4:
            file, start = self.files[info.shard], info.offset - info.offset % _WINDOW
            data = file.read(start, min(_WINDOW + 4, file.stamp.size - start)).tobytes()
            self._window = info.shard, start, data
        value: float = _FLOAT32.unpack_from(data, info.offset - start)[0]
        return value


def _read_start(folder: Path, files: dict[str, Shard], shard: str, count: int) -> tuple[bytes, int]:
    """Open the shard into `files`, so that its tensors come from the file that gave its header."""
    if shard not in files:
        try:
            files[shard] = Shard(folder / shard)
        except OSError as error:
            raise Fault("file-unreadable", f"Cannot read {shard}: {error.strerror}.") from None
    size = files[shard].stamp.size
    return files[shard].read(0, min(count, size)).tobytes(), size


def open_tensors(folder: Path, findings: Findings) -> Tensors | None:
    """The tensors of a local checkpoint, or None if it has no weights."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    files: dict[str, Shard] = {}
    read_start = functools.partial(_read_start, folder, files)
    if tensors := read_tensors(folder, names, read_start, findings, local=True):
        tensors.files = files
    return tensors


def read_tensors(
    folder: Path, files: Collection[str], read_start: ReadStart, findings: Findings, *, local: bool
) -> Tensors | None:
    """Read every shard's header. `folder` holds the index, and `files` lists the checkpoint."""
    shards, listed = list_shards(folder, files, findings)
    if not any(shard in files for shard in shards):  # the configs were downloaded alone
        return None
    table: dict[str, TensorInfo] = {}
    read: dict[str, dict[str, TensorInfo]] = {}
    for shard in shards:
        with findings.catching():
            if shard not in files:
                raise Fault("shard-missing", f"{INDEX} lists {shard}, which is not there.")
            header = _read_header(shard, read_start)
            expected = len(table) + len(header)
            table |= header
            read[shard] = header
            if len(table) < expected:
                name, other = next(
                    (n, s) for s in read for n in read[s] if table[n].shard == shard != s
                )
                raise Fault("shard-invalid", f"{name} is in both {other} and {shard}.")
    for name, shard in listed.items():
        if name not in table and shard in read:
            findings.add("tensor-missing", f"{INDEX} lists {name}, but {shard} lacks it.")
    return Tensors(folder if local else None, table, shards)


def list_shards(
    folder: Path, files: Collection[str], findings: Findings
) -> tuple[list[str], dict[str, str]]:
    """The files that hold the weights, and the index's tensor-to-file map if there is one."""
    if INDEX in files:
        listed = _read_index(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict) or set(map(type, listed.values())) != {str}:
            raise Fault("file-unreadable", f"{INDEX} needs a `weight_map` of names to files.")
        shards = sorted(set(listed.values()))
        for shard in shards:
            if Path(shard).name != shard or shard in ("", "..") or "\\" in shard:
                raise Fault("index-escapes", f"{INDEX} points outside its folder: {brief(shard)}.")
        # A stale index may lie beside a single file. transformers, too, takes the file.
        if SINGLE not in files or SINGLE in shards:
            return shards, listed
    if SINGLE in files:
        return [SINGLE], {}
    shards = sorted(name for name in files if name.endswith(".safetensors") and name[0] != ".")
    others = sorted(name for name in files if name.endswith((".bin", ".pt", ".pth", ".gguf")))
    if others and not shards:
        findings.add("weights-not-safetensors", f"The weights are in {others[0]}.")
    return shards, {}


def _read_index(path: Path) -> dict[str, Any]:
    with suppress(ValueError, OSError):
        if path.stat().st_size <= MAX_JSON_BYTES and isinstance(
            index := from_json(path.read_bytes()), dict
        ):
            return index
    return read_json(path)  # it takes other encodings, and explains what is wrong


def _read_header(shard: str, read_start: ReadStart) -> dict[str, TensorInfo]:
    start, file_size = read_start(shard, 64)
    if start.startswith(b"version https://git-lfs"):
        raise Fault("shard-lfs-pointer", f"{shard} is a Git LFS pointer, not the weights.")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise Fault(
            "shard-invalid",
            f"{shard} is not a safetensors file, or its header is over {MAX_HEADER_BYTES:,} bytes.",
        )
    data_start = 8 + length
    if data_start > file_size:
        raise Fault("shard-truncated", f"{shard} ends inside its header, at {file_size:,} bytes.")

    table = {}
    name = "the header"
    layouts: dict[object, tuple[str, tuple[int, ...], float]] = {}  # experts repeat a few shapes
    try:
        entries = from_json(read_start(shard, data_start)[0][8:])
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            key = (entry["dtype"], *entry["shape"])
            if key not in layouts:
                layouts[key] = _layout(*key)
            dtype, shape, size = layouts[key]
            begin, end = entry["data_offsets"]
            if end - begin != size or type(begin) is not int or type(end) is not int:
                raise ValueError
            table[name] = _new(TensorInfo, (dtype, shape, shard, data_start + begin, end - begin))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Fault("shard-invalid", f"{shard}: {name[:200]} is malformed.") from None

    end = data_start
    for offset, size in sorted(map(operator.itemgetter(3, 4), table.values())):
        if offset < end:
            raise Fault("shard-invalid", f"{shard}: tensors overlap at byte {offset:,}.")
        end = offset + size
    if end > file_size:
        raise Fault("shard-truncated", f"{shard} has {file_size:,} of its {end:,} bytes.")
    return table


def _layout(stored_type: str, *shape: int) -> tuple[str, tuple[int, ...], float]:
    dtype, bits = STORED_TYPES[stored_type]
    if len(shape) > 8 or any(type(n) is not int or not 0 <= n < 2**48 for n in shape):
        raise ValueError
    return dtype, shape, math.prod(shape) * bits / 8

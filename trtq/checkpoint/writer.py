"""Writing a safetensors file a piece at a time. The library would hold all of it in memory."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtq.checkpoint.tensors import STORED_TYPES
from trtq.core.dtypes import DTYPES, Array

_CODES = {name: (code, bits) for code, (name, bits) in STORED_TYPES.items()}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    pieces: Callable[[], Iterable[Array]] | None  # its bytes, in order; None leaves a hole

    @staticmethod
    def of(name: str, dtype: str, values: Array | float) -> "Entry":
        array = np.asarray(values).astype(DTYPES[dtype].numpy)
        return Entry(name, dtype, array.shape, lambda: [array])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _CODES[self.dtype][1] // 8


def write_tensors(path: Path, entries: Iterable[Entry]) -> None:
    # Widest first, so that each is aligned; and single numbers together, for planning to read.
    ordered = sorted(entries, key=lambda entry: (-_CODES[entry.dtype][1], bool(entry.shape)))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in ordered:
        start, end = end, end + entry.size
        header[entry.name] = {
            "dtype": _CODES[entry.dtype][0],
            "shape": list(entry.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in ordered:
            if entry.pieces is None:
                file.seek(entry.size, 1)
                continue
            written = sum(file.write(piece.ravel().view(np.uint8).data) for piece in entry.pieces())
            assert written == entry.size, entry.name
        file.truncate()

"""The table of tile sizes, by GPU generation. `scripts/gpu_check.py --tune` rewrites it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

TABLE = Path(__file__).with_name("tiles.json")


@dataclass(frozen=True)
class Tile:
    """One program of a kernel works on a tile, in a 16-bit model. Each size is a power of two."""

    rows: int  # of a weight, of queries, or of a state
    warps: int
    step: int = 0  # what its loop takes at a time: a weight's columns, or keys
    tokens: int = 0  # the most that a product takes at once


@dataclass(frozen=True)
class Tiles:
    """One generation's row of the table."""

    multiprocessors: int  # of the card that launches must fill
    tuned_on: str | None  # the card that timed these; None if they were chosen from their cubins
    kernels: Mapping[str, Tile]
    sm: int = field(default=0, compare=False)  # the target, which may borrow another's row

    @property
    def has_tensor_memory(self) -> bool:
        """Its tensor cores keep their sums there, and not in registers."""
        return self.sm in (100, 103, 110)

    @property
    def must_unfold_fp8_sums(self) -> bool:
        """Its FP8 sums are short, and by default Triton folds a float32 addition into them."""
        return self.sm == 89

    @property
    def min_fp4_rows(self) -> int:
        """Triton puts a tile of so many rows on FP4 tensor cores. It is 0 on sm_121, for none."""
        return 128 if self.has_tensor_memory else 16 if self.sm == 120 else 0

    @property
    def enough_programs(self) -> int:
        """So many fill the card. A few idle multiprocessors cost less than a second, thin wave."""
        return -(-self.multiprocessors * 9 // 10)


def read_table(path: Path = TABLE) -> dict[int, Tiles]:
    return {
        int(sm): Tiles(**row | {"kernels": {n: Tile(**t) for n, t in row["kernels"].items()}})
        for sm, row in json.loads(path.read_bytes()).items()
    }


def write_table(table: Mapping[int, Tiles], path: Path = TABLE) -> None:
    """Each tile gets a line. A reader sees the old table or the new one, whole."""
    rows = []
    for sm, tiles in sorted(table.items()):
        lines = [
            f'   "{name}": {json.dumps({key: n for key, n in vars(tile).items() if n})}'
            for name, tile in tiles.kernels.items()
        ]
        rows.append(
            f' "{sm}": {{\n  "multiprocessors": {tiles.multiprocessors},\n'
            f'  "tuned_on": {json.dumps(tiles.tuned_on)},\n'
            '  "kernels": {\n' + ",\n".join(lines) + "\n  }\n }"
        )
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    partial.replace(path)


def tiles_for(sm: int, path: Path = TABLE) -> Tiles:
    """A generation without a row takes that of the nearest older one, or else the oldest."""
    table = read_table(path)
    row = table[max((known for known in table if known <= sm), default=min(table))]
    return replace(row, sm=sm)

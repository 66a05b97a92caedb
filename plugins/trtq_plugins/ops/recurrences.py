"""The programs of the ops that keep a state."""

from typing import Any

from trtq_plugins.ops.products import format_of
from trtq_plugins.ops.sizes import ceil, cover
from trtq_plugins.program import Buffer, Launch, Program, Size, launch, size
from trtq_plugins.tiles import Tile, Tiles

_CHUNK = 64  # the tokens that a recurrence solves at once


def causal_conv1d(
    x: Buffer, codes: Buffer, pool: Buffer, lengths: Buffer | None = None, **given: Any
) -> Program:
    taps, tokens = pool.width(1) + 1, x.size(1) if lengths else 1
    y, span = Buffer("y", x.dtype, x.shape), max(taps, 8)
    convolve = launch(
        "recurrences.conv1d",
        [ceil(x.width(), 256), size(tokens).over(span), x.size(0)],
        1,
        x=x,
        codes=codes,
        pool=pool,
        lengths=lengths,
        y=y,
        tokens=tokens,
        **{name: given.get(name) for name in ("scales", "scale", "bias", "slots")},
        FORMAT=format_of(codes, given.get("scales")),
        CHANNELS=x.width(),
        TAPS=taps,
        SPAN=span,
        TILE=256,
    )
    return Program(y, [convolve])


def _one_token(name: str, values: Buffer, keys: Buffer, inputs: dict[str, Any]) -> Program:
    """Each program holds the state of one head, for a tile of the values' width."""
    y, tile = Buffer("y", "float32", values.shape), cover(values.width(), 16, 32)
    step = launch(
        f"recurrences.{name}_token",
        [ceil(values.width(), tile), values.width(-2), values.size(0)],
        **inputs,
        y=y,
        HEADS=values.width(-2),
        GROUPS=keys.width(-2),
        WIDTH=values.width(),
        SIZE=keys.width(),
        TILE=tile,
    )
    return Program(y, [step])


class _Chunks:
    """The buffers and launches that both recurrences have for a prompt."""

    def __init__(self, values: Buffer, keys: Buffer) -> None:
        self._batch, self._heads = values.size(0), values.width(2)
        self._count, self._width, self._size = (
            values.size(1).over(_CHUNK),
            values.width(),
            keys.width(),
        )
        self._common: dict[str, Any] = {
            "tokens": values.size(1),
            "HEADS": self._heads,
            "GROUPS": keys.width(2),
            "CHUNK": _CHUNK,
        }
        self.y = Buffer("y", "float32", values.shape)
        self.states = self.scratch("states", self._size, self._width)
        self.kept = self.scratch("kept")

    def scratch(self, name: str, *shape: int) -> Buffer:
        """The buffer has a place for each chunk of each head."""
        return Buffer(name, "float32", [self._batch, self._count, self._heads, *shape])

    def prepare(self, name: str, warps: int, **given: Any) -> Launch:
        grid: list[Size | int] = [self._count, self._heads, self._batch]
        return launch(f"chunks.{name}", grid, warps, **given, kept=self.kept, **self._common)

    def carry(self, name: str, tile: Tile, **given: Any) -> Launch:
        return self._tiled(name, tile, size(1), given | {"kept": self.kept})

    def results(self, name: str, tile: Tile, **given: Any) -> Launch:
        return self._tiled(name, tile, self._count, given | {"y": self.y})

    def _tiled(self, name: str, tile: Tile, chunks: Size, given: dict[str, Any]) -> Launch:
        rows = cover(self._width, 16, tile.rows)
        return launch(
            f"chunks.{name}",
            [chunks * ceil(self._width, rows), self._heads, self._batch],
            tile.warps,
            **given,
            **self._common,
            states=self.states,
            WIDTH=self._width,
            SIZE=self._size,
            TILE=rows,
        )


def _among(given: dict[str, Any], roles: str) -> dict[str, Any]:
    return {role: given[role] for role in roles.split()}


def mamba2_scan(*, max_tokens: int, tiles: Tiles, **given: Any) -> Program:
    if "lengths" not in given:
        return _one_token("scan", given["x"], given["b"], given)
    chunks = _Chunks(given["x"], given["b"])
    weights = chunks.scratch("weights", _CHUNK)
    carry, results = tiles.kernels["scan_carry"], tiles.kernels["scan_results"]
    launches = [
        chunks.prepare("scan_weights", 1, **_among(given, "dt a lengths"), weights=weights),
        chunks.carry(
            "scan_carry", carry, **_among(given, "x b lengths pool slots"), weights=weights
        ),
        chunks.results("scan_results", results, **_among(given, "x dt b c a lengths")),
    ]
    return Program(chunks.y, launches, [weights, chunks.kept, chunks.states])


def gated_delta_rule(*, max_tokens: int, tiles: Tiles, levels: int = 0, **given: Any) -> Program:
    v, k = given["v"], given["k"]
    if "lengths" not in given:
        return _one_token("delta", v, k, given)
    chunks = _Chunks(v, k)
    dtype, terms = ("float32", 1) if v.dtype == "float32" else ("bfloat16", 2)
    made = {
        "k_terms": Buffer("k_terms", dtype, [*k.shape[:3], terms, k.width()]),
        "mixing": Buffer("mixing", dtype, [*v.shape[:3], terms, _CHUNK]),
        "weights": chunks.scratch("weights", 2, _CHUNK),
    }
    inputs = _among(given, "v k g beta lengths")
    carry, results = tiles.kernels["delta_carry"], tiles.kernels["delta_results"]
    launches = [
        chunks.prepare("delta_mixing", 4, **inputs, **made, SIZE=k.width()),
        chunks.carry(
            "delta_carry", carry, **_among(given, "v lengths pool slots"), **made, y=chunks.y
        ),
        chunks.results("delta_results", results, **_among(given, "v q k g lengths")),
    ]
    return Program(chunks.y, launches, [*made.values(), chunks.kept, chunks.states])

"""The program of paged attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trtq_plugins.ops.sizes import ceil, cover, in_turn
from trtq_plugins.program import Buffer, Launch, Program, Size, launch, size
from trtq_plugins.tiles import Tile, Tiles

MAX_SPLITS, MIN_KEYS = 64, 128  # of a context and in one split, where splits only fill the card
SPAN = 1024  # the keys in a split of a context that is longer than the batch's others


class Rounded(NamedTuple):
    rows: dict[str, Buffer]
    launches: list[Launch]
    scratch: list[Buffer]


def tile_for(
    tiles: Tiles, query: int, value: int, dtype: str, latent: bool, decoding: bool
) -> Tile:
    """The table has tiles for three widths of a head. Wider heads and types get smaller ones."""
    if latent:
        kind, made_for = "latent", 512
    elif value > 128 or query > 192:
        kind, made_for = "wide", 256
    else:
        kind, made_for = "narrow", 128
    tile = tiles.kernels[f"attention_{kind}_{'decode' if decoding else 'prefill'}"]
    excess = cover(ceil(max(value, query * 2 // 3), made_for), 1)
    rows, keys = tile.rows // excess, tile.step // excess
    if value > 256 and not latent and decoding:
        rows = min(rows, 32)  # registers hold the whole sums of no more rows
    elif value > 256 and not latent and tiles.has_tensor_memory:  # which takes the sums
        keys = 2 * tile.step
    if dtype == "float32":  # a product holds each operand as two terms of 32 bits
        max_side = 4096 // (made_for * excess)
        rows, keys = min(rows, max_side), min(keys, max_side)
    return replace(tile, rows=max(16, rows), step=max(16, keys))


def round_keys(dtype: str, new: Mapping[str, Buffer], given: Mapping[str, Any]) -> Rounded:
    """The step's own `k` and any `v`, as the cache will hold them, in buffers of `dtype`."""
    codes = {part: Buffer(f"{part}_codes", dtype, rows.shape) for part, rows in new.items()}
    k, v = new["k"], new.get("v")
    rows = k.size(0) * k.size(1) * k.width(2)
    tile = max(1, 1024 // cover(max(part.width() for part in new.values())))
    rounding = launch(
        "attention.round_keys",
        [rows.over(tile)],
        k=k,
        v=v,
        k_scale=given.get("k_scale"),
        v_scale=given.get("v_scale"),
        k_codes=codes["k"],
        v_codes=codes.get("v"),
        rows=rows,
        KEY=k.width(),
        VALUE=v.width() if v else 0,
        TILE=tile,
    )
    return Rounded(codes, [rounding], list(codes.values()))


def partial_results(y: Buffer, count: Size) -> tuple[Buffer, Buffer]:
    """Room for `count` results of all heads, and for the logarithms of their sums of weights."""
    shape: list[Size | int] = [count, y.width(2)]
    return Buffer("parts", "float32", [*shape, y.width()]), Buffer("logs", "float32", shape)


def merges(
    y: Buffer, parts: Buffer, logs: Buffer, when: Size, max_batch: int, tiles: Tiles, **splits: Any
) -> list[Launch]:
    """A small batch has many splits and needs many programs. A large one has few, and needs few."""
    batch, heads, value = y.size(0), y.width(2), y.width()
    few = ceil(8 * tiles.multiprocessors, heads * ceil(value, 64))
    columns = cover(value, 64, 512)
    shapes = [(MAX_SPLITS, 64), (max(16, 4096 // columns), columns)][: 1 + (max_batch > few)]
    turns = in_turn(batch, [few] * len(shapes))
    return [
        launch(
            "splits.merge",
            [when * turn * ceil(value, tile_columns), heads, batch],
            parts=parts,
            logs=logs,
            y=y,
            **splits,
            HEADS=heads,
            VALUE=value,
            TILE_SPLITS=tile_splits,
            TILE_COLUMNS=tile_columns,
        )
        for turn, (tile_splits, tile_columns) in zip(turns, shapes, strict=True)
    ]


def paged_attention(
    q: Buffer,
    k: Buffer,
    v: Buffer,
    k_pool: Buffer,
    table: Buffer,
    q_latent: Buffer | None = None,
    *,
    scale: float,
    window: int,
    latent: int,
    max_tokens: int,
    tiles: Tiles,
    chunked: int = 0,
    result: str = "y",
    **given: Any,
) -> Program:
    batch, tokens, heads, kv_heads = q.size(0), q.size(1), q.width(2), k.width(2)
    page, value, decoding = k_pool.width(1), v.width(), q.shape[1] == 1
    y, group = Buffer(result, q.dtype, [*q.shape[:3], value]), heads // kv_heads
    # A key is read in two parts, each a power of two wide: 192 as 128 and 64.
    first = value if latent else 1 << (k.width().bit_length() - 1)
    query = q.width() + (q_latent.width() if q_latent else 0)
    tile = tile_for(tiles, query, value, q.dtype, bool(latent), decoding)

    def attend(programs: Size, sequences: Size, rows: int, **more: Any) -> Launch:
        """`programs` are those of one KV head and one of `sequences`, or in decode one split."""
        # Hopper's products take 64 rows, and registers hold half of so many rows of wide sums.
        halved = (bool(latent) or value > 256) and rows >= 64 and value % 32 == 0
        halved = halved and not (decoding or (bool(latent) and tiles.has_tensor_memory))
        return launch(
            "attention.attend",
            [programs * (2 if halved else 1), kv_heads, sequences],
            tile.warps,
            q=q,
            q_latent=q_latent,
            k_pool=k_pool,
            table=table,
            y=y,
            **{n: given.get(n) for n in ("v_pool", "starts", "k_scale", "v_scale", "sinks")},
            **more,
            batch=batch,
            tokens=tokens,
            pages=table.size(1),
            HEADS=heads,
            KV_HEADS=kv_heads,
            KEY=k.width(),
            VALUE=value,
            PAGE=page,
            FIRST=first,
            SECOND=query - first,
            LATENT=bool(latent),
            HALVED=halved,
            ROUNDED=not decoding,
            SCALE=scale,
            WINDOW=window,
            CHUNKED=bool(chunked),
            RING=max(1, ceil(window - 1, page)) * page,
            TILE_ROWS=rows,
            TILE_KEYS=tile.step,
        )

    if not decoding:
        # Many tiles read each of the step's own keys. FP8 becomes float16 in one instruction, so
        # that is the type of the cached keys' products.
        dtype = "float16" if "k_scale" in given and k.dtype != "float32" else k.dtype
        own = round_keys(dtype, {"k": k, "v": v}, given)
        programs = (tokens * group).over(tile.rows)
        unsplit = dict.fromkeys(("parts", "logs", "ranges", "max_splits"))
        whole = attend(programs, batch, tile.rows, **own.rows, **unsplit)
        return Program(y, [*own.launches, whole], own.scratch)

    # Where even the most splits leave the card idle, a group's heads take several narrow tiles.
    bands = [(0, cover(group, 16, tile.rows))]
    if bands[0][1] > 16 and (starved := (tiles.enough_programs - 1) // (MAX_SPLITS * kv_heads)):
        bands.insert(0, (starved, 16))
    turns = in_turn(batch, [limit for limit, _ in bands])
    slots = table.size(1) * page
    min_keys = MIN_KEYS // 2 if window and value >= 256 else MIN_KEYS  # a window has few keys
    # A multiprocessor holds several programs of four warps at once, and each runs the slower.
    depth = 4 if tile.warps <= 4 else 1
    filling = [ceil(2 * tiles.enough_programs, ceil(group, rows) * kv_heads) for _, rows in bands]
    parts, logs = partial_results(y, batch + depth * max(filling))
    ranges = Buffer("ranges", "int32", [batch, 2])
    launches, any_split = [], size(0)
    for turn, (_, rows), wanted in zip(turns, bands, filling, strict=True):
        # Bound the splits that `find_split` adds to fill the card, and those for long contexts.
        to_fill = (slots.over(min_keys).at_most(MAX_SPLITS) + -1) * batch.below(wanted)
        for_long = (slots.over(SPAN) + -1) * size(1).below(batch)
        further = ((batch * to_fill).at_most(wanted) + batch * for_long).at_most(depth * wanted)
        any_split += turn * further
        split = {"parts": parts, "logs": logs, "ranges": ranges, "max_splits": to_fill + 1}
        limits = {"WANTED": wanted, "SPARE": depth * wanted, "SPAN": SPAN}
        limits["MAX_BATCH"] = cover(max_tokens, 1)
        row_tiles = turn * ceil(group, rows)
        launches.append(attend(row_tiles, batch + further, rows, k=k, v=v, **split, **limits))
    merging = merges(
        y, parts, logs, any_split.at_most(1), max_tokens, tiles, ranges=ranges, splits=None
    )
    return Program(y, [*launches, *merging], [parts, logs, ranges])

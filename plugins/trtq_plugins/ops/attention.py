"""The program of paged attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trtq_plugins.ops.sizes import ceil, cover, in_turn
from trtq_plugins.program import Buffer, Launch, Program, Size, launch, size
from trtq_plugins.tiles import Tile, Tiles

MAX_SPLITS, MIN_KEYS = 64, 128  # of a context, and in one split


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


def split_results(y: Buffer, max_heads: Size, splits: Size) -> tuple[Buffer, Buffer, Launch]:
    """Buffers for `max_heads` results of all splits, and the launch that merges them."""
    parts = Buffer("parts", "float32", [max_heads, y.width()])
    logs = Buffer("logs", "float32", [max_heads])
    merge = launch(
        "attention.merge",
        [y.size(0) * y.width(2) * size(1).below(splits), ceil(y.width(), 64)],
        parts=parts,
        logs=logs,
        y=y,
        splits=splits,
        VALUE=y.width(),
        MAX_SPLITS=MAX_SPLITS,
    )
    return parts, logs, merge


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
    tiles: Tiles,
    chunked: int = 0,
    **given: Any,
) -> Program:
    batch, tokens, heads, kv_heads = q.size(0), q.size(1), q.width(2), k.width(2)
    page, value, decoding = k_pool.width(1), v.width(), q.shape[1] == 1
    y, group = Buffer("y", q.dtype, [*q.shape[:3], value]), heads // kv_heads
    # A key is read in two parts, each a power of two wide: 192 as 128 and 64.
    first = value if latent else 1 << (k.width().bit_length() - 1)
    query = q.width() + (q_latent.width() if q_latent else 0)
    tile = tile_for(tiles, query, value, q.dtype, bool(latent), decoding)

    def attend(programs: Size, rows: int, **more: Any) -> Launch:
        """`programs` are those of one sequence and KV head."""
        # Hopper's products take 64 rows, and registers hold half of so many rows of wide sums.
        halved = (bool(latent) or value > 256) and rows >= 64 and value % 32 == 0
        halved = halved and not (decoding or (bool(latent) and tiles.has_tensor_memory))
        return launch(
            "attention.attend",
            [programs * (2 if halved else 1), kv_heads, batch],
            tile.warps,
            q=q,
            q_latent=q_latent,
            k_pool=k_pool,
            table=table,
            y=y,
            **{n: given.get(n) for n in ("v_pool", "starts", "k_scale", "v_scale", "sinks")},
            **more,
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
        whole = attend(programs, tile.rows, **own.rows, parts=None, logs=None, splits=1)
        return Program(y, [*own.launches, whole], own.scratch)

    # A long context is split over programs, and their results are merged.
    wanted = 2 * tiles.enough_programs
    # Where even the most splits leave the card idle, a group's heads take several narrow tiles.
    bands = [(0, cover(group, 16, tile.rows))]
    if bands[0][1] > 16 and (starved := (tiles.enough_programs - 1) // (MAX_SPLITS * kv_heads)):
        bands.insert(0, (starved, 16))
    turns = in_turn(batch, [limit for limit, _ in bands])
    row_tiles = [when * ceil(group, rows) for (_, rows), when in zip(bands, turns, strict=True)]
    splits = size(wanted).over(sum(row_tiles[1:], row_tiles[0]) * batch * kv_heads)
    min_keys = MIN_KEYS // 2 if window and value >= 256 else MIN_KEYS  # a window has few keys
    splits = splits.at_most((table.size(1) * page).over(min_keys)).at_most(MAX_SPLITS)
    parts, logs, merge = split_results(y, (batch + ceil(wanted, kv_heads)) * heads, splits)
    launches = [
        attend(count * splits, rows, k=k, v=v, parts=parts, logs=logs, splits=splits)
        for count, (_, rows) in zip(row_tiles, bands, strict=True)
    ]
    return Program(y, [*launches, merge], [parts, logs])

"""The programs of the indexer, and of attention over the keys that it picks."""

from typing import Any

from trtq_plugins.ops.attention import (
    MAX_SPLITS,
    MIN_KEYS,
    Rounded,
    merges,
    partial_results,
    round_keys,
    tile_for,
)
from trtq_plugins.ops.sizes import ceil, cover
from trtq_plugins.program import Buffer, Launch, Program, launch, size
from trtq_plugins.tiles import Tiles

_QUERY_VALUES = 128 * 128  # that one program of the indexer holds, in 16 bits


def _like_the_cache(pool: Buffer, new: dict[str, Buffer], given: dict[str, Any]) -> Rounded:
    """No real token picks padding, so the rows of a 16-bit cache need no launch."""
    return round_keys(pool.dtype, new, given) if "k_scale" in given else Rounded(new, [], [])


def key_indexer(
    q: Buffer,
    weights: Buffer,
    k: Buffer,
    k_pool: Buffer,
    table: Buffer,
    starts: Buffer,
    *,
    top_k: int,
    **given: Any,
) -> Program:
    batch, tokens, heads, decoding = q.size(0), q.size(1), q.width(2), q.shape[1] == 1
    y = Buffer("y", "int32", [*q.shape[:2], top_k])
    keys = table.size(1) * k_pool.width(1) + tokens
    scores = Buffer("scores", "float32", [batch, tokens, keys])
    own = _like_the_cache(k_pool, {"k": k}, given)
    each = cover(heads) * cover(q.width()) * (4 if q.dtype == "float32" else 1)
    together = 1 if decoding else max(1, min(4, _QUERY_VALUES // each))
    span = 256 if decoding else 2048  # one query needs short spans to fill the card
    shared: dict[str, Any] = {"starts": starts, "scores": scores, "PAGE": k_pool.width(1)}
    shared |= {"tokens": tokens, "pages": table.size(1)}
    score = launch(
        "sparse.score_keys",
        [keys.over(span), tokens.over(together), batch],
        q=q,
        weights=weights,
        k=own.rows["k"],
        k_pool=k_pool,
        table=table,
        **shared,
        HEADS=heads,
        WIDTH=q.width(),
        SPAN=span,
        TILE_TOKENS=together,
        TILE_KEYS=32 if q.dtype == "float32" else 64,
    )
    tile = cover(top_k, 128, 1024)
    pick = launch("sparse.pick", [tokens, batch], y=y, **shared, TOP_K=top_k, TILE=tile)
    return Program(y, [*own.launches, score, pick], [*own.scratch, scores])


def sparse_attention(
    q: Buffer,
    k: Buffer,
    v: Buffer,
    k_pool: Buffer,
    table: Buffer,
    *,
    scale: float,
    top_k: int,
    max_tokens: int,
    tiles: Tiles,
    **given: Any,
) -> Program:
    batch, tokens, heads, value = q.size(0), q.size(1), q.width(2), v.width()
    y = Buffer("y", q.dtype, [*q.shape[:3], value])
    own = _like_the_cache(k_pool, {"k": k, "v": v}, given)
    # No two tokens share their keys, so prefill has the tiles of decode too.
    tile = tile_for(tiles, value + k.width(), value, q.dtype, latent=True, decoding=True)
    rows = cover(heads, 16, min(tile.rows, 32))
    inputs = ("q_latent", "v_pool", "starts", "picked", "k_scale", "v_scale")

    def attend(splits: Any, parts: Buffer | None, logs: Buffer | None) -> Launch:
        return launch(
            "sparse.attend_picked",
            [size(splits) * ceil(heads, rows), tokens, batch],
            tile.warps,
            q=q,
            k=own.rows["k"],
            v=own.rows["v"],
            k_pool=k_pool,
            table=table,
            y=y,
            **{name: given.get(name) for name in inputs},
            parts=parts,
            logs=logs,
            tokens=tokens,
            pages=table.size(1),
            splits=splits,
            HEADS=heads,
            KEY=k.width(),
            VALUE=value,
            SCALE=scale,
            PAGE=k_pool.width(1),
            TOP_K=top_k,
            TILE_ROWS=rows,
            TILE_KEYS=tile.step,
        )

    max_splits = min(ceil(top_k, MIN_KEYS // 4), MAX_SPLITS)
    if q.shape[1] != 1 or max_splits == 1:
        return Program(y, [*own.launches, attend(1, None, None)], own.scratch)
    wanted = 2 * tiles.enough_programs
    splits = size(wanted).over(batch * ceil(heads, rows)).at_most(max_splits)
    parts, logs = partial_results(y, batch + wanted)
    merging = merges(
        y, parts, logs, size(1).below(splits), max_tokens, tiles, ranges=None, splits=splits
    )
    launches = [*own.launches, attend(splits, parts, logs), *merging]
    return Program(y, launches, [*own.scratch, parts, logs])

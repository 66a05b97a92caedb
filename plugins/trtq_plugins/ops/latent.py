"""The program of latent attention in prefill, which has the weights that expand a latent."""

from dataclasses import replace
from typing import Any

from trtq_plugins.ops.attention import paged_attention, round_keys, tile_for
from trtq_plugins.ops.sizes import ceil, cover, in_turn
from trtq_plugins.program import Buffer, Launch, Program, Size, launch, size
from trtq_plugins.tiles import Tiles


def any_attention(**given: Any) -> Program:
    if "key_weight" not in given:
        return paged_attention(**given)
    q = given["q"]
    is_small, is_large = in_turn(q.size(0) * q.size(1), [given["max_absorbed"], 0])
    y = Buffer("y", q.dtype, [*q.shape[:3], given["value_weight"].width(1)])
    forms = [(is_small, _absorbed(y, **given)), (is_large, _expanded(y, **given))]
    launches = [
        replace(entry, grid=[when * entry.grid[0], *entry.grid[1:]])
        for when, form in forms
        for entry in form.launches
    ]
    # Both round the step's own keys, into buffers of one name and size.
    scratch = {buffer.name: buffer for _, form in forms for buffer in form.scratch}
    return Program(y, launches, list(scratch.values()))


def _project(x: Buffer, weight: Buffer, y: Buffer, batch: Size, rows: Size, **more: Any) -> Launch:
    options: dict[str, Any] = {"SHARED": False, "TRANSPOSED": False}
    options |= dict.fromkeys(("x_scale", "rotary", "rotary_scale"))
    options |= dict.fromkeys(("table", "starts", "pages", "begin", "PAGE")) | more
    heads, columns, depth = map(weight.width, range(3))
    if options["TRANSPOSED"]:
        columns, depth = depth, columns
    side = 64 if y.dtype == "float32" else 128
    tile_columns = cover(columns, 16, side)
    return launch(
        "latent.project",
        [heads * ceil(columns, tile_columns), rows.over(side), batch],
        8,
        x=x,
        weight=weight,
        y=y,
        rows=rows,
        **options,
        HEADS=heads,
        DEPTH=depth,
        COLUMNS=columns,
        ROTARY=y.width() - columns,
        TILE_ROWS=side,
        TILE_COLUMNS=tile_columns,
        STEP=cover(depth, 16, side // 2),
    )


def _absorbed(
    y: Buffer, q: Buffer, key_weight: Buffer, value_weight: Buffer, max_absorbed: int, **given: Any
) -> Program:
    """The key weight is applied to the queries and the value weight to the results."""
    tokens, rank = q.size(0) * q.size(1), key_weight.width()
    queries = Buffer("absorbed", q.dtype, [*q.shape[:3], rank + given["k"].width()])
    inner = paged_attention(queries, **given, result="mixed")
    launches = [
        _project(q, key_weight, queries, size(1), tokens, TRANSPOSED=True),
        *inner.launches,
        _project(inner.output, value_weight, y, size(1), tokens),
    ]
    bounded = [
        replace(buffer, shape=[tokens.at_most(max_absorbed), *buffer.shape[2:]])
        for buffer in (queries, inner.output)
    ]
    return Program(y, launches, [*bounded, *inner.scratch])


def _expanded(
    y: Buffer,
    q: Buffer,
    k_pool: Buffer,
    table: Buffer,
    starts: Buffer,
    *,
    scale: float,
    piece: int,
    pieces: int,
    tiles: Tiles,
    **given: Any,
) -> Program:
    """The step's own latents become each head's keys and values, and then each piece of context.

    A piece that the block table does not reach launches nothing.
    """
    batch, tokens, heads, page = q.size(0), q.size(1), q.width(2), k_pool.width(1)
    slots = table.size(1) * page
    in_a_piece = slots.at_most(piece)
    longer = tokens * in_a_piece.below(tokens) + in_a_piece * tokens.below(in_a_piece + 1)
    keys = Buffer("keys", q.dtype, [batch, longer, heads, q.width()])
    values = Buffer("values", q.dtype, [batch, longer, heads, y.width()])
    logs = Buffer("logs", "float32", y.shape[:3])
    tile = tile_for(tiles, q.width(), y.width(), q.dtype, latent=False, decoding=False)
    first = 1 << (q.width().bit_length() - 1)

    def take(k: Buffer, v: Buffer, rows: Size, begin: Size | None, **paged: Any) -> list[Launch]:
        shared = paged | {"begin": begin, "SHARED": True, "x_scale": given.get("v_scale")}
        rotary = {"rotary": k, "rotary_scale": given.get("k_scale")}
        attend = launch(
            "latent.attend_piece",
            [heads, tokens.over(tile.rows), batch * rows.at_most(1)],
            tile.warps,
            q=q,
            keys=keys,
            values=values,
            starts=starts,
            y=y,
            logs=logs,
            tokens=tokens,
            rows=rows,
            slots=slots,
            begin=begin,
            HEADS=heads,
            VALUE=y.width(),
            FIRST=first,
            SECOND=q.width() - first,
            SCALE=scale,
            TILE_ROWS=tile.rows,
            TILE_KEYS=tile.step,
        )
        return [
            _project(v, given["key_weight"], keys, batch, rows, **shared, **rotary),
            _project(v, given["value_weight"], values, batch, rows, **shared),
            attend,
        ]

    own = round_keys(q.dtype, {part: given[part] for part in "kv"}, given)
    launches = [*own.launches, *take(own.rows["k"], own.rows["v"], tokens, None)]
    paged = {"table": table, "starts": starts, "pages": table.size(1), "PAGE": page}
    for begin in range(0, pieces * piece, piece):
        rows = (slots + -begin).at_most(piece) * size(begin).below(slots)
        launches += take(k_pool, given["v_pool"], rows, size(begin), **paged)
    return Program(y, launches, [*own.scratch, keys, values, logs])

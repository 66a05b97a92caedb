"""Each fused op as a program: its tiles, its scratch and its launches.

An op takes its node's inputs and attributes by name, and `most_tokens`, the most that a step has.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trtq_plugins.program import BITS, Buffer, Launch, Program, Size, launch, size

_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_FEW_TOKENS = 16  # the narrowest tile of a tensor core
_CHUNK = 16  # the tokens that a recurrence solves at once


def _tile(length: int, least: int = 16, most: int = 2**30) -> int:
    """The power of two that covers a length, within limits."""
    return min(max(1 << (length - 1).bit_length(), least), most)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _format(codes: Buffer, scales: Buffer | None) -> str:
    """How kernels name a weight's format: the types of its codes and block scales, as `fp4/fp8`."""
    return f"{codes.dtype}/{scales.dtype}" if scales else codes.dtype


def _step(codes: Buffer, block_columns: int, row_bytes: int) -> int:
    """How many columns a product takes at a time: so many bytes a row, within one FP8 block."""
    step = min(row_bytes * 8 // BITS[codes.dtype], _tile(codes.width(), 32))
    if codes.dtype == "fp8" and 0 < block_columns < codes.width():
        return max(math.gcd(step, block_columns), 32)
    return step


def _add_parts(parts: Buffer, y: Buffer, when: Size | int = 1) -> Launch:
    count = y.size(0) * y.width()
    grid = [count.over(512) * when]
    return launch("products.add_parts", grid, parts=parts, y=y, count=count, PARTS=parts.width(0))


def weight_only_linear(
    x: Buffer,
    codes: Buffer,
    scale: Buffer,
    scales: Buffer | None = None,
    *,
    block_rows: int,
    block_columns: int,
    most_tokens: int,
    **_: Any,
) -> Program:
    tokens, (rows, columns) = x.size(0), (codes.width(0), codes.width(1))
    y = Buffer("y", x.dtype, [tokens, rows])

    def product(out: Buffer, tile: int, splits: int, row_bytes: int, when: Size) -> Launch:
        step = _step(codes, block_columns, row_bytes)
        return launch(
            "products.linear",
            [tokens.over(tile) * when, _ceil(rows, 64), splits],
            x=x,
            codes=codes,
            scales=scales,
            scale=scale,
            y=out,
            tokens=tokens,
            FORMAT=_format(codes, scales),
            ROWS=rows,
            COLUMNS=columns,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            SCALE_EACH_ROW=bool(scale.shape),
            SPAN=_ceil(columns, splits * step) * step,
            TILE_TOKENS=tile,
            TILE_ROWS=64,
            STEP=step,
        )

    # Few tokens make few programs, so the columns are split too.
    splits = max(1, min(_PROGRAMS // _ceil(rows, 64), columns // 512))
    few = tokens.below(_FEW_TOKENS + 1)
    parts = Buffer("parts", "float32", [splits, _FEW_TOKENS, rows])
    launches = [product(parts if splits > 1 else y, _FEW_TOKENS, splits, 128, few)]
    scratch = []
    if splits > 1:
        launches.append(_add_parts(parts, y, few))
        scratch.append(parts)
    if most_tokens > _FEW_TOKENS:
        tile, many = 64 if x.dtype == "float32" else 128, size(_FEW_TOKENS).below(tokens)
        launches.append(product(y, tile, 1, 8 * BITS[codes.dtype], many))
    return Program(y, launches, scratch)


class _Bank(NamedTuple):
    """One projection of all of a layer's experts. The default is one that the layer lacks."""

    codes: Buffer | None = None
    scales: Buffer | None = None
    scale: Buffer | None = None
    input_scale: Buffer | None = None
    block_rows: int = 0
    block_columns: int = 0
    fp8_input: int = 0

    @staticmethod
    def among(node: Mapping[str, Any], role: str) -> "_Bank":
        """A node names a bank's codes by its role, and the rest like `up_scales`."""
        names = {field: f"{role}_{field}" for field in _Bank._fields} | {"codes": role}
        return _Bank(**{field: node[name] for field, name in names.items() if name in node})

    @property
    def shape(self) -> list[int]:
        """Experts, rows and columns."""
        assert self.codes is not None
        return [self.codes.width(axis) for axis in range(3)]

    def arguments(self, tile_tokens: int, prefix: str = "") -> dict[str, Any]:
        """Those of the `experts` kernel, which takes a second bank under the prefix `gate_`."""
        codes, step = self.codes, 0
        if codes:
            row_bytes = min(128, 16 * BITS[codes.dtype]) if tile_tokens > _FEW_TOKENS else 128
            step = _step(codes, self.block_columns, row_bytes)
        arguments = {
            "codes": codes,
            "scales": self.scales,
            "scale": self.scale,
            "input_scale": self.input_scale,
            "FORMAT": _format(codes, self.scales) if codes else None,
            "BLOCK_ROWS": self.block_rows,
            "BLOCK_COLUMNS": self.block_columns,
            "FP8_INPUT": bool(self.fp8_input),
            "STEP": step,
        }
        return {(prefix.upper() if n.isupper() else prefix) + n: v for n, v in arguments.items()}


def routed_experts(
    x: Buffer, chosen: Buffer, shares: Buffer, *, activation: str, most_tokens: int, **given: Any
) -> Program:
    tokens, top_k = x.size(0), chosen.width()
    gate, up, down = (_Bank.among(given, role) for role in ("gate", "up", "down"))
    count, _, inner = down.shape
    if not gate.codes and up.shape[1] > inner:  # one bank holds the gate's rows, and then its own
        gate = up
    pairs = tokens * top_k
    groups = pairs.at_most(count)
    y = Buffer("y", x.dtype, x.shape)
    routes = Buffer("routes", "int32", [groups, tokens + 2])
    hidden = Buffer("hidden", x.dtype, [pairs, inner])
    parts = Buffer("parts", "float32", [top_k, tokens, x.width()])
    tile = _tile(min(most_tokens, 2 * most_tokens * top_k // count), _FEW_TOKENS, 64)

    def product(bank: _Bank, gate: _Bank, source: Buffer, out: Buffer) -> Launch:
        return launch(
            "products.experts",
            [_ceil(out.width(), 64), groups],
            x=source,
            routes=routes,
            y=out,
            tokens=tokens,
            **bank.arguments(tile),
            **gate.arguments(tile, "gate_"),
            shares=shares if bank is down else None,
            ACTIVATION=None if bank is down else activation,
            TOP_K=top_k,
            OUTPUTS=out.width(),
            ROWS=bank.shape[1],
            COLUMNS=source.width(),
            TILE_TOKENS=tile,
            TILE_ROWS=64,
        )

    route = launch(
        "products.route",
        [groups],
        chosen=chosen,
        routes=routes,
        tokens=tokens,
        TOP_K=top_k,
        EXPERTS=count,
        TILE=_tile(most_tokens * top_k, 128, 1024),
    )
    products = product(up, gate, x, hidden), product(down, _Bank(), hidden, parts)
    return Program(y, [route, *products, _add_parts(parts, y)], [routes, hidden, parts])


def paged_attention(
    q: Buffer,
    k: Buffer,
    v: Buffer,
    k_pool: Buffer,
    table: Buffer,
    *,
    scale: float,
    window: int,
    latent: int,
    **given: Any,
) -> Program:
    batch, tokens, heads, kv_heads = q.size(0), q.size(1), q.width(2), k.width(2)
    page, value, decoding = k_pool.width(1), v.width(), q.shape[1] == 1
    y = Buffer("y", q.dtype, [*q.shape[:3], value])
    # A key is read in two parts, each a power of two wide: 192 as 128 and 64.
    first = value if latent else 1 << (k.width().bit_length() - 1)
    widest = _tile(max(first, value)) * BITS[q.dtype] // 16
    most_rows = _tile(8192 // widest, 16, 64)
    rows = _tile(heads // kv_heads, 16, min(most_rows, 32)) if decoding else most_rows
    tiles = (tokens * (heads // kv_heads)).over(rows)

    splits, scratch = size(1), []
    if decoding:  # a long context is split over programs, and their results are merged
        splits = size(_PROGRAMS).over(batch * tiles * kv_heads)
        splits = splits.at_most((table.size(1) * page).over(128)).at_most(64)
        most = (batch + _ceil(_PROGRAMS, kv_heads)) * heads
        scratch = [Buffer("parts", "float32", [most, value]), Buffer("logs", "float32", [most])]
    partial: dict[str, Any] = {"parts": None, "logs": None} | {b.name: b for b in scratch}
    attend = launch(
        "attention.attend",
        [tiles * splits, kv_heads, batch],
        8 if widest > 256 else 4,
        q=q,
        k=k,
        v=v,
        k_pool=k_pool,
        table=table,
        y=y,
        **{name: given.get(name) for name in ("v_pool", "starts", "k_scale", "v_scale", "sinks")},
        **partial,
        tokens=tokens,
        pages=table.size(1),
        splits=splits,
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY=k.width(),
        VALUE=value,
        PAGE=page,
        FIRST=first,
        SECOND=q.width() - first,
        LATENT=bool(latent),
        SCALE=scale,
        WINDOW=window,
        RING=max(1, _ceil(window - 1, page)) * page,
        TILE_ROWS=rows,
        TILE_KEYS=_tile(16384 // widest, 16, 64) if latent else _tile(8192 // widest, 16, 64),
    )
    merge = launch(
        "attention.merge",
        [batch * heads * size(1).below(splits), _ceil(value, 64)],
        **partial,
        y=y,
        splits=splits,
        VALUE=value,
    )
    return Program(y, [attend, merge] if decoding else [attend], scratch)


def causal_conv1d(
    x: Buffer, codes: Buffer, pool: Buffer, lengths: Buffer | None = None, **given: Any
) -> Program:
    taps, tokens = pool.width(1) + 1, x.size(1) if lengths else 1
    y, span = Buffer("y", x.dtype, x.shape), max(taps, 8)
    convolve = launch(
        "recurrences.conv1d",
        [_ceil(x.width(), 256), size(tokens).over(span), x.size(0)],
        1,
        x=x,
        codes=codes,
        pool=pool,
        lengths=lengths,
        y=y,
        tokens=tokens,
        **{name: given.get(name) for name in ("scales", "scale", "bias", "slots")},
        FORMAT=_format(codes, given.get("scales")),
        CHANNELS=x.width(),
        TAPS=taps,
        SPAN=span,
        TILE=256,
    )
    return Program(y, [convolve])


def _recurrence(name: str, values: Buffer, keys: Buffer, inputs: dict[str, Any]) -> Program:
    """Each program holds the state of one head, for a tile of the values' width."""
    y, tile = Buffer("y", "float32", values.shape), _tile(values.width(), 16, 32)
    chunked: dict[str, Any] = (
        {"tokens": values.size(1), "CHUNK": _CHUNK} if "lengths" in inputs else {}
    )
    step = launch(
        f"recurrences.{name}_{'chunk' if chunked else 'token'}",
        [_ceil(values.width(), tile), values.width(-2), values.size(0)],
        8 if "mixing" in inputs else 4,
        **inputs,
        **chunked,
        y=y,
        HEADS=values.width(-2),
        GROUPS=keys.width(-2),
        WIDTH=values.width(),
        SIZE=keys.width(),
        TILE=tile,
    )
    return Program(y, [step])


def mamba2_scan(*, most_tokens: int, **given: Any) -> Program:
    return _recurrence("scan", given["x"], given["b"], given)


def gated_delta_rule(*, most_tokens: int, levels: int = 0, **given: Any) -> Program:
    v, k = given["v"], given["k"]
    if "lengths" not in given:
        return _recurrence("delta", v, k, given)
    mixing = Buffer("mixing", "float32", [*v.shape[:3], 2 * _CHUNK])
    prepare = launch(
        "recurrences.delta_mixing",
        [v.size(1).over(_CHUNK), v.width(2), v.size(0)],
        1,
        **{role: given[role] for role in ("v", "q", "k", "g", "lengths")},
        beta=given.pop("beta"),
        mixing=mixing,
        tokens=v.size(1),
        HEADS=v.width(2),
        GROUPS=k.width(2),
        SIZE=k.width(),
        CHUNK=_CHUNK,
    )
    carry = _recurrence("delta", v, k, given | {"mixing": mixing})
    return Program(carry.output, [prepare, *carry.launches], [mixing])


OPS: dict[str, Callable[..., Program]] = {
    "WeightOnlyLinear": weight_only_linear,
    "RoutedExperts": routed_experts,
    "PagedAttention": paged_attention,
    "CausalConv1d": causal_conv1d,
    "Mamba2Scan": mamba2_scan,
    "GatedDeltaRule": gated_delta_rule,
}


def program_for(
    op: str, inputs: Sequence[Buffer], attributes: Mapping[str, Any], most_tokens: int
) -> Program:
    by_role = {buffer.name: buffer for buffer in inputs}
    return replace(OPS[op](**by_role, **attributes, most_tokens=most_tokens), inputs=inputs)

"""The layers that carry state: causal conv1d, the Mamba-2 scan and the gated delta rule.

Each has a body for one token, and one that solves a whole chunk in closed form, because a loop in
a TensorRT engine runs on the host. All of it is float32. Padding leaves the state as it was.
"""

from collections.abc import Callable, Sequence

import numpy as np

from trtq.core.declarations import State
from trtq.core.dtypes import from_bytes
from trtq.formats import FORMATS
from trtq.graph.packed import Packed
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor, concat

_END = 2**31 - 1
Body = Callable[..., Sequence[Tensor]]


def _recur(
    kind: str,
    state: State,
    bodies: tuple[Body, Body],
    by_token: dict[str, Tensor],
    fixed: dict[str, Tensor | None],
    **attributes: int,
) -> Tensor:
    """Run a recurrence on [tokens, ...] inputs, and give the step its new state."""
    first = next(iter(by_token.values()))
    step = Step.of(first)
    name = f"{state.name}.state"
    inputs = {
        **{role: x if step.decoding else step.by_row(x) for role, x in by_token.items()},
        **fixed,
        "pool": step.state_pool(name, state.shape),
        "slots": step.slots,
        "lengths": None if step.decoding else step.lengths,
    }
    body = bodies[0] if step.decoding else bodies[1]
    y, new = step.fused(kind, state.name, body, inputs, **({} if step.decoding else attributes))
    step.set_state(name, new.reshape(-1, *state.shape))
    return y.reshape(-1, *(first.width(axis) for axis in range(1, len(first.shape))))


def causal_conv1d(state: State, x: Tensor, bias: Tensor | None) -> Tensor:
    """Depthwise, then SiLU. x is [tokens, channels]; the weight is that of the state's module."""
    step = Step.of(x)
    stored = step.plan.modules[state.name].stored
    assert stored is not None
    format_ = FORMATS.get(stored.format)
    dtype = format_.codes if format_ else stored.format
    raw = step.tensors.raw(stored.weight)
    codes = step.constant(from_bytes(raw, dtype, (stored.shape[0], -1)), dtype)
    scales = None
    if format_ and stored.scales:
        scales = step.constant(step.values(stored.scales), format_.scales)
    weight = {
        "codes": codes,
        "scales": scales,
        "scale": step.floats(stored.weight_scale) if format_ and format_.block else None,
    }
    return _recur(
        "CausalConv1d", state, (_conv_token, _conv_chunk), {"x": x}, weight | {"bias": bias}
    )


def _conv_token(x: Tensor, pool: Tensor, slots: Tensor, **weight: Tensor) -> list[Tensor]:
    window = concat([pool.take(slots), x.float().unsqueeze(1)], 1)
    return [_convolve(window, **weight).to(x.dtype), window.slice(1, window.width(1), axis=1)]


def _conv_chunk(
    x: Tensor, pool: Tensor, slots: Tensor, lengths: Tensor, **weight: Tensor
) -> list[Tensor]:
    history = concat([pool.take(slots), x.float()], 1)
    # The new state is the inputs that end with each row's last real token.
    last = lengths.reshape(-1, 1, 1) + pool.arange(1).unsqueeze(1)
    state = history.op("GatherElements", last.expand(1, 1, x.width()), axis=1)
    return [_convolve(history, **weight).to(x.dtype), state]


def _convolve(
    history: Tensor,
    codes: Tensor,
    scales: Tensor | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`codes` is [channels, taps], or in NVFP4 the same values with one block to a row."""
    weight = Packed(codes, scales, (1, codes.width())).unpack().float()
    weight = (weight * scale if scale else weight).reshape(history.width(), -1).permute(1, 0)
    taps = weight.width(0)
    for tap in range(taps):
        term = history.slice(tap, tap + 1 - taps or _END, axis=1) * weight.slice(
            tap, tap + 1, axis=0
        )
        bias = bias + term if bias else term
    assert bias is not None
    return bias.silu()


def mamba2_scan(state: State, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """S = exp(dt a) S + dt x b', then y = S c.

    x is [tokens, heads, width], dt [tokens, heads], a [heads], and b and c [tokens, groups, size].
    """
    return _recur(
        "Mamba2Scan",
        state,
        (_scan_token, _scan_chunk),
        {"x": x, "dt": dt, "b": b, "c": c},
        {"a": a},
    )


def _scan_token(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, pool: Tensor, slots: Tensor
) -> list[Tensor]:
    b, c = (_for_each_head(t.float(), x.width(1)).unsqueeze(2) for t in (b, c))
    added = (x.float() * dt.unsqueeze(2)).unsqueeze(3) * b
    state = pool.take(slots) * (dt * a).exp().unsqueeze(2, 3) + added
    return [(state * c).sum(-1), state]


def _scan_chunk(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a: Tensor,
    pool: Tensor,
    slots: Tensor,
    lengths: Tensor,
) -> list[Tensor]:
    heads, state = x.width(2), pool.take(slots)
    dt = _unpadded(dt, lengths)
    between, from_start = _decays(dt * a.reshape(-1, 1, 1))
    x, b, c = map(_heads_first, (x, b, c))
    x *= dt
    scores = _for_each_head(c @ _transposed(b), heads) * between
    b, c = _for_each_head(b, heads), _for_each_head(c, heads)
    y = scores @ x + c @ _transposed(state) * from_start
    state = state * _last(from_start) + (_transposed(x) * _last(between)) @ b
    return [y.permute(0, 2, 1, 3), state]


def gated_delta_rule(
    state: State, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """S = exp(g) S, then S += beta k (v - S'k)', then y = S'q.

    q and k are [tokens, key heads, width], v is [tokens, heads, width], g and beta [tokens, heads].
    """
    levels = (Step.of(q).max_chunk - 1).bit_length()
    inputs = {"v": v, "q": q, "k": k, "g": g, "beta": beta}
    return _recur("GatedDeltaRule", state, (_delta_token, _delta_chunk), inputs, {}, levels=levels)


def _delta_token(
    v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, pool: Tensor, slots: Tensor
) -> list[Tensor]:
    q, k = (_for_each_head(t, v.width(1)).unsqueeze(3) for t in (q, k))
    state = pool.take(slots) * g.exp().unsqueeze(2, 3)
    state += k * ((v.float() - (state * k).sum(2)) * beta.unsqueeze(2)).unsqueeze(2)
    return [(state * q).sum(2), state]


def _delta_chunk(
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    slots: Tensor,
    lengths: Tensor,
    levels: int,
) -> list[Tensor]:
    heads, state = v.width(2), pool.take(slots)
    beta = _unpadded(beta, lengths)
    between, from_start = _decays(_unpadded(g, lengths))
    v, q, k = map(_heads_first, (v, q, k))
    overlaps, scores = (_for_each_head(t @ _transposed(k), heads) * between for t in (k, q))
    q, k = _for_each_head(q, heads), _for_each_head(k, heads)
    # Each token's update depends on those before it: a triangular system.
    updates = _invert(overlaps * beta, levels) @ ((v - k @ state * from_start) * beta)
    y = scores @ updates + q @ state * from_start
    state = state * _last(from_start) + (_transposed(k) * _last(between)) @ updates
    return [y.permute(0, 2, 1, 3), state]


def _invert(lower: Tensor, levels: int) -> Tensor:
    """The inverse of I plus what lies below the diagonal, by doubling the blocks that are solved.

    A Neumann series takes as many products, and diverges when keys are alike.
    """
    column = lower.arange(-1)
    row = column.unsqueeze(1)
    inverse = row.equals(column).float()
    for size in (2**level for level in range(levels)):
        joins = (row / (2 * size)).equals(column / (2 * size)) & (column / size < row / size)
        corner = lower.where(joins, 0)
        inverse -= inverse @ corner @ inverse if size > 1 else corner
    return inverse


def _decays(logs: Tensor) -> tuple[Tensor, Tensor]:
    """From each token's log decay, [batch, heads, tokens, 1]: the decay from token s to token t,
    as [.., t, s] and zero where s is later; and the decay from before the chunk to each token.

    Each span is summed by itself. A difference of two running sums would lose the small ones.
    """
    column = logs.arange(2)
    row, axis = column.unsqueeze(1), logs.graph.constant(2, "int64")
    spans = logs.where(column < row, 0).op("CumSum", axis)
    return spans.exp().where(column <= row, 0), logs.op("CumSum", axis).exp()


def _unpadded(x: Tensor, lengths: Tensor) -> Tensor:
    """[batch, tokens, heads] as [batch, heads, tokens, 1], and zero on padding."""
    real = x.arange(1).unsqueeze(1) < lengths.reshape(-1, 1, 1)
    return x.where(real, 0).permute(0, 2, 1).unsqueeze(3)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat each group, on axis 1, for the heads that share it."""
    if x.width(1) == heads:
        return x
    return x.take(x.graph.constant(np.arange(heads) * x.width(1) // heads, "int32"), 1)


def _heads_first(x: Tensor) -> Tensor:
    return x.float().permute(0, 2, 1, 3)


def _transposed(x: Tensor) -> Tensor:
    return x.permute(0, 1, 3, 2)


def _last(x: Tensor) -> Tensor:
    return x.slice(-1, _END, axis=2)

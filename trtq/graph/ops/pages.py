"""What the attention ops share: a cache as a node's inputs, and reading it in a portable body."""

from trtq.core.declarations import Cache
from trtq.formats.fp8 import dequantize
from trtq.graph.quantization import quantize
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor, concat

# Added to the score of a hidden key. Finite, so that a fused kernel which starts on a tile of
# hidden keys never subtracts infinity from infinity, and small enough for float16.
HIDDEN = -30000.0


def cache_inputs(cache: Cache, **new: Tensor) -> dict[str, Tensor | None]:
    """`new` are the step's `k` and perhaps `v`, which it also adds to the cache."""
    step = Step.of(new["k"])
    stated = step.plan.kv_cache.scales.get(cache.name)
    scales = dict(zip("kv", stated or (1.0, 1.0), strict=True))
    return {
        **{part: step.by_row(rows) for part, rows in new.items()},
        **{
            f"{part}_pool": step.kv_pool(
                f"{cache.name}.{part}_cache", rows, scales[part], cache.window
            )
            for part, rows in new.items()
        },
        "table": step.page_table(cache.window),
        "starts": step.starts,
        **{f"{part}_scale": step.floats(scales[part]) if stated else None for part in new},
    }


def after(q: Tensor, table: Tensor) -> Tensor:
    """The same table, but only once the query exists.

    Otherwise the builder gathers all layers' pages at the start of a step, on other streams, and
    needs scratch for all of them at once.
    """
    first = q if q.shape[1] == 1 else q.slice(0, 1, axis=1)
    first = first.reshape(0, q.width(2) * q.width()).slice(0, 1).float().sigmoid()
    return table + (first < -1).to("int32")


def with_past(new: Tensor, pool: Tensor, scale: Tensor | None, table: Tensor) -> Tensor:
    """[batch, page slots + tokens, heads, width]."""
    return concat([past_of(pool, scale, table, new.dtype), as_cached(new, scale)], 1)


def past_of(pool: Tensor, scale: Tensor | None, table: Tensor, dtype: str) -> Tensor:
    values = dequantize(pool, scale, dtype) if scale else pool
    return values.take(table).to(dtype).reshape(0, -1, pool.width(2), pool.width(3))


def as_cached(new: Tensor, scale: Tensor | None) -> Tensor:
    return dequantize(quantize(new, scale), scale, new.dtype) if scale else new

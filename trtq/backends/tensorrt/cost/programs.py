"""The time of one of trtq's own launches, from what each of its programs does.

Each function here follows the loops of one kernel in `trtq_plugins.kernels`, and a test compares
it with that kernel in Triton's interpreter.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trtq.backends.tensorrt.cost.load import Load, tokens_by_expert
from trtq.backends.tensorrt.cost.speeds import LAUNCH_SECONDS, LOAD_SECONDS, Card
from trtq.core.dtypes import Array
from trtq_plugins.ops.sizes import cover
from trtq_plugins.program import Launch, Shapes

_BYTES_A_WARP = 4096  # that a kernel without a long loop has on their way at a time
_MAX_RESIDENT = 4  # programs with tiles in one multiprocessor's shared memory


class Work(NamedTuple):
    """The work of a launch's programs. Each turn of their loops loads a tile and multiplies it."""

    turns: Array  # of each kind of program
    copies: int  # the programs of each kind
    flops: int = 0  # of one turn, with the padding of its tile
    operands: str = "bfloat16"
    sums: int = 0  # the values that a program accumulates, which decide its registers
    buffers: int = 2  # the tiles that are on their way. With one, nothing hides the wait.
    repeated: int = 0  # more FLOPs of a turn, where several warps compute the same product


Given = SimpleNamespace  # a launch's `grid`, `warps` and `types`, its constants and its numbers


def _ceil(a: Any, b: Any) -> Any:
    return -(-a // b)


def _operands(given: Given) -> str:
    dtype = given.types["x"].lstrip("*")
    return {"fp4": "nvfp4" if getattr(given, "FP4_CORES", 0) else "bfloat16"}.get(dtype, dtype)


def _product(given: Given, turns: Array, copies: int) -> Work:
    tile = given.TILE_TOKENS * given.TILE_ROWS
    return Work(turns, copies, 2 * tile * given.STEP, _operands(given), tile)


def _linear(given: Given, load: Load) -> Work:
    tiles, rows, splits = given.grid
    ends = np.arange(splits + 1) * _ceil(given.COLUMNS, given.STEP) // splits
    return _product(given, np.diff(ends), tiles * rows)


def _experts(given: Given, load: Load) -> Work:
    counts = np.zeros(given.grid[1], np.int64)
    routed = tokens_by_expert(given.experts, given.TOP_K, given.tokens, load.skew)
    counts[: len(routed)] = routed
    turns = _ceil(given.COLUMNS, given.STEP) * (2 if given.GATE_FORMAT else 1)
    return _product(given, _ceil(counts, given.TILE_TOKENS) * turns, given.grid[0])


def _attend(given: Given, load: Load) -> Work:
    rows, keys, splits = given.TILE_ROWS, given.TILE_KEYS, getattr(given, "splits", 1)
    group, halves = given.HEADS // given.KV_HEADS, 2 if given.HALVED else 1
    first = np.arange(given.grid[0] // (splits * halves))[:, None, None] * rows
    split, start = np.arange(splits)[:, None], load.starts
    earliest = (first // group - given.WINDOW + 1).clip(0) if given.WINDOW else 0
    own = np.minimum((first + rows - 1) // group + 1, given.tokens) - earliest
    if given.CHUNKED and given.RING == given.WINDOW:
        start = start % given.WINDOW
    cached = np.minimum(start, given.pages * given.PAGE)
    span = _ceil(cached, splits * keys) * keys
    turns = _ceil(own, keys) * (split == 0) + _ceil((cached - split * span).clip(0, span), keys)
    scores = 2 * rows * keys * (cover(given.FIRST) + (given.SECOND and cover(given.SECOND)))
    sums = rows * cover(given.VALUE // halves)
    # In prefill a warp takes 16 whole rows of scores, so those beyond the tile's repeat them.
    repeats = max(1, 16 * given.warps // rows) if given.ROUNDED else 1
    copies, flops = given.KV_HEADS * halves, scores + 2 * keys * sums
    return Work(turns, copies, flops, given.types["q"][1:], sums, 1, (repeats - 1) * scores)


def _score_keys(given: Given, load: Load) -> Work:
    spans, tiles, _ = given.grid
    last = np.minimum((np.arange(tiles)[:, None] + 1) * given.TILE_TOKENS, given.tokens)
    keys = (load.starts + last - np.arange(spans)[:, None, None] * given.SPAN).clip(0, given.SPAN)
    tile = given.TILE_KEYS * given.TILE_TOKENS * cover(given.HEADS)
    flops = 2 * tile * cover(given.WIDTH)
    return Work(_ceil(keys, given.TILE_KEYS), 1, flops, given.types["q"][1:], tile, 1)


def _pick(given: Given, load: Load) -> Work:
    keys = load.starts + np.arange(given.tokens)[:, None] + 1
    return Work(np.where(keys > given.TOP_K, 5 * _ceil(keys, given.TILE), 1), 1, buffers=1)


def _attend_picked(given: Given, load: Load) -> Work:
    keys, splits = given.TILE_KEYS, getattr(given, "splits", 1)
    count = np.minimum(load.starts + np.arange(given.tokens)[:, None] + 1, given.TOP_K)
    span = _ceil(count, splits * keys) * keys
    turns = _ceil((count - np.arange(splits)[:, None, None] * span).clip(0, span), keys)
    sums = given.TILE_ROWS * cover(given.VALUE)
    flops = 2 * keys * (2 * sums + given.TILE_ROWS * cover(given.KEY))
    return Work(turns, given.grid[0] // splits, flops, given.types["q"][1:], sums, 1)


def _chunks(products: Callable[[int, int, int], int], *, in_order: bool = False) -> "Formula":
    """`products` counts a chunk's multiplications, from its tokens, a key's size and the tile."""

    def work(given: Given, load: Load) -> Work:
        tile = getattr(given, "TILE", given.CHUNK)
        turns = _ceil(given.tokens, given.CHUNK) if in_order else 1
        # A float32 operand is two bfloat16 terms, which makes up to three products of one.
        flops = 3 * 2 * products(given.CHUNK, cover(given.SIZE), tile)
        sums = tile * cover(given.SIZE)
        return Work(np.array([turns]), math.prod(given.grid), flops, "bfloat16", sums, 1)

    return work


Formula = Callable[[Given, Load], Work]
_RESULTS = _chunks(lambda n, size, tile: n * size * (n + tile) + n * n * tile)
FORMULAS: dict[str, Formula] = {
    "products.linear": _linear,
    "products.experts": _experts,
    "attention.attend": _attend,
    "sparse.score_keys": _score_keys,
    "sparse.pick": _pick,
    "sparse.attend_picked": _attend_picked,
    "chunks.scan_carry": _chunks(lambda n, size, tile: n * size * tile, in_order=True),
    "chunks.delta_carry": _chunks(lambda n, size, tile: (2 * size + n) * n * tile, in_order=True),
    "chunks.delta_mixing": _chunks(lambda n, size, _: n * n * size + 10 * n**3),
    "chunks.scan_results": _RESULTS,
    "chunks.delta_results": _RESULTS,
}


def work_of(launch: Launch, shapes: Shapes, load: Load) -> Work | None:
    """It is None for a kernel whose programs share its bytes evenly, and compute little."""
    if (formula := FORMULAS.get(launch.kernel.function)) is None:
        return None
    kernel = launch.kernel
    numbers = {n: v.of(shapes) for n, v in launch.arguments.items() if not isinstance(v, str)}
    given = Given(**kernel.constants, **numbers, types=kernel.types, warps=kernel.warps)
    given.grid = [length.of(shapes) for length in launch.grid]
    given.experts = shapes.get("down", [0])[0]
    return formula(given, load)


def _in_waves(seconds: Array, copies: int, places: int) -> float:
    """So many programs run at once, and each wave lasts as long as its longest."""
    ordered = -np.sort(-seconds, axis=None)
    return float(ordered[np.arange(0, ordered.size * copies, places) // copies].sum())


def launch_seconds(
    launch: Launch, work: Work | None, programs: int, size: float, card: Card
) -> float:
    """The card's memory, its tensor cores or its programs' waits set the time, whichever is worst.

    `size` is the bytes that the launch moves in GPU memory.
    """
    warps, units = launch.kernel.warps, card.multiprocessors
    if work is None:
        turns = math.ceil(size / programs / (warps * _BYTES_A_WARP))
        busy = 0.0
        waiting = math.ceil(programs / (units * min(32, 64 // warps))) * turns * LOAD_SECONDS
    else:
        compute = (work.flops + work.repeated) * units / card.flops(work.operands)
        wait = LOAD_SECONDS / work.buffers
        turn = compute + wait if work.buffers == 1 else max(compute, wait)
        registers = min(255, 64 + 2 * work.sums // (32 * warps))
        resident = min(max(1, 2**16 // (32 * warps * registers)), _MAX_RESIDENT)
        busy = _in_waves(work.turns * compute, work.copies, units)
        # Even a program with nothing to do has to load what tells it so.
        waiting = _in_waves(LOAD_SECONDS + work.turns * turn, work.copies, units * resident)
    return LAUNCH_SECONDS + max(card.memory_seconds(size), busy, waiting)

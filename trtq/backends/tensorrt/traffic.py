"""A model of a decode step's memory traffic, from the builder's layer report. Not a measurement.

Each kernel reads each of its operands once and writes each of its results once, and no cache
helps. docs/performance.md has the rest of the method.
"""

import math
from collections import Counter
from typing import Any

from trtq.backends.interface import DecodeStep, TrafficSource
from trtq.backends.tensorrt.layer_report import ReportedKernel, ReportedTensor, plain
from trtq.core.contract import Contract, Pool, padded
from trtq.core.dtypes import DTYPES, byte_size
from trtq.errors import TrtqError

_WEIGHTS, _CACHE, _STATE = "weights", "KV cache", "recurrent state"
_BY_CONTEXT, _BY_TOKEN = "temporaries that grow with the context", "other activations"
_RUNTIME = "the runtime's stores and sampling"


def decode_step(
    contract: Contract,
    kernels: list[ReportedKernel],
    batch: int,
    context: int,
    *,
    plugins: bool = False,
) -> DecodeStep:
    """For `batch` sequences that each have `context` tokens in the caches."""
    if not (1 <= batch <= contract.max_batch_size and 1 <= context < contract.max_seq_len):
        raise TrtqError(
            f"The bundle decodes up to {contract.max_batch_size} sequences after up to "
            f"{contract.max_seq_len - 1:,} tokens. Lower --batch or --context, or raise its limits."
        )
    step = _Step(contract, batch, context, plugins)
    launched = [kernel for kernel in kernels if kernel.is_launch]
    for kernel in launched:
        step.add(kernel)
    step.add_runtime()
    moved, floor = step.moved, step.floor()
    return DecodeStep(
        basis="a model from the builder's layer report, not a measurement",
        batch=batch,
        context=context,
        kernels=len(launched),
        runtime_kernels=len(step.stored),
        bytes=round(moved.total()),
        floor_bytes=round(floor.total()),
        ratio=moved.total() / floor.total(),
        sources=[
            TrafficSource(name, round(moved[name]), round(floor[name]))
            for name in sorted(moved, key=lambda name: floor[name] - moved[name])
        ],
    )


def _row_bytes(pool: Pool) -> int:
    return byte_size(pool.dtype, pool.row)


class _Step:
    def __init__(self, contract: Contract, batch: int, context: int, plugins: bool) -> None:
        self.contract, self.batch, self.context, self.plugins = contract, batch, context, plugins
        self.rows = min(padded("batch", batch, plugins), contract.max_batch_size)
        self.weights = {plain(weight.name): weight for weight in contract.weights}
        self.pools = {plain(name): pool for pool in contract.pools for name in pool.inputs}
        self.stored = [p for p in contract.pools if not (plugins and p.role == "state")]
        self.keys_by_layer = {
            name.rpartition(".")[0]: self._slots(pool) + 1
            for pool in contract.pools
            for name in pool.inputs
            if pool.role == "kv_cache"
        }
        self.state_rows = {tuple(pool.row) for pool in contract.pools if pool.role == "state"}
        self.moved: Counter[Any] = Counter()

    def _slots(self, pool: Pool) -> int:
        """The cached tokens that a step reads. A portable body reads a whole, padded table."""
        contract = self.contract
        pages = contract.entries(pool, self.context)
        most = contract.entries(pool, contract.max_seq_len)
        return contract.page_size * (
            pages if self.plugins else min(padded("pages", pages, False), most)
        )

    def add(self, kernel: ReportedKernel) -> None:
        layers = {node.partition("/")[0] for node in kernel.nodes} & self.keys_by_layer.keys()
        keys = max(map(self.keys_by_layer.__getitem__, layers or self.keys_by_layer), default=1)
        distinct = {o.name: o for o in (*kernel.inputs, *kernel.constants)}
        for operand in (*distinct.values(), *kernel.outputs):
            source, size = self._touched(operand, keys)
            self.moved[_WEIGHTS if operand in kernel.constants else source] += size

    def _touched(self, operand: ReportedTensor, keys: int) -> tuple[str, int]:
        name, shape = plain(operand.name), operand.shape
        if weight := self.weights.get(name):
            return _WEIGHTS, weight.read_by(self.rows)
        if (pool := self.pools.get(name)) and pool.role == "state":
            return _STATE, self.rows * _row_bytes(pool) * (2 if self.plugins else 1)
        if pool:
            return _CACHE, self.rows * self._slots(pool) * _row_bytes(pool)
        # The report hides the lengths that vary. One is the batch, and a second is the keys.
        batch = [self.rows] if self.contract.max_batch_size > 1 else []
        keys = keys // self.contract.page_size if name.startswith("page_table") else keys
        varying = [*batch, keys][: shape.count(-1)]
        if operand.dtype == "fp8" and len(shape) == 5 and shape[:3] == (-1, 4, 32):
            varying = [-(-self.rows // 128)]  # an FP4 GEMM's block scales, in tiles of 128 rows
        count = math.prod(n for n in shape if n > 0) * math.prod(varying)
        size = count * DTYPES[operand.dtype or "int32"].bits // 8
        if len(varying) > len(batch):
            return _BY_CONTEXT, size
        is_state = any(shape[-len(row) :] == row for row in self.state_rows)
        return _STATE if is_state else _BY_TOKEN, size

    def add_runtime(self) -> None:
        """It scatters the new rows into the pools, copies the logits and finds their largest."""
        rows = sum(len(pool.inputs) * _row_bytes(pool) for pool in self.stored)
        self.moved[_RUNTIME] += self.rows * (2 * rows + 3 * 4 * self.contract.vocab_size)

    def floor(self) -> "Counter[str]":
        """Each active weight, cached token and state once. No two tokens share an expert."""
        read: Counter[object] = Counter()
        for weight in self.contract.weights:
            read[weight.content] = min(
                weight.size, read[weight.content] + weight.read_by(self.batch)
            )
        floor = Counter({_WEIGHTS: read.total()})
        for pool in self.contract.pools:
            each = self.batch * len(pool.inputs) * _row_bytes(pool)
            if pool.role == "state":
                floor[_STATE] += each
            else:
                floor[_CACHE] += each * min(self.context, (pool.window or 2**31) - 1)
        return floor

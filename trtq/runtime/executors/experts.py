"""RoutedExperts on the CPU, one expert at a time.

The op's portable body needs a layer's whole bank, which for MiMo-V2.5-Pro is 58 GB in float32.
This holds one expert, and runs only its own tokens through it.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference.op_run import OpRun

from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.views import expert_array
from trtq.core.contract import ROUTED_EXPERTS, Weight
from trtq.core.dtypes import DTYPES, Array
from trtq.formats import format_with
from trtq.formats.fp8 import row_scales, to_fp8
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.graph.tensor import FUSED_DOMAIN
from trtq.runtime.executors.collectives import Gather
from trtq.runtime.executors.evaluator import Constants, Mode, quantize_fp4, to_fp8_precision

_ACTIVATIONS: dict[bytes, Callable[[Array], Array]] = {
    b"silu": lambda x: x / (1 + np.exp(-x)),
    b"gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    b"relu2": lambda x: np.square(np.maximum(x, 0)),
}


def by_expert(
    model: onnx.ModelProto,
    weights: Mapping[str, Weight],
    tensors: Tensors,
    constants: Constants,
    *,
    above: int,
    mode: Mode,
    dtype: str,
    op_kind: Callable[[str], str | None],
    gather: Gather,
) -> tuple[onnx.ModelProto, list[type[OpRun]]]:
    """The graph with this op for each layer whose banks have more than `above` values.

    Also returns the operator that the evaluator then needs, if it needs it. `dtype` is the graph's.
    """
    roles = {body.name: list(body.input) for body in model.functions}
    layers: dict[str, _ExpertLayer] = {}
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for node in (n for n in result.graph.node if op_kind(n.op_type) == ROUTED_EXPERTS):
        inputs = dict(zip(roles[node.op_type], node.input, strict=True))
        given = {role: weights[name] for role, name in inputs.items() if name in weights}
        banks = {role: weight for role, weight in given.items() if not weight.is_derived}
        banks.pop("up_bias", None)
        if sum(math.prod(bank.shape) for bank in banks.values()) <= above:
            continue
        small = {role: name for role, name in inputs.items() if role not in banks}
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        layers[node.name] = _ExpertLayer(
            list(small), attributes, banks, tensors, constants, mode, dtype, gather
        )
        node.CopyFrom(
            helper.make_node(
                "OneByOne", list(small.values()), node.output, node.name, domain=FUSED_DOMAIN
            )
        )

    class OneByOne(OpRun):
        op_domain = FUSED_DOMAIN

        def _run(self, *arrays: Array) -> Any:
            return (layers[self.onnx_node.name].run(*arrays),)

    return (result, [OneByOne]) if layers else (model, [])


def _widened(values: Array) -> Array:
    """The result is float32. For FP4, a table is five times as fast as the cast."""
    if values.itemsize > 1:
        return values.astype(np.float32)
    table = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32)
    widened: Array = table.take(values.view(np.uint8))
    return widened


def _group_scales(rows: Array, group: int) -> Array:
    """Each value's FP8 scale: that of its `group` of columns, or with 0 that of its row."""
    parts = np.split(rows, range(group, rows.shape[1], group), 1) if group else [rows]
    return np.concatenate([np.broadcast_to(row_scales(part), part.shape) for part in parts], 1)


def _to_fp4_and_back(rows: Array, *, unbounded: bool) -> Array:
    codes, scales = quantize_fp4(rows, np.float32(1), unbounded=unbounded)
    return _widened(codes) * np.repeat(_widened(scales), NVFP4_BLOCK, -1)


class _ExpertLayer:
    def __init__(
        self,
        roles: list[str],
        attributes: dict[str, Any],
        banks: dict[str, Weight],
        tensors: Tensors,
        constants: Constants,
        mode: Mode,
        dtype: str,
        gather: Gather,
    ) -> None:
        self._gather = gather
        self._roles, self._attributes, self._banks = roles, attributes, banks
        # The operator's class holds this, and only the garbage collector frees a class.
        self._tensors, self._constants = tensors, weakref.proxy(constants)
        self._narrow = DTYPES[{"as_typed": dtype, "rounded": "bfloat16"}.get(mode, "float32")].numpy
        self._unbounded = mode == "unbounded"

    def run(self, *arrays: Array) -> Array:
        given = dict(zip(self._roles, arrays, strict=True))
        x, chosen = given["x"].astype(np.float32), given["chosen"]
        total = np.zeros_like(x)
        for expert in map(int, np.unique(chosen[chosen >= 0])):  # -1 is no expert
            tokens, places = np.nonzero(chosen == expert)
            project = functools.partial(self._project, given, expert)
            up = project("up", x[tokens])
            if "up_bias" in given:
                up += given["up_bias"][expert].astype(np.float32)
            hidden = self._activated(
                project("gate", x[tokens]) if "gate" in self._banks else None, up
            )
            shares = given["shares"][tokens, places, None]
            total[tokens] += project("down", self._rounded(hidden)) * shares
        return total.astype(given["x"].dtype)

    def _activated(self, gate: Array | None, up: Array) -> Array:
        if (activation := self._attributes["activation"]) == b"clamped":
            alpha, limit = self._attributes["alpha"], self._attributes["limit"]
            gate, up = np.minimum(up[:, ::2], limit), np.clip(up[:, 1::2], -limit, limit)
            clamped: Array = gate / (1 + np.exp(-alpha * gate)) * (up + 1)
            return clamped
        if gate is None and up.shape[1] > self._banks["down"].shape[-1]:
            gate, up = np.split(up, 2, axis=1)
        return _ACTIVATIONS[activation](up) if gate is None else _ACTIVATIONS[activation](gate) * up

    def _rounded(self, values: Array) -> Array:
        return values.astype(self._narrow, copy=False).astype(np.float32, copy=False)

    def _project(self, given: dict[str, Array], expert: int, role: str, rows: Array) -> Array:
        if self._attributes[f"{role}_fp8_input"]:
            stored = given.get(f"{role}_input_scale")
            group = self._attributes[f"{role}_block_columns"]
            scale = _group_scales(rows, group) if stored is None else stored[expert]
            if f"{role}_ranks" in self._attributes:
                scale = np.max(self._gather(scale), 0)
            codes = to_fp8_precision(rows / scale) if self._unbounded else to_fp8(rows, scale)
            rows = _widened(codes) * scale
        elif self._attributes.get(f"{role}_fp4_input"):
            scale = given[f"{role}_input_scale"][expert]
            rows = _to_fp4_and_back(rows / scale, unbounded=self._unbounded) * scale
        key = self._banks[role].content, expert
        weight = self._constants.get(key, lambda: self._unpack(role, expert))
        return self._rounded(rows @ weight.T * given[f"{role}_scale"][expert])

    def _unpack(self, role: str, expert: int) -> Array:
        codes, scales = self._banks[role], self._banks.get(f"{role}_scales")
        values = _widened(expert_array(codes, expert, self._tensors))
        if scales and (format_ := format_with(codes.dtype, scales.dtype)):
            factors = format_.scale_values(expert_array(scales, expert, self._tensors))
            for axis, name in enumerate(("rows", "columns")):
                factors = np.repeat(factors, self._attributes[f"{role}_block_{name}"], axis)
            values *= factors[: values.shape[0], : values.shape[1]]  # a last block may be partial
        return values

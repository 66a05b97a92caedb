"""The cost of one pipeline stage's step, from its graph and its kernels' programs."""

import functools
import math
from collections import Counter
from collections.abc import Mapping

from trtq.backends.tensorrt.cost.arithmetic import recurrence_flops
from trtq.backends.tensorrt.cost.floor import share_read
from trtq.backends.tensorrt.cost.fusion import fuse
from trtq.backends.tensorrt.cost.load import Load
from trtq.backends.tensorrt.cost.programs import launch_seconds, work_of
from trtq.backends.tensorrt.cost.shapes import Shaped, ShapeNode, Shapes
from trtq.backends.tensorrt.cost.speeds import LAUNCH_SECONDS, Card
from trtq.backends.tensorrt.cost.step_graph import FusedCall, StepGraph
from trtq.backends.tensorrt.cost.tally import (
    ATTENTION,
    BY_TOKEN,
    CACHE,
    COLLECTIVES,
    OTHER,
    RECURRENCES,
    STATE,
    WEIGHTS,
    Tally,
)
from trtq.backends.tensorrt.plugins import programs_of, with_plugins
from trtq.core.contract import STAGE_INPUT
from trtq.core.dtypes import byte_size
from trtq_plugins.program import BITS, Launch, Program, Size
from trtq_plugins.program import Shapes as Lengths


class LaunchedStep:
    def __init__(
        self, graph: StepGraph, card: Card, sm: int | None, reported: int | None = None
    ) -> None:
        """With an `sm`, trtq's kernels for it run the fused ops, and else their portable bodies.

        `reported` counts the other launches, if there are engines to say.
        """
        self.graph, self._card, self.reported = graph, card, reported
        nodes, outputs = graph.nodes, graph.model.graph.output
        self._ops: list[tuple[FusedCall, Program, int]] = []
        if sm:
            plugged = with_plugins(graph.model, graph.contract, graph.phase, sm)[0].graph
            nodes, outputs = [ShapeNode.of(node) for node in plugged.node], plugged.output
            programs = programs_of(graph.model, graph.contract, graph.phase, sm)
            uses = Counter(call.node.kind for call in graph.calls.values())
            calls = {call.node.kind: call for call in graph.calls.values()}
            self._ops = [(calls[kind], programs[kind], uses[kind]) for kind in uses]
        self._kernels = fuse(graph, nodes, [value.name for value in outputs])
        self._planned = {gemm.weight: gemm.planned for gemm in graph.contract.products}
        self._by_shape = functools.lru_cache(256)(self._between_ops)

    def add(self, tally: Tally, lengths: Mapping[str, int], load: Load) -> None:
        shapes, between = self._by_shape(*lengths.items())
        tally.add(between)
        for call, program, uses in self._ops:
            tally.add(self._op(call, program, shapes, load), uses)

    def _between_ops(self, *lengths: tuple[str, int]) -> tuple[dict[str, Shaped], Tally]:
        """This work follows from the shapes alone. Only those of the fused ops' inputs are kept."""
        shapes, tally = self.graph.shapes(dict(lengths)), Tally()
        for kernel in self._kernels:
            kernel.add(tally, self.graph, shapes, self._card)
        if self.reported:  # the builder fuses otherwise than the model does
            more = self.reported - len(self._kernels)
            tally.launch(OTHER, more * LAUNCH_SECONDS, more)
        if stream := shapes.get(STAGE_INPUT):  # each rank receives a part, and gathers the rest
            ranks = self.graph.contract.tensor_parallel
            tally.pipeline_bytes += stream.bytes
            tally.collective_bytes += (ranks - 1) / ranks * stream.bytes
            tally.launch(COLLECTIVES, self._card.link_seconds(stream.bytes, ranks), 0)
        return {n: shapes[n] for call, _, _ in self._ops for n in call.roles.values()}, tally

    def _op(self, call: FusedCall, program: Program, shapes: Shapes, load: Load) -> Tally:
        graph, operation, tally = self.graph, self.graph.operation(call.node), Tally()
        lengths = {role: shapes[name].shape for role, name in call.roles.items()}
        launches = [e for e in program.launches if all(axis.of(lengths) for axis in e.grid)]
        temporaries = _temporaries(program, launches, lengths)
        for launch in launches:
            before = tally.bytes
            for role in dict.fromkeys(a for a in launch.arguments.values() if isinstance(a, str)):
                name = call.roles.get(role)
                pool = graph.pools.get(name or "")
                if name is None:
                    tally.move(operation, BY_TOKEN, temporaries[role])
                elif name in graph.weights:
                    self._add_weight(tally, call, name, shapes, load)
                elif pool is None:
                    tally.move(operation, graph.source(name), shapes[name].bytes)
                elif pool.role == "kv_cache":  # only each row's own tokens are read
                    cached = call.cached_keys_read(load)
                    tally.move(operation, CACHE, cached * byte_size(pool.dtype, pool.row))
                else:
                    tally.move(operation, STATE, 2 * load.rows * byte_size(pool.dtype, pool.row))
            work, size = work_of(launch, lengths, load), tally.bytes - before
            programs = math.prod(axis.of(lengths) for axis in launch.grid)
            tally.launch(operation, launch_seconds(launch, work, programs, size, self._card))
        if each := call.flops_a_key(shapes):
            tally.compute(ATTENTION, call.given("q", shapes).dtype, each * call.keys_seen(load))
        tally.compute(RECURRENCES, "float32", recurrence_flops(call, shapes, load))
        return tally

    def _add_weight(
        self, tally: Tally, call: FusedCall, name: str, shapes: Shapes, load: Load
    ) -> None:
        """A launch that takes a weight reads it, or the experts of it that some token chose."""
        weight, operation = self.graph.weights[name], self.graph.operation(call.node)
        first = shapes[call.node.inputs[0]].shape
        tokens = math.prod(first[:2] if len(first) == 4 else first[:-1])
        tally.move(operation, WEIGHTS, weight.size * share_read(weight, tokens, load.skew))
        if planned := self._planned.get(name):
            tally.compute(operation, planned, 2 * math.prod(weight.shape) * weight.share * tokens)


def _temporaries(program: Program, launches: list[Launch], lengths: Lengths) -> dict[str, int]:
    """The bytes that a launch touches in the result, and in each scratch buffer."""
    sizes = {buffer.name: buffer.bytes(lengths) for buffer in (program.output, *program.scratch)}
    # `parts` has room for the most partial results that any step makes. This one may make fewer.
    counts = [
        count.of(lengths) if isinstance(count, Size) else count
        for launch in launches
        for count in (launch.arguments.get("splits"), launch.kernel.constants.get("PARTS"))
        if isinstance(count, Size | int)
    ]
    for buffer in program.scratch:
        if buffer.name == "parts" and counts:
            made = max(counts) * math.prod(program.output.dims(lengths)) * BITS[buffer.dtype] // 8
            sizes[buffer.name] = min(sizes[buffer.name], made)
    return sizes

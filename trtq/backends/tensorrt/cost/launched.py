"""The cost of a step with plugins, from their launch programs and the graph. It needs no engine."""

import math

from trtq.backends.tensorrt.cost.arithmetic import Arithmetic
from trtq.backends.tensorrt.cost.floor import distinct_share
from trtq.backends.tensorrt.cost.fusion import fuse
from trtq.backends.tensorrt.cost.shapes import ShapeNode, Shapes
from trtq.backends.tensorrt.cost.step_graph import FusedCall, Load, StepGraph
from trtq.backends.tensorrt.cost.tally import (
    ATTENTION,
    BY_TOKEN,
    CACHE,
    OTHER,
    STATE,
    WEIGHTS,
    Tally,
)
from trtq.backends.tensorrt.plugins import programs_of, with_plugins
from trtq.core.dtypes import byte_size
from trtq_plugins.program import BITS, Launch, Program, Size
from trtq_plugins.program import Shapes as Lengths


class LaunchedStep:
    basis = "a model from the graph and this release's launch programs, not a measurement"

    def __init__(self, graph: StepGraph, sm: int, reported: int | None = None) -> None:
        """`reported` counts all launches but the fused ops', if there are engines to say."""
        self.graph, self._reported = graph, reported
        plugged = with_plugins(graph.model, graph.contract, graph.phase, sm)[0].graph
        nodes = [ShapeNode.of(node) for node in plugged.node]
        programs = programs_of(graph.model, graph.contract, graph.phase, sm)
        self._plugins = [(call, programs[call.node.kind]) for call in graph.calls.values()]
        self._kernels = fuse(graph, nodes, [value.name for value in plugged.output])
        self._arithmetic = Arithmetic(graph, (n for n in nodes if n.name not in graph.calls), {})
        self._planned = {gemm.weight: gemm.planned for gemm in graph.contract.products}

    def add(self, tally: Tally, shapes: Shapes, load: Load) -> None:
        for kernel in self._kernels:
            kernel.add(tally, self.graph, shapes)
        if self._reported:  # the builder fuses otherwise than the model does
            tally.launches[OTHER] += self._reported - len(self._kernels)
        self._arithmetic.add(tally, shapes, load)
        for call, program in self._plugins:
            self._add_plugin(tally, call, program, shapes, load)

    def _add_plugin(
        self, tally: Tally, call: FusedCall, program: Program, shapes: Shapes, load: Load
    ) -> None:
        graph, operation = self.graph, self.graph.operation(call.node)
        lengths = {role: shapes[name].shape for role, name in call.roles.items()}
        launches = [e for e in program.launches if all(axis.of(lengths) for axis in e.grid)]
        temporaries = _temporaries(program, launches, lengths)
        for launch in launches:
            tally.launch(operation)
            for role in dict.fromkeys(a for a in launch.arguments.values() if isinstance(a, str)):
                name = call.roles.get(role)
                pool = graph.pools.get(name or "")
                if name is None:
                    tally.move(operation, BY_TOKEN, temporaries[role])
                elif name in graph.weights:
                    self._add_weight(tally, call, name, shapes)
                elif pool is None:
                    tally.move(operation, graph.source(name), shapes[name].bytes)
                elif pool.role == "kv_cache":  # only each row's own tokens are read
                    cached = load.rows * call.cached_keys_read(load)
                    tally.move(operation, CACHE, cached * byte_size(pool.dtype, pool.row))
        for name in call.roles.values():
            if launches and (pool := graph.pools.get(name)) and pool.role == "state":
                tally.move(operation, STATE, 2 * load.rows * byte_size(pool.dtype, pool.row))
        if each := call.flops_a_key(shapes):
            dtype = call.given("q", shapes).dtype
            tally.compute(ATTENTION, dtype, each * call.keys_seen(load))

    def _add_weight(self, tally: Tally, call: FusedCall, name: str, shapes: Shapes) -> None:
        """A launch that takes a weight reads it, or the experts of it that some token chose."""
        weight, operation = self.graph.weights[name], self.graph.operation(call.node)
        first = shapes[call.node.inputs[0]].shape
        tokens = math.prod(first[:2] if len(first) == 4 else first[:-1])
        share = distinct_share(weight.share, tokens) if weight.gathered else weight.share
        tally.move(operation, WEIGHTS, weight.size * share)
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

"""Running a program on device addresses: all of a plugin that does not need TensorRT."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from trtq_plugins.cubin import Cubin, KernelError
from trtq_plugins.program import Kernel, Program, Shapes, alignment

Launcher = Callable[[Sequence[int], Mapping[str, int], int], None]  # grid, arguments, stream
_Dims = tuple[tuple[int, ...], ...]  # of each input
_ALIGNMENT = 256
_MAX_REMEMBERED = 256  # shapes. Decode repeats a few, and prompts bring new ones without end.


def check_parameters(kernel: Kernel, cubin: Cubin) -> None:
    """The driver reads as many arguments as the cubin has, whatever it was given."""
    passed = [4 if kernel.types.get(name) == "int32" else 8 for name in cubin.parameters]
    if set(cubin.parameters) != set(kernel.types) or [*passed, 8, 8] != cubin.parameter_bytes:
        raise KernelError(
            f"{kernel.name} takes {cubin.parameters} in {cubin.parameter_bytes} bytes, "
            f"and its launch passes {kernel.types} and two scratch pointers"
        )


class _Call(NamedTuple):
    position: int  # among the program's launches
    grid: Sequence[int]
    numbers: dict[str, int]
    buffers: dict[str, str]  # for each parameter that is a pointer


class _Step(NamedTuple):
    """All of this follows from the inputs' shapes."""

    calls: list[_Call]
    offsets: dict[str, int]  # of the scratch buffers
    alignments: dict[str, int]  # of the buffers that are not empty


def _scratch(program: Program, shapes: Shapes) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for buffer in program.scratch:
        offsets[buffer.name] = end
        end += -(-buffer.bytes(shapes) // _ALIGNMENT) * _ALIGNMENT
    return offsets, end


def _step(program: Program, dims: _Dims) -> _Step:
    shapes = {buffer.name: shape for buffer, shape in zip(program.inputs, dims, strict=True)}
    if not program.output.bytes(shapes):
        return _Step([], {}, {})
    calls = []
    for position, entry in enumerate(program.launches):
        grid = tuple(takewhile(bool, (length.of(shapes) for length in entry.grid)))
        if len(grid) == len(entry.grid):
            given = entry.arguments.items()
            numbers = {n: value.of(shapes) for n, value in given if not isinstance(value, str)}
            buffers = {n: value for n, value in given if isinstance(value, str)}
            calls.append(_Call(position, grid, numbers, buffers))
    every = (*program.inputs, program.output, *program.scratch)
    alignments = {b.name: alignment(b.name) for b in every if b.bytes(shapes)}
    return _Step(calls, _scratch(program, shapes)[0], alignments)


class Plugin:
    def __init__(self, program: Program, cubins: Mapping[str, Cubin]) -> None:
        self.program = program
        self._names = [buffer.name for buffer in (*program.inputs, program.output)]
        # A launch holds the GIL, and TensorRT makes one for each layer of each uncaptured step.
        self._step = functools.lru_cache(_MAX_REMEMBERED)(functools.partial(_step, program))
        self._take(cubins)

    def _take(self, cubins: Mapping[str, Cubin]) -> None:
        self.cubins = cubins
        self.functions: list[Launcher] = []  # for each launch
        for name, kernel in self.program.kernels.items() if cubins else ():
            check_parameters(kernel, cubins[name])

    def with_cubins(self, cubins: Mapping[str, Cubin]) -> "Plugin":
        """The result shares with this plugin what either works out for a shape."""
        plugin = copy.copy(self)
        plugin._take(cubins)
        return plugin

    def load(self) -> None:
        """Put the kernels on the GPU now, because `enqueue` may not."""
        if not self.functions:
            from trtq_plugins import driver

            cubins = [self.cubins[entry.kernel.name] for entry in self.program.launches]
            self.functions = list(map(driver.Function, cubins))

    def shapes(self, dims: Sequence[Sequence[int]]) -> Shapes:
        return {b.name: tuple(shape) for b, shape in zip(self.program.inputs, dims, strict=True)}

    def scratch(self, shapes: Shapes) -> tuple[dict[str, int], int]:
        """Each scratch buffer's offset in the workspace, and the bytes of all."""
        return _scratch(self.program, shapes)

    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        """TensorRT calls `launch` through this, and turns an exception into a failed step."""
        addresses = dict(zip(self._names, [*inputs, *outputs], strict=True))
        self.launch(self.shapes([desc.dims for desc in input_desc]), addresses, workspace, stream)

    def launch(
        self, shapes: Shapes, addresses: Mapping[str, int], workspace: int, stream: int
    ) -> None:
        """Queue the kernels, given the address of each of the program's inputs and of its output.

        It allocates nothing on the GPU and never waits. An empty tensor may be at any address, as
        TensorRT may give null for one.
        """
        if not self.functions:
            raise KernelError("the plugin was run before its kernels were loaded")
        step = self._step(tuple(tuple(shapes[buffer.name]) for buffer in self.program.inputs))
        places = {**addresses, **{name: workspace + at for name, at in step.offsets.items()}}
        for name, multiple in step.alignments.items():
            if not places[name] or places[name] % multiple:
                raise KernelError(f"{name} is at {places[name]:#x}, which is not aligned")
        for position, grid, numbers, buffers in step.calls:
            pointers = {parameter: places[name] for parameter, name in buffers.items()}
            self.functions[position](grid, numbers | pointers, stream)

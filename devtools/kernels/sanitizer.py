"""Faults of memory that a right result in the interpreter hides, because it runs programs in turn.

Every load and store of a plugin's kernels is checked before it happens. Threads of one program are
not modelled, and neither is shared memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from devtools.kernels.interpreter import interpreted
from trtq_plugins.cubin import Cubin
from trtq_plugins.plugin import Launcher, Plugin
from trtq_plugins.program import Buffer, Launch, Program, Shapes

_NOBODY, _SEVERAL = -1, -2
_GAP = 4096  # after each scratch buffer, so that running over its end does not reach the next


class MemoryFault(AssertionError):
    """A kernel's access would be wrong on a GPU."""


class _Region:
    """One buffer of a step, and the programs of the current launch that touched each byte."""

    def __init__(self, name: str, start: int, length: int, is_input: bool) -> None:
        self.name, self.start, self.end = name, start, start + length
        self._is_constant = is_input and not name.endswith("pool")
        tracked = 0 if self._is_constant else length
        self._is_written = np.full(tracked, is_input)
        self._reader, self._writer = np.empty((2, tracked), np.int32)

    def begin_launch(self) -> None:
        self._reader[:] = self._writer[:] = _NOBODY

    def touch(self, addresses: Any, width: int, program: int, is_store: bool) -> None:
        if self._is_constant:
            if is_store:
                raise MemoryFault(f"a stray store to the input {self.name}")
            return
        offsets = ((addresses - self.start)[:, None] + np.arange(width)).ravel()

        def refuse(fault: str, is_found: Any) -> None:
            if is_found.any():
                raise MemoryFault(f"{fault} at byte {offsets[is_found][0]} of {self.name}")

        reader, writer = self._reader[offsets], self._writer[offsets]
        others_read = (reader != _NOBODY) & (reader != program)
        refuse("a race with another program's store", (writer != _NOBODY) & (writer != program))
        if is_store:
            refuse("a race with another program's load", others_read)
            self._writer[offsets], self._is_written[offsets] = program, True
        else:
            refuse("a load of what nothing wrote", ~self._is_written[offsets])
            self._reader[offsets] = np.where(others_read, _SEVERAL, program)


def _access(regions: Sequence[_Region], pointers: Any, mask: Any, is_store: bool) -> None:
    width = pointers.get_element_ty().primitive_bitwidth // 8
    addresses = pointers.data[mask.data.astype(bool)].view(np.int64)
    program = int(np.ravel_multi_index(interpreter_builder.grid_idx, interpreter_builder.grid_dim))
    while addresses.size:  # one load may take some rows from a pool, and others from an input
        first = int(addresses[0])
        region = next((r for r in regions if r.start <= first <= r.end - width), None)
        if region is None:
            near = min(regions, key=lambda r: max(r.start - first, first - r.end))
            raise MemoryFault(
                f"a stray {'store' if is_store else 'load'} at byte {first - near.start} of "
                f"{near.name}, which has {near.end - near.start}"
            )
        is_inside = (addresses >= region.start) & (addresses <= region.end - width)
        region.touch(addresses[is_inside], width, program, is_store)
        addresses = addresses[~is_inside]


def _hint(handle: Any, key: str, values: Sequence[int]) -> None:
    """Stricter than Triton, which asks it only of the first value in a run of consecutive ones."""
    if key == "tt.divisibility" and (handle.data % min(values)).any():
        raise MemoryFault(f"a false hint of a multiple of {min(values)}")


@contextmanager
def _watching(regions: Sequence[_Region]) -> Iterator[None]:
    load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store

    def checked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        _access(regions, pointers, mask, is_store=False)
        return load(pointers, mask, *rest)

    def checked_store(pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        _access(regions, pointers, mask, is_store=True)
        return store(pointers, values, mask, *rest)

    with (
        mock.patch.object(interpreter_builder, "create_masked_load", checked_load),
        mock.patch.object(interpreter_builder, "create_masked_store", checked_store),
        mock.patch.object(TensorHandle, "set_attr", _hint),
    ):
        yield


class Sanitized(Plugin):
    """An interpreted plugin whose `launch` raises a MemoryFault. It brings its own scratch."""

    def __init__(self, program: Program, cubins: Mapping[str, Cubin] | None = None) -> None:
        super().__init__(program, cubins or {})
        launchers = zip(program.launches, interpreted(program).functions, strict=True)
        self.functions = [partial(self._watch, *pair) for pair in launchers]
        self._regions: dict[str, _Region] = {}

    def launch(
        self, shapes: Shapes, addresses: Mapping[str, int], workspace: int, stream: int
    ) -> None:
        program = self.program
        scratch = {b.name: np.empty(b.bytes(shapes) + _GAP, np.uint8) for b in program.scratch}
        starts = {**addresses, **{name: memory.ctypes.data for name, memory in scratch.items()}}

        def region(buffer: Buffer) -> _Region:
            is_input = buffer in program.inputs
            return _Region(buffer.name, starts[buffer.name], buffer.bytes(shapes), is_input)

        every = (*program.inputs, program.output, *program.scratch)
        self._regions = {buffer.name: region(buffer) for buffer in every}
        super().launch(shapes, addresses, workspace, stream)

    def _watch(
        self,
        entry: Launch,
        run: Launcher,
        grid: Sequence[int],
        arguments: Mapping[str, int],
        stream: int,
    ) -> None:
        given = {p: self._regions[b] for p, b in entry.arguments.items() if isinstance(b, str)}
        for region in given.values():
            region.begin_launch()
        try:
            with _watching(list(given.values())):
                run(grid, {**arguments, **{p: region.start for p, region in given.items()}}, stream)
        except Exception as error:
            if not isinstance(error.__cause__, MemoryFault):  # the interpreter wraps every error
                raise
            where = f"program {interpreter_builder.grid_idx} of {entry.kernel.function}"
            raise MemoryFault(f"{error.__cause__}, in {where}") from error

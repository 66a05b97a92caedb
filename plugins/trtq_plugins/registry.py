"""The plugins as TensorRT sees them: an IPluginV3 and a creator for each fused op.

A graph's node carries its program. The builder adds the cubins from a folder, and both are
serialized into the engine.
"""

import copy
import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from trtq_plugins.cubin import Cubin, KernelError
from trtq_plugins.ops import OPS
from trtq_plugins.plugin import Plugin
from trtq_plugins.program import ELEMENTS, Program, size

NAMESPACE, VERSION = "trtq", "1"
_LINEAR = 0  # TensorFormat.LINEAR, which the lean runtime's bindings lack


@functools.cache
def register(trt: ModuleType, cubins: Path | None = None) -> list[Any]:
    """Register the creators, for running engines, or with a folder of cubins for building them.

    The registry holds no reference to a creator. This function's cache does.
    """
    if trt.__name__ == "tensorrt_rtx":
        raise KernelError("TensorRT-RTX aborts on a graph that names a registered plugin")
    registry, creators = trt.get_plugin_registry(), []
    for op in OPS:
        if registered := registry.get_creator(op, VERSION, NAMESPACE):
            registry.deregister_creator(registered)
        creators.append(_creator(trt, op, cubins))
        if not registry.register_creator(creators[-1], NAMESPACE):
            raise KernelError(f"TensorRT refused to register the {op} plugin")
    return creators


@functools.cache
def _shared(program: bytes) -> Plugin:
    """Layers with one program work out a new shape's grids once, and a long context has many."""
    return Plugin(Program.from_json(program), {})


def _creator(trt: Any, op: str, folder: Path | None) -> Any:
    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = op, VERSION, NAMESPACE
            self._fields = [trt.PluginField("program", b"", trt.PluginFieldType.CHAR)]
            self.field_names = trt.PluginFieldCollection(self._fields)

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            data = {field.name: bytes(field.data) for field in fields}
            shared = _shared(data["program"].rstrip(b"\0"))
            program = shared.program
            if folder:
                cubins = {kernel: Cubin.read(folder, kernel) for kernel in program.kernels}
            else:
                cubins = {
                    k: Cubin(data[k], **json.loads(data[f"{k}.json"])) for k in program.kernels
                }
            return _plugin_class(trt)(op, shared.with_cubins(cubins), building=folder is not None)

    return Creator()


@functools.cache
def _plugin_class(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class TensorRTPlugin(*bases):  # type: ignore[misc]
        def __init__(self, op: str, plugin: Plugin, *, building: bool) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = op, VERSION, NAMESPACE
            self.num_outputs = 1
            self.plugin, self._building = plugin, building
            self._fields: list[Any] = []

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return TensorRTPlugin(self.plugin_name, copy.copy(self.plugin), building=self._building)

        def _type(self, position: int) -> Any:
            program = self.plugin.program
            buffer = (*program.inputs, program.output)[position]
            return getattr(trt.DataType, ELEMENTS[buffer.dtype].in_tensorrt)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [self._type(-1)]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            program = self.plugin.program
            given = {
                f"{buffer.name}:{axis}": dims[axis]
                for buffer, dims in zip(program.inputs, inputs, strict=True)
                for axis in range(len(buffer.shape))
            }
            terms = [size(length).terms[0] for length in program.output.shape]
            return [trt.DimsExprs([given[t] if t in given else builder.constant(t) for t in terms])]

        def supports_format_combination(self, position: int, in_out: Any, inputs: int) -> bool:
            desc = in_out[position].desc
            return bool(int(desc.format) == _LINEAR and desc.type == self._type(position))

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return self.plugin.scratch(self.plugin.shapes([desc.max for desc in inputs]))[1]

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """Shapes are read at each `enqueue`."""

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            if not self._building:  # in case TensorRT runs one that it never attached
                self.plugin.load()

        def set_tactic(self, tactic: int) -> None:
            """The plugin has only one tactic."""

        def attach_to_context(self, context: Any) -> Any:
            copy = self.clone()
            copy.on_shape_change((), ())
            return copy

        def enqueue(self, *arguments: Any) -> None:
            # A builder may time a layer on random inputs, which as page numbers would be fatal.
            if not self._building:
                self.plugin.enqueue(*arguments)

        def get_fields_to_serialize(self) -> Any:
            if not self._fields:  # TensorRT keeps pointers into them
                data = {"program": self.plugin.program.to_json().encode()}
                for name, cubin in self.plugin.cubins.items():
                    data |= {name: cubin.image, f"{name}.json": cubin.facts().encode()}
                self._fields = [
                    trt.PluginField(name, np.frombuffer(value, np.int8), trt.PluginFieldType.INT8)
                    for name, value in data.items()
                ]
            return trt.PluginFieldCollection(self._fields)

    return TensorRTPlugin

"""Replace each fused op by its portable body."""

import onnx
from onnx import helper


def inlined_name(caller: str, name: str) -> str:
    return f"{caller}/{name}"


def inline_bodies(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without local functions.

    Each node of a body takes its caller's name as a prefix, which onnx.inliner does not do.
    TensorRT needs the names unique, and the audit finds a module's kernels by them.
    """
    bodies = {(body.domain, body.name): body for body in model.functions}
    flat = onnx.ModelProto()
    flat.CopyFrom(model)
    del flat.graph.node[:], flat.functions[:]
    for call in model.graph.node:
        body = bodies.get((call.domain, call.op_type))
        if body is None:
            flat.graph.node.append(call)
            continue
        outer = dict(zip([*body.input, *body.output], [*call.input, *call.output], strict=True))
        outer[""] = ""
        for node in body.node:
            inputs = [outer.get(name, inlined_name(call.name, name)) for name in node.input]
            outputs = [outer.get(name, inlined_name(call.name, name)) for name in node.output]
            if node.op_type == "Constant":
                constant = flat.graph.initializer.add()
                constant.CopyFrom(node.attribute[0].t)
                constant.name = outputs[0]
                continue
            label = inlined_name(call.name, node.name)
            copy = helper.make_node(node.op_type, inputs, outputs, label, domain=node.domain)
            copy.attribute.extend(node.attribute)
            flat.graph.node.append(copy)
    return flat

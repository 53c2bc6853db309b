"""Folds every constant of a model to a tensor, as onnxslim and onnxsim do, with onnxruntime's arithmetic."""

import onnx
from onnx import helper, numpy_helper

from tests.running import run


def folded(model):
    graph = model.graph
    known = {tensor.name for tensor in graph.initializer} | {""}
    constant, others = [], []
    for node in graph.node:
        is_constant = known.issuperset(node.input) and not any(each.HasField("g") for each in node.attribute)
        (constant if is_constant else others).append(node)
        known.update(node.output if is_constant else ())
    read = dict.fromkeys(name for node in others for name in node.input)
    computed = {name for node in constant for name in node.output}
    wanted = [name for name in read if name and name in computed]
    if not wanted:
        return model

    def like(nodes, inputs, outputs, tensors):
        body = helper.make_graph(nodes, graph.name, inputs, outputs, tensors)
        return helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version)

    arrays = run(
        like(constant, [], [onnx.ValueInfoProto(name=name) for name in wanted], graph.initializer), {}
    )
    tensors = [tensor for tensor in graph.initializer if tensor.name in read]
    return like(others, graph.input, graph.output, [*tensors, *map(numpy_helper.from_array, arrays, wanted)])

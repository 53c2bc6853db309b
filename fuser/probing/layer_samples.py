"""One of our layer nodes with given traits, written as `fuse` would write it, and in standard operators."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, data_type, drop_unused_imports
from fuser.layers.sample import LayerSample
from fuser.operators.layer import Layer, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.probing.layer_cases import KIND_OF, WRITTEN
from fuser.registry import OPERATORS, ordinary_shapes
from fuser.targets import LayerForm

_OPSET = 21


def layer_sample(form: LayerForm) -> LayerSample:
    operator = WRITTEN.get(form.operator)
    sample = LayerSample(form, max(_OPSET, (operator and operator.since) or 0))
    nodes = list(KIND_OF[form.operator].probe.nodes(sample))
    taken = (node for node in nodes if operator is None or operator.takes(node, data_type(form.dtype)))
    sample.finish(next(taken, nodes[-1]))
    return sample


def written(sample: LayerSample, operator: LayerOperator | None) -> ir.Model:
    """As that operator, or in standard ones. Raises Unreadable if `fuse` would not write it so."""
    model, ours = ir.from_proto(ir.to_proto(sample.model)), KIND_OF[sample.form.operator].operator
    node, editor = model.graph[0], Editor(model)
    layer = Layer(node, editor.at(node), ordinary_shapes(model))
    if operator is not None and not operator.takes(node, layer.dtype):
        raise Unreadable("the operator has no such form")
    replace_layers(editor, [(layer, ((operator and operator.emit) or ours.expand)(layer))], OPERATORS)
    drop_unused_imports(model, [DOMAIN])
    return model


def bookkeeping(model: ir.Model) -> list[str]:
    """The nodes that compute sizes, positions and masks from them, which onnxruntime may keep on the CPU."""
    data = {x for x in model.graph.inputs if x.dtype != ir.DataType.INT64}
    names = []
    for node in model.graph:
        if node.op_type != "Shape" and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        else:
            names.append(node.name or "")
    return names

"""Build small models in a few lines: `g.MatMul(x, w)` adds a node, and arrays become initializers."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass
class Case:
    """A model and inputs to run it on."""

    model: onnx.ModelProto
    feeds: dict


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """A node has the name of its first output, so a test can compare it with a reason's `node`."""

    def __init__(self, opset=21, seed=0):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.functions = [], [], [], []
        self.feeds = {}
        self.numbers = itertools.count()

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def node(self, op, *inputs, outputs=1, domain=None, **attributes):
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        names = [f"{op.lower()}_{next(self.numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, names[0], domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def cast(self, value, dtype):
        return self.Cast(value, to=onnx_type(dtype))

    def constant(self, array, name=None):
        name = name or f"constant_{next(self.numbers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def constant_node(self, array):
        return self.Constant(value=numpy_helper.from_array(np.asarray(array)))

    def declare(self, dtype, shape, name=None):
        name = name or f"input_{next(self.numbers)}"
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def input(self, array, shape=...):
        """A graph input that is fed `array`. `shape` is the declared one: None leaves the rank unknown."""
        array = np.asarray(array)
        name = self.declare(array.dtype, array.shape if shape is ... else shape)
        self.feeds[name] = array
        return name

    def normal(self, *shape, dtype=np.float32):
        return self.rng.standard_normal(shape).astype(dtype)

    def x(self, *shape, dtype=np.float32):
        return self.input(self.normal(*shape, dtype=dtype))

    def body(self):
        """A builder for a subgraph or a function, whose names differ from this graph's."""
        body = Graph(self.opset)
        body.rng, body.numbers = self.rng, self.numbers
        return body

    def graph(self, *outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        name = f"graph_{next(self.numbers)}"
        return helper.make_graph(self.nodes, name, self.inputs, outputs, self.initializers)

    def function(self, name, body, *outputs):
        """Make `body` a local function, and give what calls it."""
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializers]
        inputs, opsets = [value.name for value in body.inputs], [helper.make_opsetid("", self.opset)]
        self.functions.append(
            helper.make_function("local", name, inputs, outputs, constants + body.nodes, opsets)
        )
        return partial(self.node, name, domain="local")

    def case(self, *outputs, ir_version=10):
        """The model, with typed outputs and no other `value_info`."""
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in domains)]
        model = helper.make_model(
            self.graph(*outputs), opset_imports=opsets, ir_version=ir_version, functions=self.functions
        )
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        del model.graph.value_info[:]
        for output in model.graph.output:
            if not output.type.tensor_type.elem_type:
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return Case(model, self.feeds)

"""Build small models in a few lines: `g.MatMul(x, w)` adds a node, and arrays become initializers."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuser.probing.model_builder import ModelBuilder, onnx_type


@dataclass
class Case:
    """A model and inputs to run it on."""

    model: onnx.ModelProto
    feeds: dict


class Graph(ModelBuilder):
    """A node has the name of its first output, so a test can compare it with a reason's `node`."""

    def __init__(self, opset=21, seed=0):
        super().__init__(opset)
        self.rng, self.feeds = np.random.default_rng(seed), {}

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def cast(self, value, dtype):
        return self.Cast(value, to=onnx_type(dtype))

    def constant_node(self, array):
        return self.Constant(value=numpy_helper.from_array(np.asarray(array)))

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

    def function(self, name, body, *outputs):
        """Make `body` a local function, and give what calls it."""
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializers()]
        inputs, opsets = [value.name for value in body.inputs], [helper.make_opsetid("", self.opset)]
        self.functions.append(
            helper.make_function("local", name, inputs, outputs, constants + body.nodes, opsets)
        )
        return partial(self.node, name, domain="local")

    def case(self, *outputs, ir_version=10):
        """The model, with typed outputs and no other `value_info`."""
        model = onnx.shape_inference.infer_shapes(self.model(*outputs, ir_version=ir_version), data_prop=True)
        del model.graph.value_info[:]
        for output in model.graph.output:
            if not output.type.tensor_type.elem_type:
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return Case(model, self.feeds)

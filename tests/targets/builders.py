"""Models with low-bit nodes, and ways to run and inspect them."""

import numpy as np
import onnx

from fuser import io, registry
from fuser.probing.judging import relative_error
from fuser.probing.trials import Trial, sample
from fuser.registry import infer_shapes
from fuser.targets import Form
from matchers.graph.scopes import all_nodes
from tests.models.exports import export
from tests.running import run_each

LOW_BIT = {"MatMulNBits", "GatherBlockQuantized", "TiledMatMulNBits", "TiledGather"}


def form(op="matmul", bits=4, block_size=32, dtype="float32", zero_point="none", variable=(), **rest):
    return Form(op, bits, block_size, dtype, zero_point, variable=frozenset(variable), **rest)


def one_node(n=5, blocks=3, rank=2, **fields):
    """A Sample with one node: input x0, tensors b0, scales0, zero_points0, g_idx0 and bias0, output y0."""
    return sample(Trial(form(**fields), rank, rank), ((n, blocks),))


def one_token(name):
    """A decoder's export that takes a single new token."""
    model = export(name)
    for value in model.graph.input:
        if value.name in ("input_ids", "position_ids"):
            value.type.tensor_type.shape.dim[1].dim_value = 1
    return model


def label(fields):
    return ",".join(f"{key}={value}" for key, value in fields.items()).replace(" ", "") or "plain"


def error(model, built, optimize=False):
    """How far `model` is from the sample's float64 results, as a share of the largest."""
    return relative_error(built, run_each(model, built.feeds, optimize=optimize))


def tolerance(dtype):
    return {"float16": 4e-3}.get(np.dtype(dtype).name, 1e-5)


def ops(model):
    """The operators of every graph and function."""
    found, scopes = [], [model.graph, *model.functions]
    for scope in scopes:
        for node in scope.node:
            found.append(node.op_type)
            scopes.extend(attr.g for attr in node.attribute if attr.type == onnx.AttributeProto.GRAPH)
    return found


def weights(model):
    loaded = io.load(model).model
    types = infer_shapes(loaded).types
    return [packed for node in all_nodes(loaded) for packed in registry.read(node, types) or ()]


def assert_standard(model):
    onnx.checker.check_model(model, full_check=True)
    assert not LOW_BIT & set(ops(model))
    assert not {"com.microsoft", "ai.fuser"} & {opset.domain for opset in model.opset_import}


def opset(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def parse(text, **tensors):
    """A model from ONNX's text form, with initializers."""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in tensors.items())
    return model

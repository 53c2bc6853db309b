"""Every other standard operator, through onnx's own shape inference and reference implementation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from matchers.graph.schemas import infer_outputs, lone_node
from matchers.lazy.elementwise import computed_as
from matchers.lazy.expr import Array, Expr, Opaque, known
from matchers.lazy.layout import Call

# Their results have no shape until they are computed, but are bounded by their inputs.
_DATA_DEPENDENT = frozenset({"Compress", "NonZero", "Unique"})

# Inputs up to this size may be shapes or axes, which inference wants to see.
_SHAPE_LIKE = 64


def lower(call: Call, opset: int) -> list[Expr]:
    given = {f"x{index}": expr for index, expr in enumerate(call.operands) if expr is not None}
    attrs = list(call.node.attributes.values())
    proto = lone_node(call.node, attrs, call.operands)
    outputs = list(proto.output)

    def run(index: int, args: Sequence[Array]) -> Array:
        from onnx.reference import ReferenceEvaluator

        feeds = {name: arg.astype(given[name].dtype.numpy()) for name, arg in zip(given, args, strict=True)}
        graph = onnx.helper.make_graph([proto], "node", _untyped(list(given)), _untyped(outputs))
        try:
            result = np.asarray(list(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))[index])
        except Exception as error:  # The reference implementation raises whatever numpy or an assert does.
            raise ValueError(str(error).partition("\n")[0]) from error
        return result.astype(computed_as(ir.DataType.from_numpy(result.dtype)), copy=False)

    if call.node.op_type in _DATA_DEPENDENT:
        args = [call.compute(expr) for expr in given.values()]
        return [known(run(index, args)) for index in range(len(outputs))]
    types = [onnx.helper.make_tensor_type_proto(x.dtype, x.shape) if x else None for x in call.operands]
    data = [
        np.array(call.compute(x), x.dtype.numpy()) if x and x.size <= _SHAPE_LIKE else None
        for x in call.operands
    ]
    found = infer_outputs(call.node, attrs, opset, types, data)
    return [Opaque(partial(run, index), list(given.values()), *_static(x)) for index, x in enumerate(found)]


def _untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=name) for name in names]


def _static(proto: onnx.TypeProto | None) -> tuple[tuple[int, ...], ir.DataType]:
    tensor = (proto or onnx.TypeProto()).tensor_type
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        raise ValueError("the size of its result is not known in advance")
    return tuple(dim.dim_value for dim in tensor.shape.dim), ir.DataType(tensor.elem_type)

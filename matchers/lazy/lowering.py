"""One node as lazy tensors: by the module that knows its operator, and else by onnx's own implementation."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.graph.schemas import infer_outputs, lone_node
from matchers.graph.scopes import bodies
from matchers.lazy import elementwise, layout
from matchers.lazy.elementwise import FLOAT, apply, cast, computed_as, integer_range
from matchers.lazy.evaluate import HALF_TYPES
from matchers.lazy.expr import Array, Expr, Map, Opaque, Reshape, Take, Transpose, Window, known
from matchers.lazy.layout import Call, repeat

# Their results have no shape until they are computed, but are bounded by their inputs.
_DATA_DEPENDENT = frozenset({"Compress", "NonZero", "Unique"})

# Inputs up to this size may be shapes or axes, which inference wants to see.
_SHAPE_LIKE = 64


def lower_node(call: Call, items: Sequence[Expr] | None, dag: Dag) -> list[Expr]:
    """Its outputs, or the items of the sequence that it gives. `items` are those of its first input."""
    lowered = _lower(call, items, dag)
    if call.node.op_type not in layout.SEQUENCE_WRITERS and len(lowered) != len(call.node.outputs):
        raise ValueError(f"it gives {len(lowered)} results for {len(call.node.outputs)} outputs")
    for expr in lowered:
        _attribute(expr, call.node)
    return lowered


def _lower(call: Call, items: Sequence[Expr] | None, dag: Dag) -> list[Expr]:
    node = call.node
    if node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft"):
        return [_dequantize(call)]
    if node.op_type == "QuantizeLinear" and node.domain in ("", "com.microsoft"):
        return [_quantize(call, 1 if node.domain else dag.opset)]
    if node.domain:
        raise ValueError(f"it is not a standard operator, but one of {node.domain}")
    if next(bodies(node), None) is not None:
        raise ValueError("control flow in a constant is never run, as it may not end")
    if items is not None or node.op_type in layout.SEQUENCE_WRITERS:
        return layout.lower_sequence(call, list(items or ()))
    if node.op_type == "Einsum" and (result := _einsum(call)) is not None:
        return [result]
    if node.op_type == "CastLike" and (like := node.inputs[1]) is not None:
        # Where the DAG does not know the type, the operand is part of the cone.
        *_, last = filter(None, call.operands)
        return [elementwise.cast(call.data, dag.dtype(like) or last.dtype)]
    if (moved := layout.lower(call)) is not None:
        return moved
    mapped = elementwise.lower(node, call.operands)
    return [mapped] if mapped is not None else _by_reference(call, dag.opset)


def _attribute(result: Expr, node: ir.Node) -> None:
    """Mark the primitives that a node was lowered to as that node's."""
    pending = [result]
    while pending:
        expr = pending.pop()
        if expr.node is None and expr.inputs:
            expr.node = node
            pending.extend(expr.inputs)


def _einsum(call: Call) -> Expr | None:
    """One that sums over nothing is Transposes and Muls, as in `ngk,ng->ngk` for codes and scales."""
    left, _, output = call.node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    terms = left.split(",")
    if not output.isalpha() or set("".join(terms)) != set(output):
        return None
    if any(len(set(term)) != len(term) for term in (*terms, output)):
        return None
    operands = [expr for expr in call.operands if expr is not None]
    aligned = [_aligned(expr, term, output) for expr, term in zip(operands, terms, strict=True)]
    return reduce(partial(apply, "Mul"), aligned)


def _aligned(data: Expr, term: str, output: str) -> Expr:
    sizes = dict(zip(term, data.shape, strict=True))
    ordered = Transpose(data, [term.index(label) for label in output if label in term])
    return Reshape(ordered, [sizes.get(label, 1) for label in output])


def _by_reference(call: Call, opset: int) -> list[Expr]:
    """Any standard operator, through onnx's shape inference and reference implementation."""
    given = {f"x{index}": expr for index, expr in enumerate(call.operands) if expr is not None}
    attrs = list(call.node.attributes.values())
    proto = lone_node(call.node, attrs, call.operands)
    outputs = list(proto.output)

    def run(index: int, args: Sequence[Array]) -> Array:
        from onnx.reference import ReferenceEvaluator

        feeds = {name: arg.astype(given[name].dtype.numpy()) for name, arg in zip(given, args, strict=True)}
        reads, gives = ([onnx.ValueInfoProto(name=name) for name in names] for names in (given, outputs))
        graph = onnx.helper.make_graph([proto], "node", reads, gives)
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


def _static(proto: onnx.TypeProto | None) -> tuple[tuple[int, ...], ir.DataType]:
    tensor = (proto or onnx.TypeProto()).tensor_type
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        raise ValueError("the size of its result is not known in advance")
    return tuple(dim.dim_value for dim in tensor.shape.dim), ir.DataType(tensor.elem_type)


def _spread(call: Call, index: int) -> Expr | None:
    """The scale or the zero point in float32, broadcastable against the data."""
    operand = call.operand(index)
    if operand is None:
        return None
    operand, shape = cast(operand, FLOAT), call.data.shape
    if operand.size == 1:
        return Reshape(operand, ())
    axis, block = call.axis(1), call.node.attributes.get_int("block_size", 0)
    if not block:
        return Reshape(operand, (shape[axis], *[1] * (len(shape) - axis - 1)))
    if operand.shape != Window(axis, 0, -(-shape[axis] // block)).shape(shape):
        raise ValueError(f"shape {list(operand.shape)} does not fit {list(shape)} in blocks of {block}")
    return Take(repeat(operand, axis, min(block, shape[axis])), axis, range(shape[axis]))


def _dequantize(call: Call) -> Expr:
    """Spelled out as the arithmetic that it stands for."""
    stored_scale, scale, zero = call.operand(1), _spread(call, 1), _spread(call, 2)
    if stored_scale is None or scale is None:
        raise ValueError("it has no scale")
    levels = cast(call.data, FLOAT)
    dtype = ir.DataType(call.node.attributes.get_int("output_dtype", 0) or stored_scale.dtype)
    return apply("Mul", levels if zero is None else apply("Sub", levels, zero), scale, dtype=dtype)


def _division_type(call: Call, opset: int) -> ir.DataType:
    """From opset 23 it is the scale's, unless `precision` names another. Before, runtimes use float32."""
    scale = call.operand(1)
    if scale is None:
        raise ValueError("it has no scale")
    if opset < 23:
        return FLOAT
    dtype = ir.DataType(call.node.attributes.get_int("precision", 0) or scale.dtype)
    if dtype != FLOAT and not (dtype in HALF_TYPES and dtype == scale.dtype == call.data.dtype):
        raise ValueError(f"runtimes disagree on how its operands are rounded to {dtype.name.lower()}")
    return dtype


def _quantize(call: Call, opset: int) -> Expr:
    stored_zero, scale = call.operand(2), _spread(call, 1)
    named = call.node.attributes.get_int("output_dtype", 0)
    dtype = stored_zero.dtype if stored_zero else ir.DataType(named or ir.DataType.UINT8)
    if not dtype.is_integer():
        message = f"its codes are {dtype.name.lower()}, whose levels are not evenly spaced"
        raise Refusal("float-codes", call.node, message)
    (low, high), division = integer_range(dtype), _division_type(call, opset).numpy()

    def codes(x: Array, step: Array, zero: Array) -> Array:
        quotient = (x / step).astype(division, copy=False).astype(np.float32, copy=False)
        return np.asarray(np.clip(np.rint(quotient) + zero, low, high).astype(computed_as(dtype)))

    assert scale is not None
    zero = _spread(call, 2) or known(np.zeros((), np.float32))
    return Map("QuantizeLinear", codes, [cast(call.data, FLOAT), scale, zero], dtype)

"""Chains, refusals and new nodes, as the report's plain data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import networkx as nx
import onnx_ir as ir

from fuser.operators.checks import type_name
from fuser.passes.weights.fitting.packing import Packing
from fuser.results.report import Reason, Step, WeightReport
from fuser.targets import Form
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.naming import name_of
from matchers.graph.refusals import Code, Refusal
from matchers.lazy.cone import Cone
from matchers.weights.diagnosis import stored_codes

_ADVICE: dict[Code, str] = {
    "overridable": "Pass --freeze-initializers, or export without keep_initializers_as_inputs.",
    "non-linear": "Apply that step before quantizing, so that the stored codes include it.",
    "float-delta": "Merge the delta before quantizing, or keep it as a MatMul of its own, as LoRA allows.",
    "codebook": "Quantize to evenly spaced integers: no MatMulNBits kernel reads a codebook.",
    "float-codes": "Quantize to an integer type.",
    "scales-along-n": "Quantize with groups along the input features (K), which the product sums over.",
    "irregular-scales": "Quantize in equal groups of 16 or more along the input features (K).",
    "too-wide": "Quantize to 8 bits or fewer.",
    "not-finite": "Check the quantizer's calibration: the original computes NaN or Inf here too.",
    "batched": "Export each matrix of the batch as a MatMul of its own.",
    "unknown-rank": "Declare the shapes of the model's inputs; their sizes may be symbolic.",
    "unsupported-consumer": "Dequantize the weight first, and read it with a matrix product, a pointwise "
    "Conv or a Gather: only those have a low-bit form.",
    "unsupported-type": "Export with float32, float16 or bfloat16 activations.",
    "cannot-evaluate": "Fold that node to a constant in the exporter, or spell it with standard operators.",
    "too-large": "Check the node's shape input; if it is meant, store the tensor rather than compute it.",
    "input-layout": "Store the weight in the model, or feed it in MatMulNBits' own layout.",
    "target": "Choose another --target; `onnx-fuser targets` shows what each takes.",
    "proof-failed": "Remove the step that rounds, overflows or wraps the weight, such as a narrowing Cast.",
}

_ZERO_POINTS: dict[str, Literal["none", "integer", "float"]] = {
    "none": "none",
    "packed": "integer",
    "float": "float",
}


def _dims(shape: ir.Shape | None) -> tuple[int | str | None, ...] | None:
    return None if shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in shape)


def _type(dtype: ir.DataType | None) -> str | None:
    return None if dtype is None else type_name(dtype)


def _step(op: str, name: str, value: ir.Value, dag: Dag, cone: Cone | None = None) -> Step:
    if cone is not None and (expr := cone.exprs.get(value)) is not None:
        return Step(op, name, type_name(expr.dtype), expr.shape)
    dtype = dag.dtype(value)
    return Step(op, name, _type(dtype), _dims(dag.shape(value)))


def stored_step(value: ir.Value, dag: Dag) -> Step:
    op = "Input" if value.is_graph_input() and not value.is_initializer() else "Initializer"
    return _step(op, name_of(value), value, dag)


def node_step(node: ir.Node, dag: Dag, output: ir.Value | None = None) -> Step:
    if not node.outputs:
        return Step(node.op_type, name_of(node), None, None)
    return _step(node.op_type, name_of(node), output or node.outputs[0], dag)


def codes_of(cone: Cone) -> ir.Value:
    """The stored tensor that names a weight."""
    root = cone.exprs.get(cone.value)
    leaf = None if root is None else stored_codes(root) or root.source
    if leaf is not None and leaf.value is not None:
        return leaf.value
    # Shapes and indices are int64.
    ranks = {value: (x.dtype != ir.DataType.INT64, x.capacity) for value, x in cone.leaves.items()}
    return max(ranks, key=ranks.__getitem__, default=cone.value)


def chain_steps(cone: Cone, consumer: ir.Node, culprit: ir.Node | ir.Value | None = None) -> tuple[Step, ...]:
    """From the stored codes to the consumer, with the node at fault even if it lies on a side branch."""
    dag, codes = cone.dag, codes_of(cone)
    inside = dag.graph.subgraph(cone.nodes)
    starts = {node for node in cone.nodes if codes in node.inputs}
    reached = {node for layer in nx.bfs_layers(inside, list(starts)) for node in layer}
    shown = [node for node in cone.nodes if (node in reached or node is culprit) and node is not consumer]
    steps = [_step(node.op_type, name_of(node), node.outputs[0], dag, cone) for node in shown]
    return (stored_step(codes, dag), *steps, node_step(consumer, dag))


def bytes_of(values: Iterable[ir.Value]) -> int:
    return sum(tensor.nbytes for value in values if (tensor := stored_tensor(value)) is not None)


def left(report: WeightReport, refusal: Refusal) -> WeightReport:
    at = report.node if refusal.at is None else name_of(refusal.at)
    reason = Reason(refusal.code, at, refusal.message, _ADVICE[refusal.code])
    return replace(report, status="left", reason=reason, bytes_after=report.bytes_before)


def with_form(report: WeightReport, form: Form) -> WeightReport:
    accuracy = form.accuracy if form.op == "matmul" else None
    zero_point = _ZERO_POINTS[form.zero_point]
    return replace(
        report, bits=form.bits, block_size=form.block_size, zero_point=zero_point, accuracy=accuracy
    )


def with_packing(report: WeightReport, packing: Packing) -> WeightReport:
    return replace(
        with_form(report, packing.form),
        bits=packing.form.bits * (1 + packing.planes),
        bytes_after=sum(tensor.nbytes for tensor in packing.tensors),
        moves=packing.moves,
    )


def with_moves(report: WeightReport, form: Form, dtype: str, scale: bool, bias: bool) -> WeightReport:
    """The moves that concern the node's surroundings, and not the packing."""
    moves = {
        f"computed in {form.dtype}": form.dtype != dtype,
        "scale folded in": scale,
        "bias folded in": bias and form.bias,
        "bias as an Add": bias and not form.bias,
    }
    return replace(report, moves=(*report.moves, *(move for move, made in moves.items() if made)))

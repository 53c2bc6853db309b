"""Sorts every stored tensor into one of four kinds, by what reads it."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.operators.checks import type_name
from fuser.operators.operator import LayerOperator
from fuser.registry import operator_of, read
from fuser.results.report import Matrix, Storage
from fuser.storage.tensors import attribute_tensors, stored_size
from matchers.graph.constants import origin, stored_tensor
from matchers.graph.dag import Types
from matchers.graph.ops import name_of
from matchers.graph.readers import FinalReaders, Readers
from matchers.graph.scopes import all_graphs
from matchers.weights.integer_kernels import INTEGER_OPERATORS
from matchers.weights.row_products import is_mixing, match_row_product

Kind = Literal["low_bit", "float", "in_operators", "other"]

# Standard operators that keep their matrices to themselves, as any operator of another domain does.
_CLOSED = frozenset({"LSTM", "GRU", "RNN"})
# These are of other domains, and hold nothing: they multiply, or rearrange.
_OPEN = frozenset(
    {"FusedMatMul", "FusedGemm", "FusedConv", "GemmFastGelu", "DequantizeLinear", "QuantizeLinear"}
)
# A smaller tensor is a constant of the arithmetic, whatever its rank.
_SMALLEST_MATRIX = 64


@dataclass(frozen=True)
class LedgerEntry:
    name: str
    tensor: ir.TensorProtocol
    kind: Kind
    readers: Readers


def ledger(
    model: ir.Model, types: Types, done: PassResult, integer_nodes: Collection[ir.Node]
) -> list[LedgerEntry]:
    """One entry for each tensor that `stored_bytes` counts."""
    graphs = all_graphs(model, functions=True)
    final, low_bit = FinalReaders(model, graphs), set(_of_low_bit_weights(done, integer_nodes))
    entries = []
    for name, tensor, values in _tensors(model, graphs):
        readers = {key: node for value in values for key, node in final.of(value).items()}
        is_low_bit = not low_bit.isdisjoint(values) or any(
            _holds_weight(node, index, tensor, types) for (*_, index), node in readers.items()
        )
        kind = "low_bit" if is_low_bit else _kind(tensor, readers, integer_nodes)
        entries.append(LedgerEntry(name, tensor, kind, readers))
    return entries


def storage(entries: Collection[LedgerEntry]) -> Storage:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.kind] += stored_size(entry.tensor)
    return Storage(**sizes)


def matrices(entries: Collection[LedgerEntry], integer_nodes: Collection[ir.Node]) -> Iterator[Matrix]:
    """Those that are no low-bit weight, nor a part of one."""
    for entry in entries:
        tensor, nodes = entry.tensor, list(entry.readers.values())
        # An operator of its own may hold a matrix as a flat list of bytes.
        listed = entry.kind in ("float", "in_operators") and (_is_matrix(tensor) or not _is_float(tensor))
        if listed and not any(node in integer_nodes for node in nodes):
            yield Matrix(
                entry.name,
                type_name(tensor.dtype),
                tuple(tensor.shape.numpy()),
                stored_size(tensor),
                tuple(sorted({node.op_type for node in nodes})),
                name_of(nodes[0]) if nodes else None,
                entry.kind == "in_operators",
            )


def _tensors(
    model: ir.Model, graphs: Collection[ir.Graph]
) -> Iterator[tuple[str, ir.TensorProtocol, list[ir.Value]]]:
    """Each with its name, and the values that it is. A function's attribute is those that refer to it."""
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield name_of(value), value.const_value, [value]
        for node in graph:
            for key, attr in node.attributes.items():
                for tensor in attribute_tensors(attr):
                    if node.op_type == "Constant":
                        yield name_of(node.outputs[0]), tensor, [node.outputs[0]]
                        continue
                    function = model.functions.get(node.op_identifier())
                    inner = (
                        each for each in (function.all_nodes() if function else ()) if _refers(each, key)
                    )
                    yield f"{name_of(node)}.{key}", tensor, [each.outputs[0] for each in inner]


def _refers(node: ir.Node, key: str) -> bool:
    return node.op_type == "Constant" and any(attr.ref_attr_name == key for attr in node.attributes.values())


def _of_low_bit_weights(done: PassResult, integer_nodes: Collection[ir.Node]) -> Iterator[ir.Value]:
    """What the chains that were left store, and the corrections that were written beside a fused node."""
    for outcome in done.weights:
        if outcome.gives is not None:
            beside = (node for node in outcome.nodes if node.op_type == "MatMul")
            yield from (origin(value) for node in beside for value in node.inputs if value is not None)
        elif outcome.report.status == "left" and outcome.nodes[0] not in integer_nodes:
            tensors = [tensor for value in outcome.stored if (tensor := stored_tensor(value)) is not None]
            if tensors and not _is_float(max(tensors, key=lambda tensor: tensor.size)):
                yield from outcome.stored


def _holds_weight(node: ir.Node, index: int, tensor: ir.TensorProtocol, types: Types) -> bool:
    """Whether that input of an operator that we read is codes, scales or zero points."""
    if (operator := operator_of(node)) is None:
        return is_mixing(node) or match_row_product(node) is not None
    if tensor.dtype == ir.DataType.UINT8:
        return True
    if isinstance(operator, LayerOperator):
        return any(index in parts for parts in operator.weights.values())
    return any(node.inputs[index] in packed.stored for packed in read(node, types) or ())


def _kind(tensor: ir.TensorProtocol, readers: Readers, integer_nodes: Collection[ir.Node]) -> Kind:
    nodes = readers.values()
    if readers and all(_is_beside_weights(node, key[2]) for key, node in readers.items()):
        return "other"
    if any(node in integer_nodes or (node.domain, node.op_type) in INTEGER_OPERATORS for node in nodes):
        return "in_operators"
    if tensor.size >= _SMALLEST_MATRIX and any(_is_closed(node, key[2]) for key, node in readers.items()):
        return "in_operators"
    return "float" if _is_matrix(tensor) and _is_float(tensor) else "other"


def _is_beside_weights(node: ir.Node, index: int) -> bool:
    """As the experts' biases are, though they are a matrix too."""
    weights = operator.weights if isinstance(operator := operator_of(node), LayerOperator) else {}
    return bool(weights) and index not in weights


def _is_closed(node: ir.Node, index: int) -> bool:
    if operator_of(node) is not None:
        # onnxruntime's Attention holds the matrix that projects its input.
        return (node.domain, node.op_type, index) == ("com.microsoft", "Attention", 1)
    return node.op_type not in _OPEN if node.domain else node.op_type in _CLOSED


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) > 1 and tensor.size >= _SMALLEST_MATRIX


def _is_float(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > 8

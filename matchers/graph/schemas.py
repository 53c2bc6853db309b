"""What onnx's definitions say of one node: its schema, its outputs' types, and an Einsum's axes."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray


@cache
def schema_of(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    """None for a custom operator, and for an opset so new that the operator may have changed."""
    newest = onnx.defs.C.schema_version_map().get(domain, (0, 0))[1]
    if not 0 < version <= newest or not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)


def lone_node(node: ir.Node, attrs: Iterable[ir.Attr], given: Sequence[object | None]) -> onnx.NodeProto:
    """The node with its inputs named x0, x1... and its outputs y0, y1..., less those that are left out."""
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if item is None else f"x{index}" for index, item in enumerate(given)],
        output=["" if out.name == "" else f"y{index}" for index, out in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attr) for attr in attrs],
    )


def infer_outputs(
    node: ir.Node,
    attrs: Iterable[ir.Attr],
    version: int,
    types: Sequence[onnx.TypeProto | None],
    data: Sequence[NDArray[Any] | None],
) -> list[onnx.TypeProto | None]:
    """onnx's inference for one node, given each input's type and, where known, its contents.

    Raises ValueError, with one line, if onnx finds the node invalid.
    """
    proto = lone_node(node, attrs, types)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, version, node.domain),
            proto,
            {f"x{index}": kind for index, kind in enumerate(types) if kind is not None},
            {f"x{index}": onnx.numpy_helper.from_array(x) for index, x in enumerate(data) if x is not None},
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        IndexError,
        RuntimeError,
    ) as error:
        raise ValueError(str(error).partition("\n")[0]) from error
    return [found.get(name) for name in proto.output]


Term = list[str]
"""One label for each axis."""


def parse_einsum(equation: str, ranks: Sequence[int]) -> tuple[list[Term], Term]:
    """The operands' labels and the output's. Each axis under "..." gets a label of its own."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    spare = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "".join(sorted(x for x in set(left) - {","} if x == "." or left.count(x) == 1))

    def labels(term: str, count: int) -> Term:
        dots = [f".{place}" for place in reversed(range(count))]
        return [label for letter in term for label in (dots if letter == "." else [letter])]

    return [labels(*pair) for pair in zip(terms, spare, strict=True)], labels(right, max(spare))

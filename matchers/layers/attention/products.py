"""A product of two tensors, be it a MatMul or an Einsum, with the atoms of each operand."""

from dataclasses import dataclass

import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.schemas import Term, parse_einsum
from matchers.layers.analysis import Analysis, Dims
from matchers.layers.named_axes import Axis, NamedTensor, View, broadcast, flat, new_axis

PRODUCTS = frozenset({"MatMul", "Einsum", "com.microsoft.FusedMatMul"})


@dataclass(frozen=True)
class Product:
    node: ir.Node
    terms: list[Term]
    output: Term
    shapes: list[Dims]
    factor: float

    @classmethod
    def of(cls, analysis: Analysis, node: ir.Node) -> "Product":
        attrs, shapes = node.attributes, [analysis.known_dims(value, node) for value in operands(node)]
        equation = attrs.get_string("equation", "")
        if op_of(node) != "Einsum":
            left = "km" if attrs.get_int("transA", 0) else "mk"
            right = "nk" if attrs.get_int("transB", 0) else "kn"
            equation = f"...{left},...{right}->...mn"
        moves_batch = attrs.get_int("transBatchA", 0) or attrs.get_int("transBatchB", 0)
        ranks = [len(dims) for dims in shapes]
        if len(ranks) == 2 and min(ranks) > 1 and not moves_batch and equation.count(",") == 1:
            terms, output = parse_einsum(equation, ranks)
            fits = [len(set(term)) for term in terms] == ranks == list(map(len, terms))
            if fits and set(terms[0]) ^ set(terms[1]) <= set(output):
                return cls(node, terms, output, shapes, attrs.get_float("alpha", 1.0))
        raise Refusal(
            "other-operator", node, f"the {node.op_type} is not a product of two batches of matrices"
        )

    @property
    def summed(self) -> list[str]:
        return [label for label in self.terms[0] if label not in self.output]

    def from_output(self, view: View) -> tuple[NamedTensor, NamedTensor, Axis]:
        """Both operands, and what is summed over."""
        named = dict(zip(self.output, view, strict=True))
        for label, size in zip(self.terms[0], self.shapes[0], strict=True):
            named.setdefault(label, new_axis(size))
        return (self._operand(0, named), self._operand(1, named), flat(*map(named.__getitem__, self.summed)))

    def from_operand(self, index: int, view: View) -> tuple[NamedTensor, NamedTensor, Axis]:
        """The other operand, the result, and what is summed over."""
        named = dict(zip(self.terms[index], view, strict=True))
        summed = flat(*map(named.__getitem__, self.summed))
        for label, size in zip(self.terms[1 - index], self.shapes[1 - index], strict=True):
            if not named.get(label) and label not in self.summed:
                named[label] = new_axis(size)
        result = NamedTensor(self.node.outputs[0], [named[label] for label in self.output])
        return self._operand(1 - index, named), result, summed

    def _operand(self, index: int, named: dict[str, Axis]) -> NamedTensor:
        value, term = operands(self.node)[index], self.terms[index]
        view = broadcast([named[label] for label in term], self.shapes[index])
        if view is None or any(
            named[x] and not axis for x, axis in zip(term, view, strict=True) if x in self.summed
        ):
            raise Refusal(
                "unknown-shape", self.node, f"the axes of {value.name!r} cannot be told from its shape"
            )
        return NamedTensor(value, view)

"""An Einsum that sums over nothing is Transposes and Muls, as in `ngk,ng->ngk` for codes and scales."""

from functools import partial, reduce

from matchers.lazy.elementwise import apply
from matchers.lazy.expr import Expr, Reshape, Transpose
from matchers.lazy.layout import Call


def lower(call: Call) -> Expr | None:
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

"""The shapes of the operators that compute: elementwise ones and products."""

from collections.abc import Callable

from matchers.graph.einsum import parse_einsum
from matchers.graph.ops import BROADCASTS
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Dims
from matchers.shapes.sizes import Dim


def _elementwise(call: Call) -> list[Dims]:
    if "broadcast" in call.attrs:  # Before opset 7.
        return [call.dims()]
    return [call.broadcast(*map(call.dims, range(len(call.inputs))))]


def _matmul(call: Call) -> list[Dims]:
    a, b = call.dims(0), call.dims(1)
    call.same(a[-1], b[-min(len(b), 2)])
    return [(*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])]


def _gemm(call: Call) -> list[Dims]:
    (m, k), (depth, n) = (
        call.dims(index)[:: -1 if call.attrs.get(flag) else 1]
        for index, flag in enumerate(("transA", "transB"))
    )
    call.same(k, depth)
    return [(m, n)]


def _einsum(call: Call) -> list[Dims]:
    shapes = [call.dims(index) for index in range(len(call.inputs))]
    terms, output = parse_einsum(call.attrs["equation"], [len(dims) for dims in shapes])
    found: dict[str, Dim] = {}
    for term, dims in zip(terms, shapes, strict=True):
        for label, size in zip(term, dims, strict=True):
            (found[label],) = call.broadcast([found.get(label, 1)], [size])
    return [tuple(found[label] for label in output)]


def _constant_of_shape(call: Call) -> list[Dims]:
    return [tuple(size if sizes.never_negative(size) else None for size in call.items(0) or ())]


ARITHMETIC: dict[str, Callable[[Call], list[Dims]]] = {
    **dict.fromkeys(BROADCASTS, _elementwise),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "ConstantOfShape": _constant_of_shape,
}

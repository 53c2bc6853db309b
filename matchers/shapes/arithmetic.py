"""The shapes of the operators that compute: elementwise ones, products and windows."""

from collections.abc import Callable

from matchers.graph.einsum import parse_einsum
from matchers.shapes import sizes
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import Dims
from matchers.shapes.sizes import Dim

COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_BROADCASTING = COMPARISONS | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "And", "Or", "Xor"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
}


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


def _window(call: Call) -> list[Dims]:
    """A convolution or a pooling."""
    (batch, channels, *space), attrs = call.dims(), call.attrs
    kernel = attrs.get("kernel_shape") or call.dims(1)[2:]
    if call.op == "Conv":
        call.same(channels, sizes.multiply(call.dims(1)[1], attrs.get("group", 1)))
        channels = call.dims(1)[0]
    if attrs.get("ceil_mode") or call.outputs > 1:
        raise Unknown
    rank, mode = len(space), attrs.get("auto_pad", "NOTSET")
    pads = (mode == "NOTSET" and attrs.get("pads")) or [0] * 2 * rank
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    for axis in range(rank):
        reach = sizes.multiply(sizes.subtract(kernel[axis], 1), dilations[axis])
        lost = 0 if mode.startswith("SAME") else sizes.subtract(reach, pads[axis] + pads[rank + axis])
        covered = sizes.add(sizes.subtract(space[axis], lost), strides[axis] - 1)
        space[axis] = sizes.quotient(covered, strides[axis])
    return [(batch, channels, *space)]


def _range(call: Call) -> list[Dims]:
    start, limit, step = ((call.items(index) or [None])[0] for index in range(3))
    if any(isinstance(item, float) for item in (start, limit, step)) or not isinstance(step, int) or not step:
        raise Unknown
    span = sizes.not_below_zero(sizes.subtract(limit, start) if step > 0 else sizes.subtract(start, limit))
    return [(sizes.quotient(sizes.add(span, abs(step) - 1), abs(step)),)]


def _constant_of_shape(call: Call) -> list[Dims]:
    return [tuple(size if sizes.never_negative(size) else None for size in call.items(0) or ())]


ARITHMETIC: dict[str, Callable[[Call], list[Dims]]] = {
    **dict.fromkeys(_BROADCASTING, _elementwise),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
}

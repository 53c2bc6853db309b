"""A stock attention neither broadcasts its keys nor hides a score of Inf, where TiledAttention may have to.

Making up for that would copy the cache on every run. So an If leaves those rare runs to standard operators.
"""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.operators.layers.layer import FLOAT, Layer, given
from fuser.operators.layers.own import attention
from fuser.operators.layers.own.attention_form import In, Settings, token_axis
from fuser.operators.operator import Results
from fuser.targets import Profile

Write = Callable[[Layer], Results]

FALLBACK = "fuser_fallback"
"""The name of the branch with the standard operators, which are never fused again."""


def is_needed(node: ir.Node) -> bool:
    """A shared cache has no fallback: standard operators cannot write it in place."""
    if not attention.OPERATOR.describes(node) or given(node, In.PAST_LENGTHS) is not None:
        return False
    settings = Settings.of(node)
    return bool(settings.broadcast or settings.strict_keep)


def is_possible(node: ir.Node, profile: Profile) -> bool:
    """In a build for a GPU an If waits for the device. Under a guard, a row that sees no key falls back."""
    settings = Settings.of(node)
    on_a_device = profile.runtime.startswith("onnxruntime") and profile.runtime != "onnxruntime"
    return not on_a_device and not (settings.strict_keep and settings.guard)


def with_fallback(layer: Layer, stock: Write) -> Results:
    settings = Settings.of(layer.node)

    def usual(inner: Layer) -> Results:
        y, *presents = stock(inner)
        if settings.strict_keep and y is not None:
            # A hidden score that is Inf or NaN makes its whole row NaN.
            total = inner.patch.op("ReduceSum", inner.patch.retype(y, layer.dtype, FLOAT), keepdims=0)
            is_clean = inner.patch.op("Equal", total, total)
            (y,) = _branch(inner, is_clean, lambda each: [each.patch.op("Identity", y)], outputs=1)
        return [y, *presents]

    if not settings.broadcast:
        return usual(layer)
    return _branch(layer, _is_usual(layer), usual, outputs=len(layer.node.outputs))


def _is_usual(layer: Layer) -> ir.Value:
    """Whether the queries, keys and values have all the batch and the tokens that any input has."""
    patch = layer.patch

    def extent(index: In) -> list[ir.Value]:
        return [patch.size(layer.input(index), axis) for axis in (0, token_axis(layer, index))]

    (batch, tokens), (keys, values) = extent(In.QUERY), map(extent, (In.KEY, In.VALUE))
    tests = [patch.op("Equal", *pair) for pair in ((batch, keys[0]), *zip(keys, values, strict=True))]
    for index in filter(layer.optional, (In.BIAS, In.KEEP, In.COS, In.SIN)):
        own, whole = (patch.op("Concat", *each, axis=0) for each in (extent(index), (batch, tokens)))
        tests.append(patch.op("Or", patch.op("Equal", own, whole), patch.op("Equal", own, patch.ints([1]))))
    least = patch.op("ReduceMin", patch.cast(patch.op("Concat", *tests, axis=0), FLOAT), keepdims=0)
    return patch.cast(least, ir.DataType.BOOL)


def _branch(layer: Layer, condition: ir.Value, usual: Write, *, outputs: int) -> Results:
    written: list[ir.Node] = []

    def body(name: str, write: Write) -> ir.Graph:
        anchor = ir.Node("", "Identity", [], name=layer.patch.stem)
        graph, patch = ir.Graph([], [], nodes=[anchor], name=name), Patch(layer.patch.editor, anchor)
        graph.outputs.extend(filter(None, write(replace(layer, patch=patch))[:outputs]))
        for output in graph.outputs:
            output.dtype = layer.dtype
        graph.remove(anchor)
        written.extend(patch.nodes)
        return graph

    bodies = {"then_branch": body("usual", usual), "else_branch": body(FALLBACK, attention.expand)}
    layer.patch.nodes += written
    return layer.patch.node("If", [condition], bodies, outputs=outputs).outputs

"""A stock attention neither broadcasts its keys nor hides a score of Inf, where TiledAttention may have to.

Making up for that would copy the cache on every run. So an If leaves those rare runs to standard operators.
It does the same with empty tensors, if the release that is named, or else installed, cannot take them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.graph.inlining import take_branch
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import AttentionLayer, In, Settings
from fuser.layers.attention.stock import multi_head_attention
from fuser.layers.kind import FALLBACK
from fuser.operators.layer import FLOAT, Layer, Results
from fuser.targets import Profile
from fuser.targets.versions import installed_release, is_newer
from matchers.graph.ops import op_of, operand, operands
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import behind

Write = Callable[[Layer], Results]
_Body = Callable[[Patch], Sequence[ir.Value]]


def is_needed(node: ir.Node, profile: Profile) -> bool:
    """A shared cache has no fallback: standard operators cannot write it in place."""
    if not attention.OPERATOR.describes(node) or operand(node, In.PAST_LENGTHS) is not None:
        return False
    settings = Settings.of(node)
    return bool(settings.broadcast or settings.strict_keep) or _fails_on_empty(profile)


def _fails_on_empty(profile: Profile) -> bool:
    release = profile.release or installed_release()
    return profile.runtime == "onnxruntime" and is_newer(multi_head_attention.EMPTY_SINCE, release)


def is_on_a_device(profile: Profile) -> bool:
    """In a build for a GPU an If waits for the device."""
    return profile.runtime.startswith("onnxruntime") and profile.runtime != "onnxruntime"


def is_possible(node: ir.Node, profile: Profile) -> bool:
    """Under a guard, a row that sees no key falls back."""
    settings = Settings.of(node)
    return not is_on_a_device(profile) and not (settings.strict_keep and settings.guard)


def with_fallback(layer: AttentionLayer, stock: Write, profile: Profile) -> Results:
    settings = layer.settings

    def usual(inner: Layer) -> Results:
        y, *presents = stock(inner)
        if settings.strict_keep and y is not None:
            # A hidden score that is Inf or NaN makes its whole row NaN.
            total = inner.patch.op("ReduceSum", inner.patch.retype(y, layer.dtype, FLOAT), keepdims=0)
            is_clean = inner.patch.op("Equal", total, total)
            (y,) = _branch(inner, is_clean, lambda each: [each.patch.op("Identity", y)], outputs=1)
        return [y, *presents]

    patch, tests = layer.patch, _unbroadcast(layer) if settings.broadcast else []
    if _fails_on_empty(profile):
        sizes = patch.size(layer.input(In.QUERY), 0), layer.tokens(), layer.tokens(In.KEY)
        tests.append(patch.op("Greater", patch.op("Concat", *sizes, axis=0), patch.ints([0])))
    if not tests:
        return usual(layer)
    least = patch.op("ReduceMin", patch.cast(patch.op("Concat", *tests, axis=0), FLOAT), keepdims=0)
    return _branch(layer, patch.cast(least, ir.DataType.BOOL), usual, outputs=len(layer.node.outputs))


def take_fallbacks(model: ir.Model) -> bool:
    """Each such If gives way to its standard operators, which hold for every run and can be matched anew."""
    found = [
        node
        for node in all_nodes(model)
        if op_of(node) == "If" and node.attributes["else_branch"].as_graph().name == FALLBACK
    ]
    if not found:
        return False
    editor = Editor(model)
    for node in found:
        # One that lay in the usual branch of another has gone with that.
        if node.inputs[0] is None:
            continue
        standard, usual = (node.attributes[name].as_graph() for name in ("else_branch", "then_branch"))
        patch, presents = editor.at(node), _presents_outside(standard, usual)
        take_branch(editor, node, standard, usual)
        for old, new in presents:
            patch.replace(old, new)
        remove_dead(filter(None, (old.producer() for old, _ in presents)))
    return True


def _presents_outside(standard: ir.Graph, usual: ir.Graph) -> list[tuple[ir.Value, ir.Value]]:
    """Of a stock node that runs before its If: each present, and the same one in the standard operators."""
    stock = behind(usual.outputs[0], {"Identity", "Reshape", "Transpose"}).producer()
    if stock is None or stock.graph is usual or not multi_head_attention.OPERATOR.describes(stock):
        return []
    joined = {node.inputs[0]: node.outputs[0] for node in standard if op_of(node) == "Concat"}
    return [
        (present, joined[source])
        for present, past in zip(stock.outputs[1:], operands(stock)[-2:], strict=False)
        for source in (past, *operands(past.producer() or stock)[:1])
        if source in joined
    ]


def _unbroadcast(layer: AttentionLayer) -> list[ir.Value]:
    """Whether the queries, keys and values have all the batch and the tokens that any input has."""
    patch = layer.patch

    def extent(index: In) -> list[ir.Value]:
        return [patch.size(layer.input(index), 0), layer.tokens(index)]

    (batch, tokens), (keys, values) = extent(In.QUERY), map(extent, (In.KEY, In.VALUE))
    tests = [patch.op("Equal", *pair) for pair in ((batch, keys[0]), *zip(keys, values, strict=True))]
    for index in filter(layer.optional, (In.BIAS, In.KEEP, In.COS, In.SIN, In.QUERY_COS, In.QUERY_SIN)):
        own, whole = (patch.op("Concat", *each, axis=0) for each in (extent(index), (batch, tokens)))
        tests.append(patch.op("Or", patch.op("Equal", own, whole), patch.op("Equal", own, patch.ints([1]))))
    return tests


def _branch(layer: Layer, condition: ir.Value, usual: Write, *, outputs: int) -> Results:
    def first(write: Write) -> _Body:
        return lambda patch: list(filter(None, write(replace(layer, patch=patch))[:outputs]))

    return choose(layer.patch, condition, first(usual), first(attention.expand), layer.dtype)


def choose(
    patch: Patch, condition: ir.Value, usual: _Body, always: _Body, dtype: ir.DataType
) -> Sequence[ir.Value]:
    """An If whose second branch holds for every run."""

    def body(name: str, write: _Body) -> ir.Graph:
        anchor = ir.Node("", "Identity", [], name=patch.stem)
        graph, inner = ir.Graph([], [], nodes=[anchor], name=name), Patch(patch.editor, anchor)
        graph.outputs.extend(write(inner))
        for output in graph.outputs:
            output.dtype = dtype
        graph.remove(anchor)
        patch.nodes += inner.nodes
        return graph

    bodies = {"then_branch": body("usual", usual), "else_branch": body(FALLBACK, always)}
    return patch.node("If", [condition], bodies, outputs=len(bodies["then_branch"].outputs)).outputs

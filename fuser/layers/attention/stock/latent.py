"""Latent attention for a stock runtime. For few queries, an If moves the matrix onto them and the result.

A low-bit matrix stays in its one product, which then multiplies the identity in the place of the latents.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.layers.attention import latent as forms
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings, heads_apart, heads_together
from fuser.layers.attention.stock.fallback import choose
from fuser.operators.layer import FLOAT
from matchers.graph.ops import op_of, operand, operands
from matchers.layers.analysis import Analysis
from matchers.layers.attention.latent import Latent


def write_choice(analysis: Analysis, patch: Patch, node: ir.Node, found: Latent) -> dict[ir.Node, ir.Node]:
    """Gives the nodes that take over from the attention and its product."""
    settings, product, query = Settings.of(node), found.product, operands(node)[0]
    heads, key_size, value_size = settings.heads, found.key_size, found.value_size
    source, copies = _undoubled(analysis, found.latents) if op_of(product) != "MatMul" else (found.latents, 1)
    size, dtype = int((analysis.dims(source) or ())[-1]), analysis.dtype(query) or FLOAT
    dims, is_float = analysis.dims(query) or (), op_of(product) == "MatMul"
    inputs: dict[In, ir.Value | None] = {index: operand(node, index) for index in In}
    shared, latents = (forms.by_token(analysis, patch, x) for x in (found.shared, source))
    is_few = _has_few_queries(
        patch, query, len(dims), latents, size, key_size + value_size, is_float=is_float
    )
    matrix, successors = operands(product)[1], {}
    if not is_float:

        def identity(inner: Patch) -> list[ir.Value]:
            numbers = inner.count(inner.ints([size]))
            return [inner.cast(inner.op("Equal", numbers, inner.unsqueeze(numbers, [0, 2])), dtype)]

        (rows,) = choose(patch, is_few, identity, lambda inner: [inner.op("Identity", latents)], dtype)
        rows = rows if copies == 1 else patch.op("Concat", *[rows] * copies, axis=2)
        successors[product] = patch.node(
            product.op_type, [rows, *product.inputs[1:]], product.attributes, domain=product.domain
        )
        matrix = successors[product].outputs[0]

    def absorbed(inner: Patch) -> list[ir.Value]:
        rows = inner.reshape(matrix, [-1, heads, key_size + value_size])
        # Without this Gather, shape inference would conclude that the cache is as long as the identity.
        rows = rows if is_float else inner.op("Gather", rows, inner.count(inner.ints([size])))
        parts = inner.split(rows, [key_size, value_size], 2)
        of_keys, of_values = (
            inner.op("Transpose", parts[0], perm=[1, 2, 0]),
            inner.op("Transpose", parts[1], perm=[1, 0, 2]),
        )
        width = int(dims[-1]) // (heads if len(dims) == 3 else 1)
        by_heads = heads_apart(inner, query, heads, width) if len(dims) == 3 else query
        start, end = inner.split(by_heads, [key_size, width - key_size], 3)
        own = {
            In.QUERY: inner.op("Concat", inner.op("MatMul", start, of_keys), end, axis=3),
            In.KEY: inner.op("Concat", latents, shared, axis=2),
            In.VALUE: latents,
        }
        (mixed,) = attention.emit(inner, inputs | own, replace(settings, kv_heads=1)).outputs
        result = inner.op("MatMul", heads_apart(inner, mixed, heads, size), of_values)
        return [heads_together(inner, result, heads * value_size)]

    def expanded(inner: Patch) -> list[ir.Value]:
        made = inner.op("MatMul", latents, matrix) if is_float else matrix
        keys, values = forms.expanded(inner, made, shared, heads, key_size, value_size)
        successors[node] = attention.emit(inner, inputs | {In.KEY: keys, In.VALUE: values}, settings)
        return list(successors[node].outputs)

    patch.replace(node.outputs[0], *choose(patch, is_few, absorbed, expanded, dtype))
    return successors


def _undoubled(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, int]:
    """A weight that is stored as two of half its bits is multiplied by two copies of each row."""
    node, rank = value.producer(), len(analysis.dims(value) or ())
    if node is None or op_of(node) != "Concat" or node.attributes["axis"].as_int() % rank != rank - 1:
        return value, 1
    return (operands(node)[0], len(node.inputs)) if len(set(node.inputs)) == 1 else (value, 1)


def _has_few_queries(
    patch: Patch, query: ir.Value, rank: int, latents: ir.Value, size: int, made: int, *, is_float: bool
) -> ir.Value:
    """Whether that saves arithmetic. It never does if a tensor is empty, on which a MatMul may fail."""
    axes = (query, 0), (query, rank - 2), (latents, 0), (latents, 1)
    rows, tokens, batch, keys = (patch.cast(patch.size(*each), FLOAT) for each in axes)
    # In products of one row with a head's matrix.
    pairs = patch.op("Mul", patch.op("Mul", tokens, keys), patch.scalar((2 * size - made) / (size * made)))
    saved = patch.op("Mul", batch, patch.op("Sub", patch.op("Sub", keys, tokens), pairs))
    saved = patch.op("Sub", saved, patch.scalar(0 if is_float else 1.5 * size))
    return patch.op("Greater", patch.op("Mul", saved, patch.op("Mul", rows, tokens)), patch.scalar(0))

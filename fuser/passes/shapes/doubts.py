"""The values whose inferred sizes a run may contradict. Nothing may be folded on the strength of those."""

import onnx_ir as ir

from matchers.graph.scopes import bodies
from matchers.layers.scene import op_of, operands
from matchers.shapes.inference import Shapes


def doubtful_values(graph: ir.Graph, shapes: Shapes) -> set[ir.Value]:
    found: set[ir.Value] = set()

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            inner = list(bodies(node))
            doubted = not found.isdisjoint(operands(node)) or _is_doubtful(node, shapes)
            before = len(found)
            for body in inner:
                found.update(body.inputs if doubted else ())
                visit(body)
            if doubted or len(found) > before:
                found.update(node.outputs)

    visit(graph)
    return found


def _is_doubtful(node: ir.Node, shapes: Shapes) -> bool:
    op = op_of(node)
    if op == "Loop":
        return any(_outgrows_its_declaration(node, body, shapes) for body in bodies(node))
    if op in ("Resize", "Upsample"):
        # 5 * 1.4 is rounded down to 7 in float32, and to 6 where the product is a double.
        lists = (shapes.fact(value).items or () for value in operands(node)[1:])
        scales = [*node.attributes.get_floats("scales", ()), *(x for items in lists for x in items)]
        return any(isinstance(scale, float) and scale * 256 % 1 for scale in scales)
    return op.endswith("Pool") and bool(node.attributes.get_int("ceil_mode", 0)) and _overhangs(node, shapes)


def _outgrows_its_declaration(loop: ir.Node, body: ir.Graph, shapes: Shapes) -> bool:
    """No runtime holds a carried value to the sizes that the body declares, so each turn has to keep them."""
    for first, carried, result in zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        if (declared := shapes.fact(carried).dims) is None:
            continue
        for dims in (shapes.fact(first).dims, shapes.fact(result).dims):
            if dims is None or len(dims) != len(declared):
                return True
            if any(isinstance(a, int) and a != b for a, b in zip(declared, dims, strict=True)):
                return True
    return False


def _overhangs(pool: ir.Node, shapes: Shapes) -> bool:
    """onnx counts a last window that starts past the input, before opset 22. Runtimes drop it."""
    before, after = (
        (shapes.fact(values[0]).dims or ())[2:] if values else () for values in (pool.inputs, pool.outputs)
    )
    strides = pool.attributes.get_ints("strides", ()) or [1] * len(before)
    pads = pool.attributes.get_ints("pads", ()) or [0] * len(before)
    return any(
        isinstance(size, int) and isinstance(count, int) and (count - 1) * stride >= size + pad
        for size, count, stride, pad in zip(before, after, strides, pads, strict=False)
    )

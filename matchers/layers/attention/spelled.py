"""Reads the core of an attention that is spelled out in standard operators."""

import onnx_ir as ir

from matchers.graph.regions import Region, reads_only_shape
from matchers.layers import axes
from matchers.layers.attention.core import Core
from matchers.layers.attention.products import PRODUCTS, Product
from matchers.layers.attention.scores import Way, folded, way_to_product
from matchers.layers.attention.softmax import FARTHEST, Softmax
from matchers.layers.axes import Axis, Placed
from matchers.layers.misses import Miss
from matchers.layers.scene import Scene, escaped, op_of, operands
from matchers.shapes.moves import slice_bounds


def spelled_core(scene: Scene, softmax: Softmax) -> Core:
    anchor = softmax.nodes[0]
    view = [axes.new_axis(size) for size in scene.known_dims(softmax.logits, anchor)]
    if softmax.axis is None:
        raise Miss("other-axis", anchor, "the softmax runs over several axes")
    wide = view[softmax.axis]
    way, first = way_to_product(scene, Way(Placed(softmax.logits, view), wide), anchor)
    scale, softcap, maskings = folded((first.factor, *way.steps), anchor)
    query, key, features = first.from_output(way.placed.view)
    keys = set(axes.flat(way.keys))
    if not keys.isdisjoint(query.atoms) or (not keys and query.view[-2] == () != key.view[-1]):
        query, key = key, query
    if not keys.isdisjoint(query.atoms) or not keys <= set(key.atoms):
        raise Miss("other-axis", anchor, "the softmax does not run over the keys")

    nodes, guard = [*softmax.nodes, *way.nodes, first.node], False
    placed, uncut = Placed(softmax.probabilities, view), way.sinks is not None
    for _ in range(FARTHEST):
        readers = _readers(placed.value, anchor)
        if not guard and (where := _guard(scene, placed.value, readers)) is not None:
            nodes, guard, placed = nodes + readers, True, Placed(where.outputs[0], placed.view)
            continue
        node = next((reader for reader in readers if op_of(reader) in PRODUCTS), readers[0])
        nodes.append(node)
        if op_of(node) in PRODUCTS and not uncut:
            break
        following = axes.step_on(scene, placed, node)
        if following is None and uncut:
            following, uncut = _without_sinks(scene, placed, node, wide, way), False
        if following is None:
            raise Miss(
                "other-operator",
                node,
                f"a fused attention has no place for this {node.op_type} of its probabilities",
            )
        placed = following
    else:
        raise Miss("other-operator", anchor, "its probabilities reach no product")
    second = Product.of(scene, node)
    value, result, summed = second.from_operand(operands(node).index(placed.value), placed.view)
    if set(axes.flat(summed)) != set(axes.flat(way.keys)):
        raise Miss(
            "other-axis", anchor, "the softmax runs over another axis than the second product sums over"
        )
    if second.factor != 1:
        raise Miss("other-operator", node, "the second product is scaled")
    if (read := Region.of(scene.dag, nodes, [result.value]).escape()) is not None:
        raise escaped(read)
    if value.value.producer() in nodes:
        raise escaped(value.value)
    return Core(
        nodes, query, key, value, result, way.keys, features, scale, softcap, maskings, way.sinks, guard
    )


def _readers(value: ir.Value, anchor: ir.Node) -> list[ir.Node]:
    readers = [node for node in value.consumers() if not reads_only_shape(node)]
    if value.is_graph_output() or not readers or any(node.graph is not anchor.graph for node in readers):
        raise escaped(value)
    return readers


def _guard(scene: Scene, value: ir.Value, readers: list[ir.Node]) -> ir.Node | None:
    """`Where(IsNaN(value), 0, value)`, which exporters write for the rows that see no key."""
    by_op = {op_of(node): node for node in readers}
    if len(readers) != 2 or by_op.keys() != {"IsNaN", "Where"}:
        return None
    test, zero, kept = operands(by_op["Where"])
    fits = test is by_op["IsNaN"].outputs[0] and kept is value and scene.scalar(zero) == 0
    return by_op["Where"] if fits and scene.dims(by_op["Where"].outputs[0]) == scene.dims(value) else None


def _without_sinks(scene: Scene, placed: Placed, node: ir.Node, wide: Axis, way: Way) -> Placed | None:
    """After the Slice that drops the sink's probability."""
    if op_of(node) != "Slice" or scene.ints(node, 4) not in ([], [1]):
        return None
    starts, cut = scene.ints(node, 1), scene.ints(node, 3)
    if not starts or not cut or len(cut) != 1 or axes.flat(placed.view[cut[0]]) != axes.flat(wide):
        return None
    view = list(placed.view)
    view[cut[0]] = way.keys
    fits = slice_bounds(starts[0], 0, axes.length(wide))[0] == int(way.sinks_first)
    return (
        Placed(node.outputs[0], view)
        if fits and scene.dims(node.outputs[0]) == tuple(map(axes.length, view))
        else None
    )
